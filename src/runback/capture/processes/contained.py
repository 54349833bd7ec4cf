"""Starts the processes of a fork's contained steps in its sandbox, also those of libraries.

If the sandbox cannot do that, the call continues unchanged and the guard withholds the step.
"""

from __future__ import annotations

import inspect
import os
import subprocess
from collections.abc import Callable
from typing import Any

from runback.capture.guard.step_context import contained_step
from runback.runtime.base import patching
from runback.runtime.extensions.sandbox import ForkSandbox, sandbox_of
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import current_task


def install() -> None:
    patching.patch(subprocess.Popen, "_execute_child", _execute_child)
    patching.patch(os, "system", _system)


def _sandbox() -> ForkSandbox | None:
    """Returns the sandbox, if the caller is inside a contained step and commands can run there."""
    task = current_task()
    sandbox = sandbox_of(task.run) if task and contained_step(task) else None
    return sandbox if sandbox and not sandbox.obstacle_to_commands() else None


def _execute_child(execute: Callable[..., None], process: Any, *args: Any) -> None:
    sandbox = _sandbox()
    task = current_task()
    if sandbox is None or task is None:
        execute(process, *args)
        return
    call = inspect.signature(execute).bind(process, *args)
    folder = call.arguments["cwd"]
    mapping = task.run.values.path_mapping
    if mapping and folder is not None:
        # An agent's settings may name the workspace by its real path.
        call.arguments["cwd"] = mapping.moved(os.fsdecode(folder))
    if not sandbox.start(process, lambda: execute(*call.args)):
        execute(process, *args)


def _system(system: Callable[..., int], command: Any) -> int:
    if not _sandbox():
        return system(command)
    code = subprocess.Popen(command, shell=True).wait()
    # `os.system` returns a wait status: the exit code in the high byte, or else the signal.
    return code << 8 if code >= 0 else -code


def end_commands(run: RunContext) -> None:
    if sandbox := sandbox_of(run):
        sandbox.end_commands()
