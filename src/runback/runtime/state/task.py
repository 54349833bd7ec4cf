"""Where the running code is: in which run, inside which step, and in which task."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from zlib import crc32

from runback.core.replay.decision import WaitFor
from runback.core.values.hashing import digest_of
from runback.runtime.base import context
from runback.runtime.base.context import CURRENT_TASK
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.step import CallingTask, StepState

_MAX_LABEL = 64


@dataclass(eq=False, slots=True)
class TaskContext(CallingTask):
    run: RunContext
    step: StepState | None = None
    """The innermost step that the code is inside of."""

    def spawn(self, token: object, work: object) -> TaskContext:
        """Returns the context of a new task, which counts as running until `end_task(token)`.

        Tasks are counted apart for each kind of `work`. So a task that a library starts only while
        its cache is cold does not shift the labels of the others.
        """
        kind = crc32(str(getattr(work, "__qualname__", "")).encode()) % 4096
        count = next(self.spawned.setdefault(kind, itertools.count(1)))
        label = f"{self.label}.{kind:x}-{count}".removeprefix(".")
        if len(label) > _MAX_LABEL:
            label = digest_of(label.encode())[1:9].hex()
        running = self.run.control.in_flight.tasks
        running[token] = label
        lineage = frozenset(each for each in (*self.lineage, token) if each in running)
        return TaskContext(
            self.run, self.step, label=label, lineage=lineage, trackers=self.trackers
        )

    @property
    def recorded_step(self) -> int | None:
        """The recorded step that the code is inside of: 0 at the top, None inside a new step."""
        if self.step is None:
            return 0
        decision = self.step.decision
        if decision.recorded is None or decision.wait is WaitFor.LIVE_COMPARE:
            return None
        return decision.recorded.number

    @property
    def is_alone(self) -> bool:
        return is_alone(self.run, self)


_main_tasks: RunLocal[TaskContext] = RunLocal()


def main_task(run: RunContext) -> TaskContext:
    """The context in which the agent starts."""
    return _main_tasks.get(run) or _main_tasks.setdefault(run, TaskContext(run))


def current_task() -> TaskContext | None:
    """The context of the running code, or None outside a run."""
    task: TaskContext | None = CURRENT_TASK.get(context.process_task)
    # Work that outlives a recording is ordinary code again. Work that outlives a replay is not.
    if task is not None and task.run.control.is_closed and task.run.mode.is_live:
        return None
    return task


def inside(run: RunContext, step: StepState) -> TaskContext:
    """The context in which a step's function runs."""
    caller = step.caller
    return TaskContext(
        run,
        step,
        label=caller.label,
        lineage=caller.lineage,
        trackers=caller.trackers,
        spawned=step.notes.spawned,
    )


def caller_of(run: RunContext, step: StepState) -> TaskContext:
    """The context in which a step was called."""
    caller = step.caller
    return TaskContext(
        run,
        step.parent,
        label=caller.label,
        lineage=caller.lineage,
        trackers=caller.trackers,
        spawned=caller.spawned,
    )


def is_alone(run: RunContext, caller: CallingTask) -> bool:
    """Whether no task is running but this one and the tasks that started it."""
    return run.control.in_flight.tasks.keys() <= caller.lineage


def end_task(run: RunContext, token: object) -> None:
    label = run.control.in_flight.tasks.pop(token, None)
    if run.replayer:
        run.replayer.note_task_ended(label)
