"""Reaches a person: on the terminal if there is one, and through the user's own hook."""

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

_INPUT, _ERRORS = 0, 2
_BETWEEN_LOOKS = 0.05
_CHOICES = "Approve it? y = yes, n [REASON] = no, l = later: "
_terminal = threading.Lock()


class Reply(NamedTuple):
    decision: str
    text: str = ""


already_notified: RunLocal[list[Wait]] = RunLocal()
"""The requests of which people were told before the run was resumed."""


def has_terminal() -> bool:
    """False for a job in the background, which reading the terminal would stop."""
    with suppress(OSError, AttributeError):
        return os.isatty(_ERRORS) and os.tcgetpgrp(_INPUT) == os.getpgrp()
    return False


def user_name() -> str:
    import getpass

    with suppress(KeyError, OSError):
        return getpass.getuser()
    return f"user {os.getuid()}"


async def prompt(run: RunContext, wait: Wait, given: Any, io: Concurrency) -> Reply | None:
    """None is for later. A prompt that blocks the event loop cannot wait for one that is on it."""
    while not _terminal.acquire(blocking=False):
        if io.blocks_loop:
            return None
        await io.waiter().wait(_BETWEEN_LOOKS)
    try:
        _say(f"Run {run.id}, {wait}.", end="\n")
        if wait.needs == "answer":
            question = given["question"]
            _say(question if isinstance(question, str) else json.dumps(question), end="\n")
            line = await _read_line(run, "Your answer, or nothing for later: ", io)
            return Reply("answered", line) if line else None
        _say(json.dumps(given, ensure_ascii=False), end="\n")
        while (line := await _read_line(run, _CHOICES, io)) is not None:
            word, _, rest = line.partition(" ")
            if line.lower() in ("y", "yes"):
                return Reply("approved")
            if word.lower() in ("n", "no"):
                return Reply("rejected", rest)
            if word.lower() in ("l", "later"):
                break
        return None
    finally:
        _terminal.release()


def _say(text: str, end: str = "") -> None:
    """What the agent wrote must not steer the terminal of the person who judges it."""
    safe = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    os.write(_ERRORS, (safe + end).encode(errors="replace"))


async def _read_line(run: RunContext, label: str, io: Concurrency) -> str | None:
    _say(label)
    line = b""
    while not line.endswith((b"\n", b"\r")):
        run.control.require_running()
        if not select.select([_INPUT], [], [], 0)[0]:
            await io.waiter().wait(_BETWEEN_LOOKS)
        elif byte := os.read(_INPUT, 1):
            line += byte
        else:
            return None
    return line.decode(errors="replace").strip()


async def notify(run: RunContext, wait: Wait, io: Concurrency) -> None:
    """The request is on disk and in the inbox, so a hook that fails loses nothing."""
    hook = run.settings.authority.notify
    if hook is None or wait in (already_notified.get(run) or ()):
        return
    try:
        with unrecorded():
            request = pending(run.recorder.reread(), wait)
            await io.call_user_function(lambda: run.load_function(hook)(request))
    except Exception as problem:
        with suppress(Warning):
            warnings.warn(
                f"RUNBACK: nobody was notified, as {hook} failed: {problem!r}", stacklevel=1
            )
