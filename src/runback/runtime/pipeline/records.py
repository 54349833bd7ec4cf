"""A step's record as it stands before its function runs, and the step's idempotency key."""

from __future__ import annotations

from typing import Any

from runback.core.log.entries import StepRecord
from runback.core.log.facts import Facts
from runback.core.log.vocabulary import Origin
from runback.core.replay.decision import Source, WaitFor
from runback.core.values.hashing import Value, digest_of
from runback.runtime.base import signals, tracing
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState

_ORIGINS: dict[Source, Origin] = {
    Source.RECORDED: "recorded",
    Source.OVERRIDE: "override",
    Source.FAULT: "override",
    Source.REPLACEMENT: "simulated",
    Source.SIMULATION: "simulated",
}


def new_step_record(
    run: RunContext, step: StepState, sent: Value, schema: Value | None
) -> StepRecord:
    """`sent` is the input of the call that is really made, which a fork may have edited."""
    call, request, decision = step.call, step.request, step.decision
    # In a resumed run, a step may continue one that was begun before the run stopped.
    begun = decision.recorded if run.mode.is_live and decision.is_new else None
    retry_of = None
    if run.recent.failed or decision.recorded or decision.retries:
        retry_of = follow_earlier_attempt(run, step, begun)
    _note_facts(run, step, begun)

    checkpoint, files = None, None
    if begun:
        started, checkpoint = begun.started, begun.checkpoint
        if "waits_for" not in begun.facts:
            files = begun.files
    else:
        # If other events have come since the request, as they may at a gate, the step starts now.
        started = request.time if request.time == run.control.latest else run.control.tick()
        if decision.is_new and step.is_at_top:
            checkpoint = run.recent.schedule.due(request, started)

    is_held = decision.wait is WaitFor.APPROVAL
    return StepRecord(
        number=decision.number,
        kind=call.kind,
        name=call.name,
        status="waiting" if is_held else "unknown",
        started=started,
        input=sent.ref,
        effect=request.effect,
        parent=step.parent.number if step.parent else run.mode.around,
        task=request.task,
        facts=facts_of(step, None),
        origin=_ORIGINS.get(decision.source, "live") if decision.result is None else "override",
        asked=None if sent is request.input else request.input.ref,
        version=call.version,
        retry_of=retry_of,
        schema=schema.ref if schema else None,
        files=files,
        checkpoint=checkpoint,
        undoes=call.undoes,
    )


def _note_facts(run: RunContext, step: StepState, begun: StepRecord | None) -> None:
    """Notes what a later resume, fork or report needs to know about the request."""
    request, facts = step.request, step.notes.facts
    if request.effect and not request.is_part:
        facts["key"] = idempotency_key(run, step)
        if request.is_idempotent:
            facts["idempotent"] = True
        if request.can_settle:
            facts["can_settle"] = True
    handling = begun.facts.get("handling") if begun else signals.handling(*run.control.began)
    optional: Facts = {
        "unlabelled": request.is_unlabelled,
        "memory": request.memory,
        "scope": request.scope,
        "source": request.source,
        "handling": handling,
    }
    for name, value in optional.items():
        if value:
            facts[name] = value
    facts.update(tracing.current_span_ids())
    if step.decision.wait is WaitFor.APPROVAL:
        if step.call.can_be_amended and (schemas := step.call.argument_schemas()):
            facts["accepts"] = schemas
        if step.call.can_be_amended and (optional_names := step.call.optional_arguments()):
            facts["optional"] = optional_names
        facts["can_be_edited"] = step.call.can_be_amended


def facts_of(step: StepState, output: Any) -> Facts:
    """All facts for the step's record. `output` is None until the step has one."""
    return step.call.facts(output) | (step.call.per_run_facts or {}) | step.notes.facts


def idempotency_key(run: RunContext, step: StepState) -> str:
    """The same for a retry or a resume of the step, and new in a fork or after a rollback."""
    if step.part_of:
        return idempotency_key(run, step.part_of)
    if known := step.call.key or step.progress.inherited_key:
        return known
    number = step.number
    identity = f"{run.mode.run_id(number)} {number} {step.call.name} "
    return digest_of(identity.encode() + step.request.input.ref.digest)[1:17].hex()


def note_failure(run: RunContext, step: StepState) -> None:
    """Lets a retry of this step take over its idempotency key."""
    run.recent.failed[_call_identity(step)] = step.number, idempotency_key(run, step)


def _call_identity(step: StepState) -> tuple[Any, ...]:
    """What a retry has in common with the call that failed."""
    parent = step.parent.number if step.parent else 0
    return parent, step.call.kind, step.call.name, step.request.input.ref.digest


def follow_earlier_attempt(
    run: RunContext, step: StepState, begun: StepRecord | None
) -> int | None:
    """Gives the step the key of the attempt that it repeats, and returns that attempt's number."""
    decision = step.decision
    retry_of, key = run.recent.failed.pop(_call_identity(step), (None, None))
    if earlier := decision.retries or begun:
        retry_of = earlier.retry_of if begun else earlier.number
        key = earlier.facts.get("key")
    elif run.mode.is_live and decision.recorded:
        key = decision.recorded.facts.get("key")
    elif retry_of and run.mode.epoch(retry_of) != run.mode.epoch(decision.number):
        # A rollback lies between the two, so the effect is meant to happen again.
        key = None
    step.progress.inherited_key = key
    return retry_of
