"""Watches unlabelled tools for file writes and for native network clients.

A library that opens its sockets in native code raises no audit event, so a fork could not withhold
a tool at its first connection. While such a library is in use, no tool is run contained.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from runback.capture.guard.network import NATIVE_CLIENTS
from runback.capture.guard.step_context import contained_step, is_harmless_caller, unlabelled_tool
from runback.runtime.base import patching
from runback.runtime.extensions import sandbox
from runback.runtime.state.task import TaskContext, current_task

# Frameworks import these whether or not they use them, so it is their use that counts.
_OFTEN_IDLE = ("grpc", "uvloop")
_UNSEEN = [client for client in NATIVE_CLIENTS if client not in _OFTEN_IDLE]
_has_grpc_channel = False


def install() -> None:
    global _has_grpc_channel
    sandbox.unwatched_clients.append(_client_in_use)
    # The library loads this module for its first channel that is not asynchronous.
    _has_grpc_channel = "grpc._channel" in sys.modules
    for module in ("grpc._channel", "grpc.aio._channel"):
        patching.when_imported(
            module, lambda loaded: patching.patch(loaded.Channel, "__init__", _channel)
        )


def _client_in_use() -> str | None:
    if _has_grpc_channel:
        return "grpc"
    if "uvloop" in sys.modules and "asyncio" in sys.modules:
        loop = sys.modules["asyncio"]._get_running_loop()
        if isinstance(loop, sys.modules["uvloop"].Loop):
            return "uvloop"
    return next((client for client in _UNSEEN if client in sys.modules), None)


def _channel(init: Callable[..., None], *args: Any, **options: Any) -> None:
    global _has_grpc_channel
    if task := current_task():
        _use(task, "grpc")
    _has_grpc_channel = True
    init(*args, **options)


def _import(task: TaskContext, module: str, *_: Any) -> None:
    if module in _UNSEEN:
        _use(task, module)


def _use(task: TaskContext, client: str) -> None:
    if step := contained_step(task):
        sandbox.withhold(task.run, step, sandbox.could_use(client))
    if step := unlabelled_tool(task):
        step.notes.facts["connects"] = True


def note_write(task: TaskContext, event: str, args: tuple[Any, ...]) -> None:
    """Notes that an unlabelled tool changes a file, so that blame does not run it again."""
    step = unlabelled_tool(task)
    if step is None or "writes" in step.notes.facts or event == "sqlite3.connect":
        return
    is_read = event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)
    if not (is_read or is_harmless_caller()):
        step.notes.facts["writes"] = True


HANDLERS: dict[str, Callable[..., None]] = {"import": _import}
