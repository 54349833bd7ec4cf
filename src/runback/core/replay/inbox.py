"""What waits for a person."""

from __future__ import annotations

import datetime as dt
from typing import Any

from runback.core.log import ledger
from runback.core.log.diagnostics import Wait
from runback.core.log.entries import StepRecord, to_datetime
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.policy.approvals import approval_of
from runback.core.replay.outcomes import waits_of
from runback.core.replay.resume_plan import open_steps
from runback.core.reports import Reportable

UNFINISHED = ("waiting", "interrupted", "failed", "stopped", "paused")
"""The statuses of a run whose process has left before the run's end."""
NO_OUTCOME = "was begun and has no outcome, so it may or may not have taken place"


class Pending(Reportable, frozen=True):
    run: str
    step: int
    name: str
    needs: str
    """`approve`, `answer`, `settle`, or `undo` for what a rollback or an attempt has left."""
    reason: str
    input: Any
    """The call's arguments, or the question, as `show --json` prints them."""
    identity: str | None
    since: dt.datetime
    expires: dt.datetime | None
    commands: tuple[str, ...]


def waiting_in(recording: Recording, status: str) -> list[Wait]:
    """What the run has asked of people, and the effects at which a resume is going to wait."""
    waits = waits_of(recording)
    cannot_resume = recording.pruning or recording.is_foreign or recording.opening.branch
    if status not in UNFINISHED or cannot_resume or recording.timeline.rollback:
        return waits
    listed = {wait.step for wait in waits}
    for step in _in_doubt(recording):
        if step.number not in listed:
            waits.append(Wait(step.number, step.name, "settle", NO_OUTCOME))
    return waits


def _in_doubt(recording: Recording) -> list[StepRecord]:
    unanswered, steps = open_steps(recording), recording.timeline.steps
    undone = ledger.undone_by(steps.values())

    def needs_a_person(step: StepRecord) -> bool:
        if step.status == "waiting" or "settled" in step.facts or "inferred" in step.facts:
            return False
        has_remedy = "idempotent" in step.facts or "can_settle" in step.facts
        return ledger.may_have_acted(step) and not has_remedy and step.number not in undone

    def answers_for_inner_steps(step: StepRecord) -> bool:
        return step.effect and (step.number not in unanswered or needs_a_person(step))

    return [
        step
        for step in recording.records
        if step.number in unanswered
        and needs_a_person(step)
        and not any(map(answers_for_inner_steps, ancestors(steps, step)))
    ]


def pending(recording: Recording, wait: Wait) -> Pending:
    step = recording.timeline.steps[wait.step]
    approval = approval_of(step) if wait.needs != "settle" else None
    return Pending(
        run=recording.id,
        step=wait.step,
        name=wait.name,
        needs=wait.needs,
        reason=wait.reason,
        input=recording.tree(step.input),
        identity=recording.opening.identity,
        since=to_datetime(wait.since or step.started),
        expires=approval.expires if approval else None,
        commands=tuple(wait.commands(recording.id)),
    )
