"""Finds calls that failed, effects in doubt, and crashes."""

from __future__ import annotations

from collections.abc import Iterator

from runback.query.formatting import brief
from runback.reports import actions
from runback.reports.claims import words
from runback.reports.triage import tool_names
from runback.reports.triage.error_results import message_of, normalised
from runback.reports.triage.signals import Signal
from runback.reports.triage.transcript import Call, Transcript


def tool_errors(transcript: Transcript) -> Iterator[Signal]:
    """An error counts for less if a later call of the same tool succeeded."""
    last_success = {call.name: call.step for call in transcript.calls if call.has_succeeded}
    last_admission = _last_admission(transcript)
    for call in transcript.calls:
        if call.record and call.record.status == "denied":
            title = f"{call.name} is denied"
            yield Signal("tool_error", title, call.step, f"{call.name} was denied", 0.4)
        if call.error is None:
            continue
        title = f"{call.name} fails: {normalised(call.error, call.arguments)}"
        reason = f"{call.name} failed: {call.error}"
        is_recovered = last_success.get(call.name, 0) > call.step
        yield Signal("tool_error", title, call.step, reason, _weight(call, is_recovered))
        has_later_turn = bool(transcript.turns) and transcript.turns[-1].step > call.step
        if has_later_turn and not is_recovered and last_admission < call.step:
            reason = "no later call of that tool succeeded, and no reply mentions a failure"
            yield Signal("ignored_error", "Ignores an error", call.step, reason, 0.25, "hint")


def _weight(call: Call, is_recovered: bool) -> float:
    """A tool that raises has broken. One that returns an error may rightly have said no."""
    if is_recovered:
        return 0.1
    return 0.5 if call.record and call.record.status == "error" else 0.3


def failed_writes(transcript: Transcript) -> Iterator[Signal]:
    """A write often fails because it was the wrong one to ask for, or because of an earlier write
    to the same thing."""
    last_write: dict[str, Call] = {}
    for call in transcript.calls:
        subject = _subject(call) if call.is_write else None
        if call.is_write and call.error and call.turn:
            reason = f"it asks for a write that fails at step {call.step}: {call.error}"
            yield Signal("failed_write", "", call.decided_in, reason, 0.4, "hint")
        if subject and call.error and subject in last_write:
            reason = f"a later write to {subject} fails, at step {call.step}"
            yield Signal(
                "earlier_write", "", last_write.pop(subject).decided_in, reason, 0.5, "hint"
            )
        elif subject and call.has_succeeded:
            last_write[subject] = call


def _subject(call: Call) -> str | None:
    """Returns the first argument, which by custom names what a call acts on."""
    if not isinstance(call.arguments, dict):
        return None
    return next((brief(value) for value in call.arguments.values()), None)


def _last_admission(transcript: Transcript) -> int:
    """Returns the step of the last reply that speaks of a failure, or 0."""
    if not any(call.error for call in transcript.calls):
        return 0
    admitting = (turn for turn in reversed(transcript.turns) if words.tells_of_failure(turn.text))
    return next((turn.step for turn in admitting), 0)


def model_errors(transcript: Transcript) -> Iterator[Signal]:
    for turn in transcript.turns:
        record = turn.record
        if record.status != "error":
            continue
        if "model_error" in record.facts:
            message = record.facts["model_error"]
        elif record.facts.get("http_status", 0) >= 400:
            message = f"HTTP {record.facts['http_status']}"
        else:
            message = message_of(transcript.recording.tree_or_none(record.error) or "")
        weight = 0.7 if turn is transcript.turns[-1] else 0.1
        title = f"A model call fails: {normalised(message)}"
        yield Signal("model_error", title, turn.step, f"the model call failed: {message}", weight)


def effects_in_doubt(transcript: Transcript) -> Iterator[Signal]:
    recording = transcript.recording
    if not any(step.status in ("unknown", "cancelled") for step in recording.every_step):
        return
    is_finished = recording.closing is not None and recording.closing.status == "ok"
    for step in actions.standing(recording):
        is_guess = step.origin == "imported" or "unlabelled" in step.facts
        # A trace of a finished run often ends with a call that only hands in the answer.
        is_answer = is_finished and step is recording.records[-1]
        is_harmless = tool_names.reads(step.name) or (
            is_answer and not tool_names.writes(step.name)
        )
        if is_guess and is_harmless:
            continue
        if actions.has_unknown_outcome(recording, step):
            title = f"{step.name} is in doubt: it started, and has no result"
            reason = f"{step.name} started, but no result was recorded, so it may have happened"
            yield Signal("effect_in_doubt", title, step.number, reason, 0.6)


def crashes(transcript: Transcript) -> Iterator[Signal]:
    """Reports a crash, unless the last step raised an error, which says more."""
    recording = transcript.recording
    if not (recording.closing and recording.closing.status == "failed" and recording.records):
        return
    last = recording.records[-1]
    outcome = recording.outcome
    if last.status == "error" and last.kind != "agent":
        return
    error = outcome.get("error")
    raising = [step for step in recording.records if step.kind == "agent" and step.error]
    if error and isinstance(error, str):
        # The outcome of a command names only the class of its exception.
        message = error.rpartition(":")[2]
    elif error:
        message = message_of(error)
    elif raising:
        message = message_of(recording.tree_or_none(raising[-1].error) or "")
    else:
        return
    reason = f"the agent crashed after this step: {message}"
    yield Signal("crash", f"The agent crashes: {normalised(message)}", last.number, reason, 0.4)
