"""Which steps `--from-checkpoint` passes over.

A checkpoint notes the `restore()` call that it follows. Only that call is given its state, and only
the steps that its caller took in between are passed over: other workers replay theirs.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from runback.core.errors import Error
from runback.core.log import ledger
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors


class Since(NamedTuple):
    """A call of `restore()`."""

    task: str
    ordinal: int
    """Among the calls in that task and step."""
    after: int
    """The latest step that had begun."""


class CheckpointSkip(NamedTuple):
    checkpoint: StepRecord
    since: Since
    skipped: list[StepRecord]
    pending: list[StepRecord]
    """Those of them that had not ended at the checkpoint. They are served if they are asked for."""
    setup: list[StepRecord]
    """Those taken once, before the first of several checkpoints. An agent may take them whether or
    not it was handed a state, so they are served if they are what it asks for first."""


def is_within(task: str, outer: str) -> bool:
    return not outer or f"{task}.".startswith(f"{outer}.")


def plan_skip(recording: Recording, at: int | None) -> CheckpointSkip:
    """To the last checkpoint with state at or before a position, or the end."""
    for start in reversed(recording.records):
        since = Since(*start.facts.get("since", (start.task, 1, 0)))
        # An attempt that the agent would enter anew could not undo what came before.
        is_whole = start.facts.get("in_attempt", 0) <= since.after
        if "has_state" in start.facts and is_whole and (at is None or start.number <= at):
            return _jump(recording, start, since)
    place = "" if at is None else f" at or before step {at}"
    raise Error(
        f"Run {recording.id} has no checkpoint with state{place}, outside an attempt.",
        "Leave --from-checkpoint out. State is saved by runback.checkpoint(name, state).",
    )


def _jump(recording: Recording, start: StepRecord, since: Since) -> CheckpointSkip:
    steps, skipped, pending = recording.timeline.steps, [], []
    for step in recording.records:
        lineage = (step, *ancestors(steps, step))
        top = next((each for each in lineage if each.parent == start.parent), None)
        if top and since.after < top.number < start.number and is_within(top.task, since.task):
            skipped.append(step)
            if top.ended is None or top.ended > start.started:
                pending.append(step)
    marks = [step.number for step in skipped if "has_state" in step.facts]
    calls = Counter((step.name, step.request.digest) for step in skipped)
    early = (step for step in skipped if marks and step.number < marks[0])
    setup = [step for step in early if calls[step.name, step.request.digest] == 1]
    return CheckpointSkip(start, since, skipped, pending, setup)


def require_known_outcomes(
    recording: Recording, jump: CheckpointSkip, open_steps: set[int]
) -> None:
    for step in jump.skipped:
        if step.number in open_steps and ledger.may_have_acted(step):
            raise Error(
                f"Step {step.number} ({step.name}) has no outcome, and starting from the "
                "checkpoint would pass over it for good.",
                f"Resume without --from-checkpoint, or first: runback settle {recording.id} "
                f"{step.number} (--done JSON | --not-done)",
            )
