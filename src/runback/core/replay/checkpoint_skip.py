"""Which steps a resume or a fork skips when it starts from a checkpoint.

A checkpoint records the `restore()` call that it follows. Only that call gets the checkpoint's
state, and only the steps that its task took in between are skipped. Other tasks replay theirs.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from runback.core.errors import Error
from runback.core.log import ledger
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors, is_within


class RestoreCall(NamedTuple):
    """Identifies a call of `restore()`."""

    task: str
    ordinal: int
    """The call's place among those in the same task and step, from 1."""
    after: int
    """The latest step that had begun."""


class CheckpointSkip(NamedTuple):
    checkpoint: StepRecord
    since: RestoreCall
    skipped: list[StepRecord]
    pending: list[StepRecord]
    """The skipped steps that had not ended at the checkpoint. They are replayed if asked for."""
    setup: list[StepRecord]
    """The skipped steps that were taken once, before the first of several checkpoints. An agent may
    take them even after restoring its state, so they are replayed if it asks for them first."""


def plan_skip(recording: Recording, at: int | None) -> CheckpointSkip:
    """Plans the skip to the last checkpoint with state, at or before step `at` if that is given."""
    for step in reversed(recording.records):
        if "has_state" not in step.facts or (at is not None and step.number > at):
            continue
        since = RestoreCall(*step.facts.get("since", (step.task, 1, 0)))
        # An attempt that the agent enters afresh could not undo the steps that were skipped.
        began_in_attempt = step.facts.get("in_attempt", 0) > since.after
        if not began_in_attempt:
            return _skip_to(recording, step, since)
    place = "" if at is None else f" at or before step {at}"
    raise Error(
        f"Run {recording.id} has no checkpoint with state{place}, outside an attempt.",
        "Leave out `from_checkpoint=True`. State is saved by runback.checkpoint(name, state).",
    )


def _skip_to(recording: Recording, checkpoint: StepRecord, since: RestoreCall) -> CheckpointSkip:
    skipped = []
    pending = []
    for step in recording.records:
        # A step is skipped along with its ancestor at the checkpoint's own level.
        lineage = (step, *ancestors(recording.timeline.steps, step))
        top = next((each for each in lineage if each.parent == checkpoint.parent), None)
        if top and since.after < top.number < checkpoint.number and is_within(top.task, since.task):
            skipped.append(step)
            if top.ended is None or top.ended > checkpoint.started:
                pending.append(step)

    first_state = next((step.number for step in skipped if "has_state" in step.facts), 0)
    calls = Counter((step.name, step.request.digest) for step in skipped)
    early = [step for step in skipped if step.number < first_state]
    setup = [step for step in early if calls[step.name, step.request.digest] == 1]
    return CheckpointSkip(checkpoint, since, skipped, pending, setup)


def require_known_outcomes(
    recording: Recording, skip: CheckpointSkip, open_steps: set[int]
) -> None:
    """Raises an error if the skip would pass over an effect whose outcome is unknown."""
    for step in skip.skipped:
        if step.number in open_steps and ledger.may_have_acted(step):
            raise Error(
                f"Step {step.number} ({step.name}) has no outcome in the recording, so it may or "
                "may not have happened. Starting from the checkpoint would skip it permanently.",
                f"Resume without `from_checkpoint=True`, or first: runback settle {recording.id} "
                f"{step.number} (--done JSON | --not-done)",
            )
    _require_no_open_transaction(recording, skip)


def _require_no_open_transaction(recording: Recording, skip: CheckpointSkip) -> None:
    """The writes of a transaction that is open at the checkpoint could not be made again."""
    latest = {}
    for step in skip.skipped:
        for connection, state in step.facts.get("transactions", {}).items():
            latest[connection] = step, state
    for step, state in latest.values():
        if state["has_written"]:
            raise Error(
                f"Step {step.number} ({step.name}) is part of a transaction that was open at the "
                "checkpoint. Starting from the checkpoint would leave out its writes.",
                f"Resume run {recording.id} without `from_checkpoint=True`.",
            )
