"""A step's receipt as it stands before its body runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runback.core.log.entries import StepRecord
from runback.core.replay.modes.base import Action, Decision
from runback.core.values.hashing import Value
from runback.runtime.base import tracing

if TYPE_CHECKING:
    from runback.runtime.pipeline.begin import Crossing

ORIGINS = {
    Action.SERVE: "recorded",
    Action.OVERRIDE: "override",
    Action.REPLACE: "simulated",
    Action.SIMULATE: "simulated",
}


def draft(crossing: Crossing, decision: Decision, sent: Value, schema: Value | None) -> StepRecord:
    session, call, request = crossing.session, crossing.call, crossing.request
    # In a resumed run, a step may carry on from one that was begun in an earlier life.
    begun = decision.recorded if session.is_live and decision.is_new else None
    retry_of, crossing.inherited_key = _earlier_attempt(crossing, decision, begun)
    is_keyed = request.effect and not request.is_part
    known: dict[str, object] = {
        "key": is_keyed and crossing.key,
        "idempotent": is_keyed and request.is_idempotent,
        "can_settle": is_keyed and request.can_settle,
        "unlabelled": request.is_unlabelled,
        "memory": request.memory,
        "scope": request.scope,
        "source": request.source,
        "handling": begun.facts.get("handling") if begun else session.handling(),
        **tracing.ambient(),
    }
    if crossing.action is Action.HOLD and call.can_be_amended:
        known["accepts"] = call.annotated()
    crossing.noted.update((name, value) for name, value in known.items() if value)
    started = begun.started if begun else session.tick()
    checkpoint = begun.checkpoint if begun else None
    if decision.is_new and not begun and crossing.is_at_top:
        checkpoint = session.schedule.due(request, started)
    return StepRecord(
        number=crossing.number,
        kind=call.kind,
        name=call.name,
        status="unknown",
        started=started,
        input=sent.ref,
        effect=request.effect,
        parent=crossing.parent.number if crossing.parent else session.mode.around,
        task=request.task,
        facts=crossing.facts(None),
        origin=ORIGINS.get(crossing.action, "live") if decision.result is None else "override",
        asked=None if sent is request.input else request.input.ref,
        version=call.version,
        retry_of=retry_of,
        schema=schema.ref if schema else None,
        files=begun.files if begun and "waits_for" not in begun.facts else None,
        checkpoint=checkpoint,
        undoes=call.undoes,
    )


def _earlier_attempt(
    crossing: Crossing, decision: Decision, begun: StepRecord | None
) -> tuple[int | None, str | None]:
    """The step that this one repeats, and the idempotency key that it takes over."""
    session = crossing.session
    retry_of, key = session.failures.pop(crossing.attempt, (None, None))
    if earlier := decision.retries or begun:
        return earlier.retry_of if begun else earlier.number, earlier.facts.get("key")
    if session.is_live and decision.recorded:
        return retry_of, decision.recorded.facts.get("key")
    if retry_of and session.mode.epoch(retry_of) != session.mode.epoch(crossing.number):
        return retry_of, None
    return retry_of, key
