"""The runs in this process, for what concerns all of them or belongs to none."""

from __future__ import annotations

import os
import threading
import warnings
from contextlib import suppress
from weakref import WeakSet

from runback.core.log.diagnostics import Gap
from runback.runtime.base import call_sites, context
from runback.runtime.base.context import CURRENT_TASK
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import TaskContext, main_task

inherited_task: TaskContext | None = None
"""In a process that an agent has started: that agent's run, as a run that is already over."""

_runs: WeakSet[RunContext] = WeakSet()
_missing_hooks: list[str] = []
_UNSET = object()


def register(run: RunContext) -> None:
    _runs.add(run)
    for reason in _missing_hooks:
        note_unrecordable(run, reason)


def _open_runs() -> list[RunContext]:
    return [run for run in list(_runs) if not run.control.is_closed]


def originating_task() -> TaskContext | None:
    """Like `current_task`, but also for work that has outlived its run."""
    task: TaskContext | None = CURRENT_TASK.get(context.process_task or inherited_task)
    return task


def tasks_under_policy() -> list[TaskContext]:
    """The runs whose policy holds for the running code, each as a task.

    A thread or task that no run has started may be a worker for any run that is open.
    """
    own = originating_task()
    tasks = [own] if own else []
    if context.process_task is None and CURRENT_TASK.get(_UNSET) is _UNSET:
        tasks += [main_task(run) for run in _open_runs() if run.mode.policy.version is not None]
    return tasks


def note_unrecordable(run: RunContext, reason: str) -> None:
    """Notes that a library's calls cannot be seen. A rerun stops, as it would really make them."""
    gap = Gap(None, None, reason, "hook")
    run.recorder.note_gap(gap)
    if not run.mode.is_live:
        run.mode.cannot_tell(gap)


def report_unrecordable(reason: str) -> None:
    """Tells every run in this process, now and later, that a library's calls cannot be seen."""
    _missing_hooks.append(reason)
    with suppress(Warning):
        warnings.warn(f"RUNBACK: {reason}. Its calls are missing from the run.", stacklevel=2)
    for run in _open_runs():
        note_unrecordable(run, reason)
        if not run.mode.is_live:
            run.control.stop()


def notice_call_outside_runs(what: str) -> None:
    """Something is done in a thread that belongs to no run.

    The thread may be a worker that is older than a run and does that run's work, so a replay
    cannot let the call pass.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread or CURRENT_TASK.get(_UNSET) is not _UNSET:
        return
    reason = f"{what} came from a thread that was started before the run"
    for run in _open_runs():
        gap = Gap(None, call_sites.location(), reason, "network")
        if not run.mode.allows_effects:
            run.control.refuse(gap)
        run.recorder.note_gap(gap)


def _disown_all() -> None:
    for run in list(_runs):
        run.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
