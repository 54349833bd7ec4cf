"""Processes that the agent starts or signals.

Python cannot redirect what another process writes. So even a live step of a rerun starts one only
behind the kernel's fence.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from runback.capture.guard.step_context import (
    contained_step,
    is_harmless_caller,
    is_outside_live_step,
    is_watched,
    note_or_refuse,
)
from runback.core.log.diagnostics import Gap
from runback.isolation import fence
from runback.runtime.base import call_sites, patching, private_folder
from runback.runtime.extensions.sandbox import sandbox_of
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import TaskContext, current_task


def install() -> None:
    patching.when_imported("multiprocessing.process", _hook_multiprocessing)


def require_fence(task: TaskContext, program: Any = "Python", *_: Any) -> None:
    """Withholds a process that a live step of a rerun starts, unless the kernel contains it.

    `_start` deals with the processes that are started anywhere else.
    """
    if task.run.mode.allows_effects or is_outside_live_step(task) or contained_step(task):
        return
    if not is_harmless_caller():
        private_folder.prepare_for_a_child()
        withhold_unless_fenced(task.run, f"the process {_name_of(program)}")


def withhold_unless_fenced(run: RunContext, process: str) -> None:
    if not (run.mode.allows_effects or fence.is_in_force()):
        reason = f"{process} was withheld, as no kernel guard is in force"
        run.control.refuse(Gap(None, call_sites.location(), reason, "uncontained"))


def _name_of(program: Any) -> str:
    return os.path.basename(os.fsdecode(program).partition(" ")[0])


def _start(task: TaskContext, program: Any = "Python", *_: Any) -> None:
    if not is_harmless_caller():
        note_or_refuse(task, "process", f"starting the process {_name_of(program)}")


def _signal(task: TaskContext, pid: int, number: int) -> None:
    sandbox = sandbox_of(task.run)
    if sandbox and sandbox.has_started(pid):
        return
    if number and pid != os.getpid() and not task.run.mode.allows_effects:
        note_or_refuse(task, "process", f"a signal to the process {pid}")


def _hook_multiprocessing(module: Any) -> None:
    def start(original: Callable[..., None], process: object) -> None:
        task = current_task()
        if task:
            require_fence(task)
        if task and is_watched(task):
            _start(task)
        original(process)

    patching.patch(module.BaseProcess, "start", start)


STARTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.fork", "os.forkpty")

HANDLERS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(STARTS, _start),
    **dict.fromkeys(("os.kill", "os.killpg"), _signal),
}
