"""Records decisions about a run: approve, withdraw, reject, answer, settle and pause.

Each decision about a step adds a new record of that step to the journal, and takes effect when the
run is resumed.
"""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection
from contextlib import suppress

from msgspec.structs import replace

from runback.core.codec import Encoded, Tree, encode, serialise
from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.core.identity import Decider, Outdated
from runback.core.log import ledger
from runback.core.log.entries import StepRecord, to_datetime
from runback.core.log.facts import ANSWER, APPROVAL
from runback.core.log.gaps import obstacle_to_replay
from runback.core.log.recording import Recording
from runback.core.policy import approvals, schemas
from runback.core.policy.approvals import rejection
from runback.core.records import Run
from runback.core.replay.changes import with_recorded_types
from runback.core.replay.inbox import UNFINISHED, Pending, pending, waiting_in
from runback.core.values.hashing import Value
from runback.core.values.nodes import unserializable_fields
from runback.runtime.base.clock import now
from runback.runtime.base.redacting import redactor_of
from runback.store import Store
from runback.store.database import Damaged
from runback.store.leases import Lease
from runback.store.reader import find_run, list_runs
from runback.store.writer import Writer


def pause(store: Store, run: Run) -> None:
    if run.status != "running" or run.parent:
        what = "a fork" if run.parent else run.status
        raise Error(
            f"Run {run.id} is {what}, so it cannot be paused.",
            "See which runs are active with: runback runs --status running",
        )
    store.ask_to_pause(run.id)


def settle(
    store: Store, run: str, step: int | str, result: Encoded | None, by: Decider, *, replaces: bool
) -> int:
    """Records the outcome of an effect. `result` is None if the effect did not happen."""

    def decide(found: StepRecord, recording: Recording) -> tuple[StepRecord, Value | None]:
        if "settled" in found.facts and not replaces:
            raise _already_settled(found)
        facts = approvals.settled(found.facts, result is not None, by, now())
        facts["settled"] = ledger.NOT_DONE if result is None else "person"
        value = None if result is None else redactor_of(recording).redact_value(result, "output")
        if found.status == "error":
            return _with_its_failure(replace(found, facts=facts), value), value
        if value is None:
            facts["ending"] = "interrupted"
            return replace(found, status="cancelled", origin="live", output=None, facts=facts), None
        facts.pop("ending", None)
        done = replace(found, status="ok", origin="override", output=value.ref, facts=facts)
        return replace(done, elapsed=found.elapsed or now() - found.started, edits=None), value

    def is_open(found: StepRecord) -> bool:
        is_unknown = found.status in ("unknown", "cancelled", "error")
        is_lost = found.status == "ok" and obstacle_to_replay(found) is not None
        can_be_replaced = found.facts.get("settled") == "person"
        if "process_lost" in found.facts:
            return is_unknown or can_be_replaced or found.status == "waiting"
        return "key" in found.facts and (is_unknown or is_lost or can_be_replaced)

    return _record_decision(
        store, run, step, by, "an effect whose outcome is unknown", is_open, decide
    )


def _with_its_failure(step: StepRecord, result: Value | None) -> StepRecord:
    """The agent has seen the failure, so the failure stays in its history, along with any output.
    The result that a person gives is used only by the effect's undo function."""
    if step.output and not step.facts.get("result_for_undo"):
        return step
    facts = step.facts | {"result_for_undo": True}
    return replace(step, output=result.ref if result else None, facts=facts)


def _already_settled(step: StepRecord) -> Error:
    outcome = "not done" if step.facts["settled"] == ledger.NOT_DONE else "done"
    latest = [outcome, *approvals.settlements_of(step)][-1]
    return Error(
        f"Step {step.number} ({step.name}) was already settled as {latest}.",
        "To overrule that, settle the step again with `replace=True`.",
    )


def approve(
    store: Store,
    run: str,
    step: int | str,
    by: Decider,
    edits: Tree = None,
    removed: Collection[str] = (),
) -> int:
    """Approves a waiting call, with new values for `edits` and without the arguments `removed`."""

    def decide(found: StepRecord, recording: Recording) -> tuple[StepRecord, Value | None]:
        deadline = approvals.deadline(found)
        if deadline and now() > deadline:
            raise Error(
                f"The request of step {found.number} ({found.name}) expired at "
                f"{to_datetime(deadline).astimezone():%Y-%m-%d %H:%M:%S}.",
                f"To make the request again: runback resume {shlex.quote(run)}",
            )
        found = replace(found, facts=approvals.decided(found.facts, "approved", by, now()))
        value = None if edits is None else _edited(found, recording, edits, removed)
        if value is None:
            return found, None
        return replace(found, input=value.ref, asked=found.input), value

    return _record_decision(
        store, run, step, by, "waiting for approval", _is_asking(APPROVAL), decide
    )


def _edited(
    step: StepRecord, recording: Recording, edits: Tree, removed: Collection[str]
) -> Value | None:
    asked = recording.tree(step.input)
    if not step.facts["can_be_edited"]:
        hint = "Approve it as it is, or reject it with a reason that tells the agent what to ask."
        raise Error(f"The arguments of step {step.number} ({step.name}) cannot be edited.", hint)
    hint = f"Its arguments are: {', '.join(asked)}."
    if not isinstance(edits, dict):
        raise Error(f"Step {step.number} takes its edits as a JSON object.", hint)
    if unknown := edits.keys() - asked.keys():
        raise Error(f"Step {step.number} has no argument {min(unknown)!r}.", hint)
    given = asked | {name: with_recorded_types(value, asked[name]) for name, value in edits.items()}
    described = [
        schemas.parameters_of(recording.tree_or_none(step.schema)),
        *step.facts.get("accepts", ()),
    ]
    for name in removed:
        is_required = any(schemas.is_required(name, schema) for schema in described)
        if is_required or name not in step.facts.get("optional", ()):
            raise Error(
                f"You removed {name}, but it is not known to be optional.",
                "Put it back with the value that you want, or reject the call and say why.",
            )
        del given[name]
    for name in edits:
        if serialise(given[name]) == serialise(asked[name]):
            continue
        if problem := schemas.misfit(name, given[name], asked[name], described):
            raise Error(
                f"The edit does not fit step {step.number} ({step.name}): {problem}.",
                f"The agent gave: {serialise({name: asked[name]}).decode():.200}",
            )
    if not first_difference(asked, given):
        return None
    encoded = Encoded(serialise(given), tuple(unserializable_fields(given)))
    return redactor_of(recording).redact_value(encoded, "input")


def withdraw(store: Store, run: str, step: int | str, by: Decider) -> int:
    """Takes back an approval that has not been used, so that the call waits for a decision again.

    A resume holds the run's lease, and the call's intent replaces the approval before the call
    starts. So either this comes first and the call does not run, or this is refused.
    """

    def decide(found: StepRecord, recording: Recording) -> tuple[StepRecord, None]:
        facts = approvals.withdrawn(found.facts, by, now())
        return replace(found, facts=facts, input=found.request, asked=None), None

    what = "an approved call that has yet to run"
    return _record_decision(store, run, step, by, what, approvals.is_unused, decide)


def reject(store: Store, run: str, step: int | str, by: Decider, reason: str) -> int:
    """Rejects a waiting call, even one that was approved but has not run yet."""

    def decide(found: StepRecord, recording: Recording) -> tuple[StepRecord, Value]:
        error = redactor_of(recording).redact_value(encode(rejection(found.name, by.name, reason)))
        ended = _ended(found, "denied", "rejected", by)
        return replace(ended, error=error.ref, input=found.request, asked=None), error

    def is_unused(found: StepRecord) -> bool:
        return found.status == "waiting" and found.facts.get("waits_for") == APPROVAL

    return _record_decision(store, run, step, by, "waiting for approval", is_unused, decide)


def answer(store: Store, run: str, step: int | str, by: Decider, given: Encoded) -> int:
    def decide(found: StepRecord, recording: Recording) -> tuple[StepRecord, Value]:
        value = redactor_of(recording).redact_value(given, "output")
        return replace(_ended(found, "ok", "answered", by), output=value.ref), value

    return _record_decision(
        store, run, step, by, "waiting for an answer", _is_asking(ANSWER), decide
    )


def inbox(store: Store) -> list[Pending]:
    """Returns what waits for a person, oldest first. Runs that were killed are included, because
    they may have made a request or started an effect."""
    found = []
    for status in UNFINISHED:
        for run in (run for run in list_runs(store, {}, status, None) if not run.home):
            # A damaged run must not hide the requests of other runs.
            with suppress(Damaged):
                waits = waiting_in(run._recording, status)
                found += [pending(run._recording, wait) for wait in waits]
    return sorted(found, key=lambda request: request.since)


def _ended(step: StepRecord, status: str, decision: str, by: Decider) -> StepRecord:
    time = now()
    facts = approvals.decided(step.facts, decision, by, time)
    return replace(step, status=status, facts=facts, elapsed=time - step.started)


def _is_asking(need: str) -> Callable[[StepRecord], bool]:
    return lambda step: approvals.is_open(step) and step.facts["waits_for"] == need


def require_unchanged(step: StepRecord, by: Decider) -> None:
    """Refuses a decision that was made on another state of the step. Hold the run's lease."""
    if by.seen is not None and by.seen != approvals.fingerprint(step):
        raise Outdated(
            f"Step {step.number} ({step.name}) has changed since it was shown to you.",
            "Your decision was not recorded. Look at the step as it is now.",
        )


def _state(step: StepRecord) -> str:
    approval = approvals.approval_of(step)
    if approval and approval.by:
        state = f"it was already {approvals.decision_of(step)} by {approval.by}"
        has_begun = "approved_by" in step.facts and not approvals.is_unused(step)
        return f"{state}, and the approval has been used" if has_begun else state
    return f"it waits for an {step.facts['waits_for']}" if approval else f"it is {step.status}"


def _record_decision(
    store: Store,
    run: str,
    step: int | str,
    by: Decider,
    what: str,
    applies: Callable[[StepRecord], bool],
    decide: Callable[[StepRecord, Recording], tuple[StepRecord, Value | None]],
) -> int:
    """Adds the record that `decide` returns for the step, and returns the number of the step.

    `applies` says which steps can take this decision, and `what` describes them in an error.
    """
    with Lease.held(store, run):
        found = find_run(store, run)
        recording = found._recording
        # A name is enough if only one call with that name can take the decision.
        current = [s for s in recording.records if s.name == step and applies(s)]
        unsettled = [s for s in current if "settled" not in s.facts]
        named = (
            unsettled
            or current
            or [s for s in recording.every_step if s.name == step and applies(s)]
        )
        if len(named) > 1:
            numbers = ", ".join(str(each.number) for each in named)
            raise Error(
                f"Each of the steps {numbers} is named {step}.", "Give the step's number instead."
            )
        record = named[0] if named else found.step(step)._record
        require_unchanged(record, by)
        is_rolled_back = record.status == "waiting" and recording.timeline.is_lapsed(record.number)
        if not applies(record) or is_rolled_back:
            state = "it is rolled back" if is_rolled_back else _state(record)
            raise Error(
                f"Step {record.number} ({record.name}) is not {what}: {state}.",
                f"See where the run stands with: runback show {shlex.quote(run)}",
            )
        decided, value = decide(record, recording)
        writer = Writer.reopen(store, recording)
        writer.add(decided, [value])
        writer.commit()
        return record.number
