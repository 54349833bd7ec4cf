"""Writes the commands that show a suspect step and fork the run there. Each works as printed."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence

from runback.core.replay.changes import Change
from runback.reports.triage.transcript import Transcript, Turn

Advice = tuple[str, str]

_OTHER_REPLY = json.dumps("I need to check this before I go on.")
_WITH_A_MODEL = "Or with a model (fill in its name and address)"


def next_commands(transcript: Transcript, places: Sequence[tuple[int, str | None]]) -> list[Advice]:
    """`places` are the suspect steps in order, each with a passing trial's reply if there is one.

    The fork is at the first of them that can be forked with what the user has.
    """
    recording = transcript.recording
    if not places:
        return []
    show = (
        f"See step {places[0][0]}",
        shlex.join(["runback", "show", recording.id, str(places[0][0])]),
    )
    # A run from a bundle forks only with a command that the user types.
    if recording.launch.is_foreign and not recording.launch.imported:
        return [show]
    for step, instead in places:
        if forks := _forks(transcript, step, instead):
            return [show, *forks]
    return [show]


def _forks(transcript: Transcript, step: int, instead: str | None) -> list[Advice]:
    recording = transcript.recording
    decision = transcript.decisions().get(step, step)
    turn = next((turn for turn in transcript.turns if turn.step == decision), None)

    def fork(*change: str) -> str:
        return shlex.join(["runback", "fork", recording.id, "--at", str(decision), *change])

    asks_again = f"Fork at step {decision}, and ask the model again", fork("--resample")
    if not recording.launch.imported:
        record = recording.timeline.steps[decision]
        if turn:
            return [asks_again]
        if record.kind == "tool" and not record.effect:
            return [(f"Fork at step {decision}, and read again", fork("--refresh", record.name))]
        return []

    # These load the code that runs an agent, which other reports do not need.
    from runback.experiments.synthetic_agent.calls import has_model
    from runback.experiments.synthetic_agent.turns import why_unusable

    if turn is None or "endpoint" not in turn.record.facts or why_unusable(recording, turn.record):
        return []
    if has_model(recording, Change(decision)):
        return [asks_again]
    with_a_model = _WITH_A_MODEL, fork("--model", "NAME@URL")
    if instead and not _has_result_for(transcript, instead):
        command = fork("--result", instead)
        return [(f"Fork at step {decision}, with the passing trial's call", command), with_a_model]
    if _ends_after_text(transcript, turn):
        command = fork("--result", _OTHER_REPLY)
        return [(f"Fork at step {decision}, with a reply of your own", command), with_a_model]
    return []


def _has_result_for(transcript: Transcript, reply: str) -> bool:
    """If the recording has a result for the call, the fork goes on, and then needs a model."""
    asked = json.loads(reply)["tool_calls"][0]
    made = ((call.name, call.arguments) for call in transcript.calls)
    return (asked["name"], asked["arguments"]) in made


def _ends_after_text(transcript: Transcript, turn: Turn) -> bool:
    """Whether a fork that gives a text for this reply ends without another model call."""
    return bool(turn.calls) or turn is transcript.turns[-1]
