"""The inbox: the steps of a run that are waiting for a person."""

from __future__ import annotations

import datetime as dt
from typing import Any

import msgspec

from runback.core.log import ledger
from runback.core.log.diagnostics import Wait
from runback.core.log.entries import StepRecord, to_datetime
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.log.vocabulary import RunStatus
from runback.core.policy.approvals import approval_of
from runback.core.policy.decisions import earlier_approval
from runback.core.replay.outcomes import waits_of
from runback.core.replay.resume_plan import open_steps
from runback.core.reports import Reportable

UNFINISHED: tuple[RunStatus, ...] = ("waiting", "interrupted", "failed", "stopped", "paused")
"""The statuses of a run whose process has exited before the run finished."""
NO_OUTCOME = "was begun and has no outcome, so it may or may not have taken place"


class EarlierApproval(msgspec.Struct, frozen=True):
    """An approval of the same call that has lapsed or was taken back."""

    by: str
    input: Any
    """The arguments as they were approved."""
    is_edited: bool


class Pending(Reportable, frozen=True):
    """A step that is waiting for a person.

    Attributes:
        run: The run's id.
        step: The step's number.
        name: The step's name.
        needs: What the person has to do: `approve`, `answer` or `settle` the step, `undo` what a
            rollback or an attempt has left, or `reply` to an interrupted graph through the agent.
        reason: Why the step is waiting.
        input: The call's arguments, or the question, as `runback show --json` prints them.
        identity: On whose behalf the run acts, if that was given.
        since: When the step began to wait.
        expires: When the request lapses, if it ever does.
        commands: The commands with which a person can end the wait.
        idempotency_key: For an effect with an unknown outcome: the key that its HTTP request
            carried in a header, if any. The service can look the request up by it.
        earlier_approval: If the call is asked for again: who approved it before, with which input.
    """

    run: str
    step: int
    name: str
    needs: str
    reason: str
    input: Any
    identity: str | None
    since: dt.datetime
    expires: dt.datetime | None
    commands: tuple[str, ...]
    idempotency_key: str | None = None
    earlier_approval: EarlierApproval | None = None


def waiting_in(recording: Recording, status: str) -> list[Wait]:
    """Returns the run's open requests, and the effects at which a resume would have to wait."""
    waits = waits_of(recording)
    cannot_resume = recording.pruning or recording.is_foreign or recording.opening.branch
    if status not in UNFINISHED or cannot_resume or recording.timeline.rollback:
        return waits
    listed = {wait.step for wait in waits}
    for step in _effects_to_settle(recording):
        if step.number not in listed:
            waits.append(Wait(step.number, step.name, "settle", NO_OUTCOME))
    return waits


def _effects_to_settle(recording: Recording) -> list[StepRecord]:
    """Returns the interrupted effects whose outcome only a person can find out."""
    unfinished = open_steps(recording)
    steps = recording.timeline.steps
    undone = ledger.undone_by(steps.values())

    def needs_a_person(step: StepRecord) -> bool:
        if step.status == "waiting" or "settled" in step.facts or "inferred" in step.facts:
            return False
        can_recover = "idempotent" in step.facts or "can_settle" in step.facts
        return ledger.may_have_acted(step) and not can_recover and step.number not in undone

    def covers_inner_steps(step: StepRecord) -> bool:
        return step.effect and (step.number not in unfinished or needs_a_person(step))

    return [
        step
        for step in recording.records
        if step.number in unfinished
        and needs_a_person(step)
        and not any(map(covers_inner_steps, ancestors(steps, step)))
    ]


def pending(recording: Recording, wait: Wait) -> Pending:
    step = recording.timeline.steps[wait.step]
    approval = approval_of(step) if wait.needs != "settle" else None
    key = _key_sent_by(recording, step) if wait.needs == "settle" else None
    reason = wait.reason
    if key and "request_key" in step.facts:
        reason += (
            ". It carries an idempotency key. If the service honours that key, set"
            " idempotent = true for the address under [http] in runback.toml, and resume the run"
        )
    elif key:
        reason += ". Its last request carries an idempotency key"
    return Pending(
        run=recording.id,
        step=wait.step,
        name=wait.name,
        needs=wait.needs,
        reason=reason,
        input=recording.tree(step.input),
        identity=recording.opening.identity,
        since=to_datetime(wait.since or step.started),
        expires=approval.expires if approval else None,
        commands=tuple(wait.commands(recording.id)),
        idempotency_key=key,
        earlier_approval=_earlier(recording, step) if wait.needs == "approve" else None,
    )


def _earlier(recording: Recording, step: StepRecord) -> EarlierApproval | None:
    approved = earlier_approval(recording, step.number)
    if approved is None:
        return None
    arguments = recording.tree_or_none(approved.input)
    return EarlierApproval(approved.facts["approved_by"], arguments, approved.asked is not None)


def _key_sent_by(recording: Recording, step: StepRecord) -> str | None:
    """Returns the idempotency key of a request, or that of the last request inside a tool."""
    parts = [inner for inner in recording.records if inner.parent == step.number]
    request = parts[-1] if parts else step
    return request.facts.get("request_key") or None
