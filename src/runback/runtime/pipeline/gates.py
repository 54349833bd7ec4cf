"""What a step may have to wait for before its body runs: the rest of the history, the news of an
earlier attempt, or a person.

Each gate either gives the step another action, or stops the run.
"""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from runback.core.codec import encode_checked, parse
from runback.core.log.diagnostics import Wait
from runback.core.policy import approvals
from runback.core.replay.modes.base import Action
from runback.core.replay.modes.live_replay import LiveReplayMode
from runback.core.replay.modes.resume import ResumeMode
from runback.core.replay.order import Event
from runback.core.values.rope import Rope
from runback.runtime.base.concurrency import POLL_INTERVAL, Concurrency, Outcome, run_sync
from runback.runtime.extensions.approvals import prompts
from runback.runtime.extensions.groups import membership
from runback.runtime.extensions.rollback import compensation
from runback.runtime.pipeline.denials import rejection
from runback.runtime.state.task import entered, outside

if TYPE_CHECKING:
    from runback.runtime.pipeline.begin import Crossing

_GLANCES_AT_A_READ = 3000
_STANDING_BY = 0.05
"""Seconds between two looks at the group."""
_SECONDS_UNATTENDED, _SECONDS_BLOCKING = 2.0, 10.0


async def _queue(crossing: Crossing, io: Concurrency) -> None:
    """A request that the history lacks is new only if all of the history turns up. Otherwise it
    may be a recorded call that has changed, and running it could pay twice."""
    session, task = crossing.session, crossing.outer.task
    mode = session.mode
    assert isinstance(mode, ResumeMode)
    blocks_others = io.blocks_loop
    awaited, patience = None, 0.0
    while True:
        with session.lock:
            session.require_going()
            next_expected = mode.next_expected()
            if blocks_others and all(step.task != task for step in mode.matcher.unclaimed()):
                next_expected = None
            if next_expected is None:
                return crossing.begin(mode.decide_anew(crossing.request))
            if next_expected is not awaited:
                awaited, patience = (
                    next_expected,
                    mode.order.patience(Event(next_expected.started, False, next_expected)),
                )
            is_hopeless = crossing.outer.is_alone and not task
            if patience < 0 or is_hopeless or blocks_others:
                mode.drift(mode.matcher.explain(crossing.request))
                session.stop()
        await io.waiter().wait(POLL_INTERVAL)
        patience -= POLL_INTERVAL


async def _settle(crossing: Crossing, io: Concurrency) -> None:
    session, step = crossing.session, crossing.recorded
    assert step and session.turns
    try:
        remedy = compensation.find(session, step, crossing.call)
        settle = remedy.settle
        assert settle
        with entered(crossing.scope):
            call = compensation.effect_call(
                session.turns.mode.recording, step, remedy, session.redactor
            )
            result = await io.call_user_function(lambda: settle(call))
    except Exception as problem:
        if not (crossing.request.is_idempotent and step.facts.get("idempotent")):
            reason = f"has no outcome, and its settle function failed ({problem!r})"
            await park(crossing, io, Wait(step.number, step.name, "settle", reason))
        result = compensation.NOT_DONE
    if result is not compensation.NOT_DONE:
        crossing.settled, crossing.noted["settled"] = Outcome(result), "function"
    crossing.action = Action.RUN


async def _wait(crossing: Crossing, io: Concurrency) -> None:
    reason = "was begun and has no outcome, so it may or may not have taken place"
    await park(crossing, io, Wait(crossing.number, crossing.call.name, "settle", reason))


async def _hold(crossing: Crossing, io: Concurrency) -> None:
    session, wait, reply = crossing.session, approvals.wait_for(crossing.record), None
    if prompts.is_at_hand(session):
        given = parse(bytes(crossing.request.input.rope))
        reply = await prompts.prompt(session, wait, given, io)
    with session.lock:
        lapse = approvals.lapse(crossing.record, session.mode.policy.version, session.tick())
        if reply and not (lapse and reply.decision == "approved"):
            return _obey(crossing, reply)
    await park(crossing, io, wait)


def _obey(crossing: Crossing, reply: prompts.Reply) -> None:
    session, name, by = crossing.session, crossing.call.name, prompts.name()
    session.require_going()
    crossing.noted = approvals.decided(crossing.noted, reply.decision, by, session.tick())
    crossing.noted.pop("waits_for", None)
    if reply.decision == "rejected":
        crossing.action, crossing.refusal = Action.DENY, rejection(name, by, reply.text)
    else:
        crossing.settled = Outcome(reply.text) if reply.decision == "answered" else None
        session.mode.use_approval(name)
        crossing.go_ahead()


async def _pause(crossing: Crossing, io: Concurrency) -> None:
    crossing.session.mode.diagnostics.is_paused = True
    await park(crossing, io, None)


async def _stand_by(crossing: Crossing, io: Concurrency) -> None:
    """A rollback that nobody is carrying out may stay so for long, and one whose undos call this
    process needs its event loop. In either case the run is paused instead."""
    session, idle, blocked = crossing.session, 0.0, 0.0
    while hindrance := membership.hindrance(session):
        idle = idle + _STANDING_BY if hindrance == "cut short" else 0
        blocked += _STANDING_BY * io.blocks_loop
        if idle > _SECONDS_UNATTENDED or blocked > _SECONDS_BLOCKING:
            return await _pause(crossing, io)
        session.require_going()
        await io.waiter().wait(_STANDING_BY)
    with session.lock:
        session.require_going()
        return crossing.begin(crossing.put_off)


async def _ask_again(crossing: Crossing, io: Concurrency) -> tuple[str, bytes]:
    """Today's `output` or `error`, as it would be stored."""
    session, call = crossing.session, crossing.call

    async def ask() -> Any:
        answer = await io.call_user_function(call.perform)
        if isinstance(answer, AsyncIterator):
            return [call.keep(part) async for part in answer]
        return list(map(call.keep, answer)) if isinstance(answer, Iterator) else answer

    today = await io.call(ask if io.is_async else lambda: run_sync(ask()))
    part = "output" if today.error is None else "error"
    stored = encode_checked(call.store(today.value) if today.error is None else today.error).data
    with session.lock:
        return part, session.admit(Rope([stored]), (), part).data


async def _probe(crossing: Crossing, io: Concurrency) -> None:
    session, step = crossing.session, crossing.recorded
    assert step and isinstance(session.mode, LiveReplayMode)
    with entered(crossing.scope):
        part, today = await _ask_again(crossing, io)
    with session.lock:
        session.mode.compare(step, {part: parse(today)})
    crossing.action = Action.SERVE


async def _refill(crossing: Crossing, io: Concurrency) -> None:
    session, step = crossing.session, crossing.recorded
    assert step and step.output and session.turns
    with outside():
        part, today = await _ask_again(crossing, io)
    with session.lock:
        if part == "output":
            session.redactor.renew(session.turns.mode.recording.read(step.output), today)
    crossing.action = Action.SERVE


async def keep_pace(crossing: Crossing, io: Concurrency) -> None:
    session = crossing.session
    with session.lock:
        now = session.tick()
        session.next_slot = max(session.next_slot, now) + int(session.pace * 1e6)
    await io.waiter().wait((session.next_slot - now) / 1e6)


async def _arrive(crossing: Crossing, io: Concurrency) -> None:
    assert crossing.session.arrival
    await crossing.session.arrival(io)
    crossing.session.stop()


async def park(crossing: Crossing, io: Concurrency, wait: Wait | None) -> NoReturn:
    """Stops the run, once the other tasks have finished what they have in flight. Meanwhile they
    go on, and may come to wait too."""
    session = crossing.session
    with session.lock:
        session.mode.diagnostics.waits += filter(None, [wait])
        session.parked.update(crossing.lineage())
    try:
        if wait:
            await prompts.notify(session, wait, io)
        calm = glances = 0
        while calm < 3 and session.tasks and not session.mode.diagnostics.stopped:
            await io.waiter().wait(POLL_INTERVAL)
            glances += 1
            busy = _in_flight(crossing, io)
            is_busy = any(step.is_effect or glances < _GLANCES_AT_A_READ for step in busy)
            calm = 0 if is_busy else calm + 1
    finally:
        # Also if the wait is cancelled: a retry would otherwise pass for a new call.
        with session.lock:
            session.mode.halt(str(wait) if wait else "it was paused")
    session.stop()


def _in_flight(crossing: Crossing, io: Concurrency) -> list[Crossing]:
    """The steps that can finish while this one waits."""
    session = crossing.session
    with session.lock:
        halted = {step.outer.task for step in session.parked if step.action in GATES}
        return [
            step
            for step in session.running - session.parked
            if step.call.kind != "agent"
            and step.outer.task not in halted
            and (io.is_async or step.thread != threading.get_ident())
        ]


Gate: TypeAlias = Callable[["Crossing", Concurrency], Awaitable[None]]

GATES: dict[Action, Gate] = {
    Action.QUEUE: _queue,
    Action.PROBE: _probe,
    Action.REFILL: _refill,
    Action.SETTLE: _settle,
    Action.WAIT: _wait,
    Action.HOLD: _hold,
    Action.PAUSE: _pause,
    Action.STAND_BY: _stand_by,
    Action.ARRIVE: _arrive,
}
