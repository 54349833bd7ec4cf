"""Asks a person about a waiting step on the terminal, or calls the user's `notify` hook."""

from __future__ import annotations

import json
import os
import select
import threading
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

from runback.core.log.diagnostics import Wait
from runback.core.replay.inbox import pending
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.base.context import unrecorded
from runback.runtime.state.run import RunContext, RunLocal

_STDIN, _STDERR = 0, 2
_POLL_SECONDS = 0.05
_CHOICES = "Approve it? y = yes, n [REASON] = no, l = later: "
_terminal_lock = threading.Lock()


class TerminalReply(NamedTuple):
    decision: str
    text: str = ""


already_notified: RunLocal[list[Wait]] = RunLocal()
"""The requests for which the hook was called before the run was resumed."""


def has_terminal() -> bool:
    """False for a background process, which the shell would suspend if it read the terminal."""
    with suppress(OSError, AttributeError):
        return os.isatty(_STDERR) and os.tcgetpgrp(_STDIN) == os.getpgrp()
    return False


async def prompt(
    run: RunContext, wait: Wait, arguments: Any, io: Concurrency
) -> TerminalReply | None:
    """Asks on the terminal, one step at a time. Returns None if the decision is left for later."""
    while not _terminal_lock.acquire(blocking=False):
        if io.blocks_loop:
            # The prompt that has the terminal may need the event loop in order to finish.
            return None
        await io.waiter().wait(_POLL_SECONDS)
    try:
        _print(f"Run {run.id}, {wait}.", end="\n")
        if wait.needs == "answer":
            return await _ask_question(run, arguments["question"], io)
        return await _ask_approval(run, arguments, io)
    finally:
        _terminal_lock.release()


async def _ask_question(run: RunContext, question: Any, io: Concurrency) -> TerminalReply | None:
    _print(question if isinstance(question, str) else json.dumps(question), end="\n")
    line = await _read_line(run, "Your answer, or nothing for later: ", io)
    return TerminalReply("answered", line) if line else None


async def _ask_approval(run: RunContext, arguments: Any, io: Concurrency) -> TerminalReply | None:
    _print(json.dumps(arguments, ensure_ascii=False), end="\n")
    while True:
        line = await _read_line(run, _CHOICES, io)
        if line is None:
            return None
        word, _, rest = line.partition(" ")
        if line.lower() in ("y", "yes"):
            return TerminalReply("approved")
        if word.lower() in ("n", "no"):
            return TerminalReply("rejected", rest)
        if word.lower() in ("l", "later"):
            return None


def _print(text: str, end: str = "") -> None:
    """Escapes control characters, so that the agent's text cannot control the terminal."""
    safe = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    os.write(_STDERR, (safe + end).encode(errors="replace"))


async def _read_line(run: RunContext, label: str, io: Concurrency) -> str | None:
    """Returns None at the end of input. It polls, so that the run can be stopped meanwhile."""
    _print(label)
    line = b""
    while not line.endswith((b"\n", b"\r")):
        run.control.require_running()
        if not select.select([_STDIN], [], [], 0)[0]:
            await io.waiter().wait(_POLL_SECONDS)
        elif byte := os.read(_STDIN, 1):
            line += byte
        else:
            return None
    return line.decode(errors="replace").strip()


async def notify(run: RunContext, wait: Wait, io: Concurrency) -> None:
    """Calls the `notify` hook. A failure only warns, since the request is already in the inbox."""
    hook = run.settings.authority.notify
    if hook is None or wait in (already_notified.get(run) or ()):
        return
    try:
        with unrecorded():
            request = pending(run.recorder.reread(), wait)
            await io.call_user_function(lambda: run.load_function(hook)(request))
    except Exception as problem:
        with suppress(Warning):
            message = f"RUNBACK: nobody was notified, because {hook} failed: {problem!r}"
            warnings.warn(message, stacklevel=1)
