"""The context variable that says in which run, step and task the running code is.

Its values are `TaskContext`s, which are defined a layer above. This module only switches between
them, so that Runback's own work can be kept out of a run.
"""

from __future__ import annotations

from contextlib import ContextDecorator
from contextvars import ContextVar
from typing import Any

CURRENT_TASK: ContextVar[Any] = ContextVar("runback")
"""None means outside any run, even in a process that is recorded as a whole."""

GRANT_VARIABLE = "RUNBACK_GRANT"
"""The environment variable in which a child process gets its parent's policy."""

process_task: Any = None
"""Set when the whole process is one run. It holds in threads that Runback did not see start."""


class entered(ContextDecorator):
    """Runs a block or a function in the given task's context."""

    def __init__(self, task: object) -> None:
        self._task = task

    def __enter__(self) -> None:
        self._outer = CURRENT_TASK.get(process_task)
        CURRENT_TASK.set(self._task)

    def __exit__(self, *_: object) -> None:
        # `reset` would fail, as the garbage collector closes coroutines in any current context.
        if CURRENT_TASK.get(process_task) is self._task:
            CURRENT_TASK.set(self._outer)

    def _recreate_cm(self) -> entered:
        """Gives each call of a decorated function its own instance, since calls may overlap."""
        return entered(self._task)


class unrecorded(ContextDecorator):
    """Leaves the run for a block or a function: for Runback's own work, and for ignored traffic.

    A variable that was unset is unset again afterwards. A thread that no run has started must stay
    recognisable as such, because the policy of the open runs, or of a parent process, holds there.
    """

    def __enter__(self) -> None:
        self._outer = CURRENT_TASK.get(process_task)
        self._token = CURRENT_TASK.set(None)

    def __exit__(self, *_: object) -> None:
        if CURRENT_TASK.get(process_task) is not None:
            return
        try:
            CURRENT_TASK.reset(self._token)
        except ValueError:
            # The block ends in another context than it began in, as a coroutine's block can.
            CURRENT_TASK.set(self._outer)

    def _recreate_cm(self) -> unrecorded:
        return unrecorded()
