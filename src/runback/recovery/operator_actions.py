"""What a person decides about a run. Each decision is a new receipt for the step, added to the
journal, and takes effect when the run is resumed."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from runback.core.codec import Encoded, Tree, encode, serialise
from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.core.log import ledger
from runback.core.log.entries import StepRecord, moment
from runback.core.log.recording import Recording
from runback.core.policy import approvals, schemas
from runback.core.policy.inbox import UNFINISHED, Pending, pending, waiting_in
from runback.core.policy.rules import ANSWER, APPROVAL
from runback.core.records import Run
from runback.core.replay.changes import graft
from runback.core.replay.modes.base import obstacle_to_serving
from runback.core.values.hashing import Value
from runback.core.values.nodes import unserializable_fields
from runback.runtime.base.clock import now
from runback.runtime.base.redacting import redactor_of
from runback.runtime.pipeline.denials import rejection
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
            "See which runs are going with: runback runs --status running",
        )
    store.ask_to_pause(run.id)


def settle(
    store: Store, run: str, step: int | str, result: Encoded | None, by: str, *, replaces: bool
) -> int:
    """`result` is None for an effect that did not take place."""

    def rule(found: StepRecord, recording: Recording) -> tuple[StepRecord, Value | None]:
        if "settled" in found.facts and not replaces:
            raise _already_settled(run, found)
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
        is_unsure = found.status in ("unknown", "cancelled", "error")
        is_lost = found.status == "ok" and obstacle_to_serving(found) is not None
        is_mendable = found.facts.get("settled") == "person"
        if "process_lost" in found.facts:
            return is_unsure or is_mendable or found.status == "waiting"
        return "key" in found.facts and (is_unsure or is_lost or is_mendable)

    require_name(by)
    return _rule_on(store, run, step, "an effect whose outcome is in doubt", is_open, rule)


def _with_its_failure(step: StepRecord, result: Value | None) -> StepRecord:
    """The agent has seen the failure, so that stays in its history, with any output that came with
    it. A person's result is only for the effect's undo."""
    if step.output and not step.facts.get("result_for_undo"):
        return step
    facts = step.facts | {"result_for_undo": True}
    return replace(step, output=result.ref if result else None, facts=facts)


def _already_settled(run: str, step: StepRecord) -> Error:
    outcome = "not done" if step.facts["settled"] == ledger.NOT_DONE else "done"
    latest = [outcome, *approvals.settlements_of(step)][-1]
    return Error(
        f"Step {step.number} ({step.name}) was already settled as {latest}.",
        f"To overrule that, run `runback settle {shlex.quote(run)} {step.number}` with --replace.",
    )


def approve(store: Store, run: str, step: int | str, by: str, edits: Tree = None) -> int:
    """`edits` holds other values for some of the arguments."""

    def rule(found: StepRecord, recording: Recording) -> tuple[StepRecord, Value | None]:
        if (deadline := approvals.deadline(found)) and now() > deadline:
            raise Error(
                f"The request of step {found.number} ({found.name}) expired at "
                f"{moment(deadline).astimezone():%Y-%m-%d %H:%M:%S}.",
                f"To have it asked again: runback resume {shlex.quote(run)}",
            )
        found = replace(found, facts=approvals.decided(found.facts, "approved", by, now()))
        if edits is None or (value := _edited(found, recording, edits)) is None:
            return found, None
        return replace(found, input=value.ref, asked=found.input), value

    require_name(by)
    return _rule_on(store, run, step, "waiting for approval", _is_asking(APPROVAL), rule)


def _edited(step: StepRecord, recording: Recording, edits: Tree) -> Value | None:
    asked = recording.tree(step.input)
    if not step.facts["can_be_edited"]:
        hint = "Approve it as it is, or reject it with a reason that tells the agent what to ask."
        raise Error(f"The arguments of step {step.number} ({step.name}) cannot be edited.", hint)
    if not isinstance(edits, dict) or not edits.keys() <= asked.keys():
        what = (
            f"has no argument {min(edits.keys() - asked.keys())!r}"
            if isinstance(edits, dict)
            else "takes its edits as a JSON object"
        )
        raise Error(f"Step {step.number} {what}.", f"Its arguments are: {', '.join(asked)}.")
    given = asked | {name: graft(value, asked[name]) for name, value in edits.items()}
    described = [
        schemas.parameters_of(recording.glance(step.schema)),
        *step.facts.get("accepts", ()),
    ]
    for name in edits:
        if serialise(given[name]) == serialise(asked[name]):
            continue
        if problem := schemas.misfit(name, given[name], asked[name], described):
            raise Error(
                f"The edit does not fit step {step.number} ({step.name}): {problem}.",
                f"The agent gave: {serialise({name: asked[name]}).decode():.200}",
            )
    return (
        redactor_of(recording).redact_value(
            Encoded(serialise(given), tuple(unserializable_fields(given))), "input"
        )
        if first_difference(asked, given)
        else None
    )


def reject(store: Store, run: str, step: int | str, by: str, reason: str) -> int:
    """It also takes back an approval that has not been used."""

    def rule(found: StepRecord, recording: Recording) -> tuple[StepRecord, Value]:
        error = redactor_of(recording).redact_value(encode(rejection(found.name, by, reason)))
        ended = _ended(found, "denied", "rejected", by)
        return replace(ended, error=error.ref, input=found.request, asked=None), error

    def is_unused(found: StepRecord) -> bool:
        return found.status == "waiting" and found.facts.get("waits_for") == APPROVAL

    require_name(by)
    return _rule_on(store, run, step, "waiting for approval", is_unused, rule)


def answer(store: Store, run: str, step: int | str, by: str, given: Encoded) -> int:
    def rule(found: StepRecord, recording: Recording) -> tuple[StepRecord, Value]:
        value = redactor_of(recording).redact_value(given, "output")
        return replace(_ended(found, "ok", "answered", by), output=value.ref), value

    require_name(by)
    return _rule_on(store, run, step, "waiting for an answer", _is_asking(ANSWER), rule)


def inbox(store: Store) -> list[Pending]:
    """Oldest first. A run that was killed may have made a request, or begun an effect."""
    found = []
    for status in UNFINISHED:
        for run in (run for run in list_runs(store, {}, status, None) if not run.home):
            # A damaged run hides no other's request.
            with suppress(Damaged):
                waits = waiting_in(run._recording, status)
                found += [pending(run._recording, wait) for wait in waits]
    return sorted(found, key=lambda request: request.since)


def _ended(step: StepRecord, status: str, decision: str, by: str) -> StepRecord:
    facts = approvals.decided(step.facts, decision, by, time := now())
    return replace(step, status=status, facts=facts, elapsed=time - step.started)


def _is_asking(need: str) -> Callable[[StepRecord], bool]:
    return lambda step: approvals.is_open(step) and step.facts["waits_for"] == need


def require_name(by: str) -> None:
    if not (isinstance(by, str) and by.strip() and by.isprintable()):
        raise Error(f"{by!r} is not a name.", "Say who decides with: --by NAME")


def _state(step: StepRecord) -> str:
    if (approval := approvals.approval_of(step)) and approval.by:
        return f"it was already {approvals.decision_of(step)} by {approval.by}"
    return f"it waits for an {step.facts['waits_for']}" if approval else f"it is {step.status}"


def _rule_on(
    store: Store,
    run: str,
    step: int | str,
    what: str,
    applies: Callable[[StepRecord], bool],
    rule: Callable[[StepRecord, Recording], tuple[StepRecord, Value | None]],
) -> int:
    with Lease.held(store, run):
        found = find_run(store, run)
        recording = found._recording
        # A name means the one call of that name that is in question.
        on_path = [s for s in recording.records if s.name == step and applies(s)]
        unsettled = [s for s in on_path if "settled" not in s.facts]
        named = (
            unsettled
            or on_path
            or [s for s in recording.every_step if s.name == step and applies(s)]
        )
        if len(named) > 1:
            numbers = ", ".join(str(each.number) for each in named)
            raise Error(f"Each of the steps {numbers} is named {step}.", "Give its number.")
        record = named[0] if named else found.step(step)._record
        is_off_path = record.status == "waiting" and recording.timeline.is_lapsed(record.number)
        if not applies(record) or is_off_path:
            state = "it is rolled back" if is_off_path else _state(record)
            raise Error(
                f"Step {record.number} ({record.name}) is not {what}: {state}.",
                f"See where the run stands with: runback show {shlex.quote(run)}",
            )
        ruled, value = rule(record, recording)
        writer = Writer.reopen(store, recording)
        writer.add(ruled, [value])
        writer.commit()
        return record.number
