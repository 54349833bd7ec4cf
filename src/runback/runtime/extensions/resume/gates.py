"""What a resumed run's step may have to wait for before it is safe to run."""

from __future__ import annotations

from typing import NoReturn

from runback.core.log.diagnostics import Wait
from runback.core.log.entries import StepRecord
from runback.core.outcome import Outcome
from runback.core.replay.decision import Decision, WaitFor
from runback.core.replay.modes.resume import ResumeMode
from runback.core.replay.order import Event
from runback.runtime.base.concurrency import POLL_INTERVAL, Concurrency
from runback.runtime.base.context import entered
from runback.runtime.extensions.rollback import compensation
from runback.runtime.extensions.waiting import stop_and_wait
from runback.runtime.state.extension_points import Gate
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState
from runback.runtime.state.task import inside, is_alone


class HistoryGate(Gate):
    """Holds a call that the recording lacks until the agent has repeated all recorded steps.

    Only then is the call known to be new. Otherwise it may be a recorded call that has changed,
    and running it could pay twice.
    """

    reason = WaitFor.HISTORY

    def __init__(self, run: RunContext, mode: ResumeMode) -> None:
        self._run = run
        self._mode = mode

    async def resolve(self, step: StepState, io: Concurrency) -> None:
        mode, control = self._mode, self._run.control
        awaited, timeout = None, 0.0
        while True:
            with control.lock:
                control.require_running()
                expected = self._next_expected(step, io)
                if expected is None:
                    return
                if expected is not awaited:
                    awaited = expected
                    timeout = mode.order.timeout_for(Event(expected.started, False, expected))
                is_only_task = not step.caller.label and is_alone(self._run, step.caller)
                if timeout < 0 or is_only_task or io.blocks_loop:
                    mode.drift(mode.matcher.explain(step.request))
                    control.stop()
            await io.waiter().wait(POLL_INTERVAL)
            timeout -= POLL_INTERVAL

    def _next_expected(self, step: StepState, io: Concurrency) -> StepRecord | None:
        if io.blocks_loop:
            # The other tasks cannot run while this one waits, so only its own steps count.
            unmatched = self._mode.matcher.unmatched()
            if all(recorded.task != step.caller.label for recorded in unmatched):
                return None
        return self._mode.next_expected()


class SettleGate(Gate):
    """Asks an interrupted effect's `settle` function whether the effect took place."""

    reason = WaitFor.SETTLE_FUNCTION

    def __init__(self, run: RunContext, mode: ResumeMode) -> None:
        self._run = run
        self._recording = mode.recording

    async def resolve(self, step: StepState, io: Concurrency) -> Decision:
        recorded = step.recorded
        assert recorded
        decision = step.decision._replace(wait=None)
        try:
            result = await self._ask(step, recorded, io)
        except Exception as problem:
            if step.request.is_idempotent and recorded.facts.get("idempotent"):
                return decision
            reason = f"has no outcome, and its settle function failed ({problem!r})"
            wait = Wait(recorded.number, recorded.name, "settle", reason)
            await stop_and_wait(self._run, step, io, wait)
        if result is compensation.NOT_DONE:
            return decision
        step.notes.facts["settled"] = "function"
        return decision._replace(known_outcome=Outcome(result))

    async def _ask(self, step: StepState, recorded: StepRecord, io: Concurrency) -> object:
        run = self._run
        handlers = compensation.find(run, recorded, step.call)
        settle = handlers.settle
        assert settle
        with entered(inside(run, step)):
            redactor = run.values.redactor
            call = compensation.effect_call(self._recording, recorded, handlers, redactor)
            return await io.call_user_function(lambda: settle(call))


class OperatorGate(Gate):
    """Stops at an interrupted effect, until a person says whether the effect took place."""

    reason = WaitFor.OPERATOR

    def __init__(self, run: RunContext) -> None:
        self._run = run

    async def resolve(self, step: StepState, io: Concurrency) -> NoReturn:
        reason = "was begun and has no outcome, so it may or may not have taken place"
        wait = Wait(step.number, step.call.name, "settle", reason)
        await stop_and_wait(self._run, step, io, wait)
