"""Decides, at each file operation, whether a write goes to the private copy or to the real file."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING

from runback.capture.guard.step_context import contained_step
from runback.runtime.base.context import unrecorded
from runback.runtime.state.run import RunLocal
from runback.runtime.state.task import TaskContext, current_task

if TYPE_CHECKING:
    from runback.capture.guard.overlay import Overlay

overlays: RunLocal[Overlay] = RunLocal()
"""The private copy of each rerun."""

rules: RunLocal[Callable[[TaskContext], bool]] = RunLocal()
"""For each resume, the function that says whether a task's writes are contained."""

decision: ContextVar[bool | None] = ContextVar("runback.contained", default=None)
"""Overrides the general rule during one operation: True means that it is contained."""

holding_the_directory: weakref.WeakSet[Overlay] = weakref.WeakSet()
"""The overlays into which the agent has changed the working directory."""


def current_overlay() -> Overlay | None:
    """Returns the private copy that takes the running code's writes, or None if they are real."""
    task = current_task()
    if task is None:
        return None
    overlay = overlays.get(task.run)
    if overlay is None or _is_contained(task):
        return overlay
    if overlay in holding_the_directory:
        leave_directory(overlay)
    return None


def _is_contained(task: TaskContext) -> bool:
    if (decided := decision.get()) is not None:
        return decided
    if rule := rules.get(task.run):
        return rule(task)
    return task.run.mode.contains_writes() or contained_step(task) is not None


def database_overlay() -> Overlay | None:
    """Like `current_overlay`, for a database."""
    overlay = current_overlay()
    return overlay if overlay and overlay.holds_databases else None


def leave_directory(overlay: Overlay) -> None:
    """Moves the process from a folder of the private copy to the real one, or to the nearest that
    exists. Otherwise real writes by a relative path would be lost with the copy."""
    holding_the_directory.discard(overlay)
    with unrecorded(), suppress(OSError):
        folder = overlay.original_of(os.getcwd())
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        os.chdir(folder)
