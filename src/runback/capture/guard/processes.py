"""Processes that the agent starts or signals outside any step."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from runback.capture.guard.scopes import is_harmless_caller, is_watched, note_or_refuse
from runback.runtime import hooks
from runback.runtime.sandbox import sandbox_of
from runback.runtime.scope import Scope, current_scope


def install() -> None:
    hooks.when_imported("multiprocessing.process", _hook_multiprocessing)


def _start(scope: Scope, program: Any = "Python", *_: Any) -> None:
    if not is_harmless_caller():
        name = os.path.basename(os.fsdecode(program).partition(" ")[0])
        note_or_refuse(scope, "process", f"starting the process {name}")


def _signal(scope: Scope, pid: int, number: int) -> None:
    sandbox = sandbox_of(scope.session)
    if sandbox and sandbox.has_started(pid):
        return
    if number and pid != os.getpid() and not scope.session.mode.allows_effects:
        note_or_refuse(scope, "process", f"a signal to the process {pid}")


def _hook_multiprocessing(module: Any) -> None:
    def start(original: Callable[..., None], process: object) -> None:
        scope = current_scope()
        if scope and is_watched(scope):
            _start(scope)
        original(process)

    hooks.patch(module.BaseProcess, "start", start)


HANDLERS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec"), _start),
    **dict.fromkeys(("os.fork", "os.forkpty"), _start),
    **dict.fromkeys(("os.kill", "os.killpg"), _signal),
}
