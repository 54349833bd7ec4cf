"""The life of a step, from the agent's call to its result.

`begin_step` numbers the call and has the mode decide about it. `run_step` then shows the whole
order of events. Streams go through the same events, in `streams.py`.

The code is written once, as coroutines. With `SYNC` nothing in them ever suspends, so `run_sync`
runs them without an event loop.
"""

from __future__ import annotations

from collections.abc import Callable
from types import CoroutineType
from typing import Any

from runback.core.outcome import Outcome
from runback.runtime.base.concurrency import ASYNC, SYNC, Concurrency, run_sync
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.gates import pass_gates
from runback.runtime.pipeline.invocation import expects_coroutine, invoke
from runback.runtime.pipeline.live import prepare_to_run
from runback.runtime.pipeline.recorded_results import finish_replay, replayed_outcome, wait_for_turn
from runback.runtime.pipeline.results import commit_result, end_step, interrupt_step, write_result
from runback.runtime.state.call import Call
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import Phase, StepState
from runback.runtime.state.task import TaskContext


async def run_step(
    run: RunContext, step: StepState, io: Concurrency, function: Callable[[], Any] | None = None
) -> Outcome:
    """Takes a step that has begun to its end. `function` continues what a plain function began."""
    if not io.is_async and expects_coroutine(step):
        return Outcome(_run_when_awaited(run, step))
    outcome = Outcome()
    try:
        # 1. Wait for whatever has to come first, such as an approval.
        if step.decision.wait:
            await pass_gates(run, step, io)

        # 2a. Return a recorded result, at its place in the recorded order.
        if step.is_replayed:
            step.advance(Phase.REPLAYING)
            await wait_for_turn(run, step, io)
            outcome = replayed_outcome(run, step)
            finish_replay(run, step, outcome)
            return outcome

        # 2b. Or put the intent on disk, and only then run the function.
        await prepare_to_run(run, step, io)
        step.advance(Phase.RUNNING)
        outcome = await invoke(run, step, io, function)
        if not io.is_async and type(outcome.value) is CoroutineType:
            return Outcome(_run_when_awaited(run, step, lambda: outcome.value))
        if run.replayer or step.progress.has_waited:
            await wait_for_turn(run, step, io)
    except BaseException as cause:
        # The step was cancelled or stopped. An effect may have its result by now, which is kept.
        interrupt_step(run, step, cause, outcome.value)
        raise

    # 3. Put the result on disk, and only then let the agent see it.
    write_result(run, step, outcome, io)
    await commit_result(run, step, io)
    return outcome


async def _run_when_awaited(
    run: RunContext, step: StepState, function: Callable[[], Any] | None = None
) -> Any:
    """A plain function that returns a coroutine, as a decorator's wrapper may, is one step."""
    step.call.was_awaited = True
    outcome = await run_step(run, step, ASYNC, function)
    return outcome.unwrap()


def call_step(task: TaskContext, call: Call) -> Any:
    """Makes a call as a step, and returns its result or raises its error."""
    return run_sync(run_step(task.run, begin_step(task, call), SYNC)).unwrap()


async def call_step_async(task: TaskContext, call: Call) -> Any:
    outcome = await run_step(task.run, begin_step(task, call), ASYNC)
    return outcome.unwrap()


def record_marker(task: TaskContext, call: Call) -> Any:
    """Takes a step that has no function, such as a checkpoint.

    A marker does not wait for its turn or for its commit, since that would block an event loop.
    Returns None, unless a fork has given the marker a result.
    """
    run, step = task.run, begin_step(task, call)
    if step.is_replayed:
        outcome = replayed_outcome(run, step)
        finish_replay(run, step, outcome)
        return outcome.value
    run_sync(pass_gates(run, step, SYNC))
    run_sync(prepare_to_run(run, step, SYNC))
    end_step(run, step, Outcome())
    return None
