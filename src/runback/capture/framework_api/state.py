"""What the adapters share for the stores in which a framework keeps an agent's memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from runback.runtime.base.concurrency import ASYNC, SYNC, run_sync
from runback.runtime.base.context import unrecorded
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.executor import run_step
from runback.runtime.state.call import Call
from runback.runtime.state.run import RunLocal
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext, current_task

_records_memory: RunLocal[bool] = RunLocal()


def memory_scope() -> TaskContext | None:
    """The scope in which a use of a store is a step. There is none inside another such step, or
    in the rerun of a run that was recorded without these steps."""
    task = current_task()
    if task is None or (task.step and isinstance(task.step.call, MemoryCall)):
        return None
    run = task.run
    if run.replayer is None:
        return task
    if run not in _records_memory:
        with run.control.lock, unrecorded():
            _records_memory[run] = run.replayer.recording.launch.records_memory
    return task if _records_memory[run] else None


class MemoryCall(Call):
    """One call of a store's method. A write is an effect, which a fork simulates."""

    kind = "memory"
    can_be_replaced = True
    step: StepState

    def __init__(
        self, name: str, given: dict[str, Any], perform: Callable[[], Any], *, effect: bool
    ) -> None:
        self.name, self.input, self.effect, self._perform = name, given, effect, perform
        self.was_performed = False

    def invoke(self) -> Any:
        self.was_performed = True
        return self._perform()

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function(**self.input)

    def take(self, task: TaskContext) -> Any:
        self.step = begin_step(task, self)
        return run_sync(run_step(task.run, self.step, SYNC)).unwrap()

    async def take_async(self, task: TaskContext) -> Any:
        self.step = begin_step(task, self)
        return (await run_step(task.run, self.step, ASYNC)).unwrap()
