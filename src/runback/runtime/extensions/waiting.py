"""Stops a run at a step that needs a person, so that the run can be resumed later."""

from __future__ import annotations

import threading
from typing import NoReturn

from runback.core.log.diagnostics import Wait
from runback.core.replay.decision import WaitFor
from runback.runtime.base.concurrency import POLL_INTERVAL, Concurrency
from runback.runtime.extensions.approvals import prompts
from runback.runtime.state.extension_points import Gate
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState

_MAX_POLLS_FOR_READS = 3000
"""A read in flight is waited for this long. An effect is waited for however long it takes."""
_IDLE_POLLS = 3
"""The run stops once no step has been in flight for this many polls in a row."""


class PauseGate(Gate):
    reason = WaitFor.PAUSE

    def __init__(self, run: RunContext) -> None:
        self._run = run

    async def resolve(self, step: StepState, io: Concurrency) -> NoReturn:
        await pause(self._run, step, io)


async def pause(run: RunContext, step: StepState, io: Concurrency) -> NoReturn:
    run.mode.diagnostics.is_paused = True
    await stop_and_wait(run, step, io, None)


async def stop_and_wait(
    run: RunContext, step: StepState, io: Concurrency, wait: Wait | None
) -> NoReturn:
    """Stops the run, once the other tasks have finished the steps that they have in flight.

    Those tasks continue meanwhile, and may come to wait too. `wait` is None for a pause.
    """
    control = run.control
    with control.lock:
        if wait:
            run.mode.diagnostics.waits.append(wait)
        control.in_flight.waiting_steps.update(step.lineage())
    try:
        if wait:
            await prompts.notify(run, wait, io)
        await _let_others_finish(run, io)
    finally:
        # This holds if the wait is cancelled too. A retry would otherwise pass for a new call.
        with control.lock:
            run.mode.halt(str(wait) if wait else "it was paused")
    control.stop()


async def _let_others_finish(run: RunContext, io: Concurrency) -> None:
    polls = idle_polls = 0
    while idle_polls < _IDLE_POLLS:
        if not run.control.in_flight.tasks or run.mode.diagnostics.stopped:
            return
        await io.waiter().wait(POLL_INTERVAL)
        polls += 1
        others = _steps_that_can_finish(run, io)
        if any(step.is_effect or polls < _MAX_POLLS_FOR_READS for step in others):
            idle_polls = 0
        else:
            idle_polls += 1


def _steps_that_can_finish(run: RunContext, io: Concurrency) -> list[StepState]:
    in_flight = run.control.in_flight
    with run.control.lock:
        held_tasks = {step.caller.label for step in in_flight.waiting_steps if step.decision.wait}
        return [
            step
            for step in in_flight.steps - in_flight.waiting_steps
            if step.call.kind != "agent"
            and step.caller.label not in held_tasks
            and (io.is_async or step.thread != threading.get_ident())
        ]
