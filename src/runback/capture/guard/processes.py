"""Processes that the agent starts or signals.

Python cannot redirect what another process writes. So even a live step of a rerun starts one only
behind the kernel's fence.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from runback.capture.guard.scopes import (
    contained_step,
    is_harmless_caller,
    is_outside_live_step,
    is_watched,
    note_or_refuse,
)
from runback.core.log.diagnostics import Gap
from runback.isolation import fence
from runback.launch import fencing
from runback.runtime.base import call_sites, patching
from runback.runtime.extensions.sandbox import sandbox_of
from runback.runtime.state.run import Session
from runback.runtime.state.task import Scope, current_scope


def install() -> None:
    patching.when_imported("multiprocessing.process", _hook_multiprocessing)


def require_fence(scope: Scope, program: Any = "Python", *_: Any) -> None:
    """For a process that a live step of a rerun starts. Any other is left to `_start`."""
    if scope.session.mode.allows_effects or is_outside_live_step(scope) or contained_step(scope):
        return
    if not is_harmless_caller():
        fencing.prepare_for_a_child()
        withhold_unless_fenced(scope.session, f"the process {_name_of(program)}")


def withhold_unless_fenced(session: Session, process: str) -> None:
    if not (session.mode.allows_effects or fence.is_in_force()):
        reason = f"{process} was withheld, as no kernel guard is in force"
        session.refuse(Gap(None, call_sites.location(), reason, "uncontained"))


def _name_of(program: Any) -> str:
    return os.path.basename(os.fsdecode(program).partition(" ")[0])


def _start(scope: Scope, program: Any = "Python", *_: Any) -> None:
    if not is_harmless_caller():
        note_or_refuse(scope, "process", f"starting the process {_name_of(program)}")


def _signal(scope: Scope, pid: int, number: int) -> None:
    sandbox = sandbox_of(scope.session)
    if sandbox and sandbox.has_started(pid):
        return
    if number and pid != os.getpid() and not scope.session.mode.allows_effects:
        note_or_refuse(scope, "process", f"a signal to the process {pid}")


def _hook_multiprocessing(module: Any) -> None:
    def start(original: Callable[..., None], process: object) -> None:
        scope = current_scope()
        if scope:
            require_fence(scope)
        if scope and is_watched(scope):
            _start(scope)
        original(process)

    patching.patch(module.BaseProcess, "start", start)


STARTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.fork", "os.forkpty")

HANDLERS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(STARTS, _start),
    **dict.fromkeys(("os.kill", "os.killpg"), _signal),
}
