"""How reproducible a run is: what its record preserves, and what can be done with it."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from runback.core.log.diagnostics import Gap
from runback.core.replay.matcher import StepMatcher
from runback.core.replay.modes.base import gaps_of, obstacle_to_serving
from runback.core.reports import Reportable
from runback.core.values.hashing import NOT_CAPTURED
from runback.query.summaries import gaps_in_words, in_words
from runback.reports.contents import GONE, Contents
from runback.reports.reproducibility import Finding, findings_of

_STOPS_A_REPLAY = ("network", "process", "hook")


class Audit(Reportable, frozen=True):
    """What a run's record holds. It does not say that today's code still matches: a replay does."""

    run: str
    supports: str
    """The most that the record allows: `replay`, `reconstruction`, or only a fresh `rerun`."""
    obstacles: dict[str, tuple[str, ...]]
    """What stands in the way of `reconstruction`, and of `replay`."""
    command: str | None
    """How to replay it, or else to read it."""
    findings: tuple[Finding, ...]


def audit(contents: Contents) -> Audit:
    lost = tuple(_against_reconstruction(contents))
    unreplayable = (*lost, *dict.fromkeys(_against_replay(contents)))
    supports = "rerun" if lost else "reconstruction" if unreplayable else "replay"
    run, launch = shlex.quote(contents.recording.id), contents.launch
    commands = {"replay": f"runback replay {run}", "reconstruction": f"runback show {run}"}
    if launch and launch.is_proxied and not launch.command:
        commands["replay"] = f"runback proxy --replay {run}"
    return Audit(
        run=contents.recording.id,
        supports=supports,
        obstacles={"reconstruction": lost, "replay": unreplayable},
        command=commands.get(supports),
        findings=tuple(findings_of(contents, can_replay=not unreplayable)),
    )


def _against_reconstruction(contents: Contents) -> Iterator[str]:
    """A value with a part left out still tells what happened."""
    lost: dict[str, list[int]] = {}
    for step in contents.recording.records:
        for availability in {contents.availability(step.input), contents.of_answer(step)}:
            if availability in GONE:
                lost.setdefault(availability, []).append(step.number)
    for availability, steps in sorted(lost.items()):
        yield f"values are {availability.replace('_', ' ')} at {in_words(steps)}"


def _against_replay(contents: Contents) -> Iterator[str]:
    recording, launch = contents.recording, contents.launch
    if contents.is_imported:
        yield "it was imported, so Runback has no code to run"
        return
    if not (launch and (launch.command or launch.function or launch.is_proxied)):
        yield "no command or function is recorded"
    if not recording.is_complete:
        yield "the run did not finish, so a replay ends as unverifiable"
    needed = {
        "the agent's arguments": recording.opening.input,
        "the outcome": recording.closing and recording.closing.outcome,
    }
    for name, ref in needed.items():
        if ref and (ref.unserializable or not recording.has(ref)):
            yield f"not all of {name} can be read"
    if recording.closing and NOT_CAPTURED in (recording.glance(recording.closing.outcome) or ()):
        yield "the outcome was not captured"
    notes = (note for note in recording.timeline.notes if note.topic == "readings")
    if not all(recording.has(note.items) for note in notes):
        yield "its readings of the clock and of chance are gone"
    yield from gaps_in_words(_unservable(contents))
    yield from (str(gap) for gap in contents.gaps if gap.kind in _STOPS_A_REPLAY)


def _unservable(contents: Contents) -> Iterator[Gap]:
    """Serving a step skips those inside it, so what they lack stops nothing."""
    history, skipped = StepMatcher(contents.recording, {}), set()
    for step in contents.recording.records:
        is_entered = not step.effect and history.is_sub_agent(step)
        if step.parent in skipped or not is_entered:
            skipped.add(step.number)
        if step.parent not in skipped:
            gap = next(iter(gaps_of(step)), None if is_entered else obstacle_to_serving(step))
            yield from filter(None, [gap])
