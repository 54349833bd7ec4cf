"""What an adapter needs, besides `tools.py`, to record memory stores, checkpoints or connections.

Such an adapter keeps state for each run, and acts differently in a replay. So it gets to see the
run, which an adapter for tools does not.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from runback.capture.adapters import at_agent_end
from runback.capture.stdlib.time_and_random import recorded_id
from runback.capture.versions import has_capture_version
from runback.core.log.facts import Facts
from runback.core.redaction import placeholder_for
from runback.runtime.base.concurrency import ASYNC, SYNC, Concurrency, run_sync
from runback.runtime.base.context import CURRENT_TASK, unrecorded
from runback.runtime.extensions.rollback.compensation import NOT_DONE, EffectCall
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.executor import record_marker, run_step
from runback.runtime.state.call import QUESTIONS, Call
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext, current_task

__all__ = [
    "ASYNC",
    "CURRENT_TASK",
    "NOT_DONE",
    "SYNC",
    "Call",
    "Concurrency",
    "EffectCall",
    "MemoryCall",
    "RunContext",
    "RunLocal",
    "StepObserver",
    "StepState",
    "TaskContext",
    "at_agent_end",
    "current_task",
    "declare_question",
    "has_capture_version",
    "named_arguments",
    "record_marker",
    "recorded_id",
    "run_sync",
    "task_for_memory",
    "thread_facts",
    "unrecorded",
]

_LONGEST_THREAD = 200

_records_memory: RunLocal[bool] = RunLocal()


class MemoryCall(Call):
    """One call of a store's method. A write is an effect, which a fork simulates."""

    kind = "memory"
    can_be_replaced = True
    step: StepState

    def __init__(
        self, name: str, arguments: dict[str, Any], invoke: Callable[[], Any], *, effect: bool
    ) -> None:
        self.name = name
        self.input = arguments
        self.effect = effect
        self.was_invoked = False
        self._invoke = invoke

    def invoke(self) -> Any:
        self.was_invoked = True
        return self._invoke()

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function(**self.input)

    def run(self, task: TaskContext) -> Any:
        self.step = begin_step(task, self)
        return run_sync(run_step(task.run, self.step, SYNC)).unwrap()

    async def run_async(self, task: TaskContext) -> Any:
        self.step = begin_step(task, self)
        outcome = await run_step(task.run, self.step, ASYNC)
        return outcome.unwrap()


def task_for_memory() -> TaskContext | None:
    """Returns the task in which a call of a store is a step.

    Returns None inside another such step, and in a rerun of a recording that has no such steps.
    """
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


def thread_facts(run: RunContext, thread: str, turn: str | None = None) -> Facts:
    """Returns the facts that put a step, and so its run, in a conversation's thread.

    Facts are stored whatever the capture level, so a run that limits capture keeps only a hash of
    the name. A search finds the run by that hash too.
    """
    if run.settings.limits_capture or len(thread) > _LONGEST_THREAD or not thread.isprintable():
        name = placeholder_for(thread)
    else:
        name = run.values.redactor.redact_text(thread)
    return {"thread": name, "turn": turn} if turn else {"thread": name}


def declare_question(cls: type[BaseException]) -> None:
    """Says that a step which raises this exception has stopped for a person, and has not failed."""
    QUESTIONS.append(cls)


def named_arguments(
    method: Callable[..., Any], store: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Returns the arguments of a call of an unbound method by name, without `self`."""
    arguments = inspect.signature(method).bind(store, *args, **kwargs).arguments
    return dict(list(arguments.items())[1:])
