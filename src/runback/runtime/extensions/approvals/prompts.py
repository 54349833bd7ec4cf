"""Reaches a person: on the terminal if there is one, and through the user's own hook."""

from __future__ import annotations

import json
import os
import select
import threading
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from runback.core.log.diagnostics import Wait
from runback.core.policy.inbox import pending
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.state.task import outside

if TYPE_CHECKING:
    from runback.runtime.state.run import Session

_INPUT, _ERRORS = 0, 2
_BETWEEN_LOOKS = 0.05
_CHOICES = "Approve it? y = yes, n [REASON] = no, l = later: "
_terminal = threading.Lock()


class Reply(NamedTuple):
    decision: str
    text: str = ""


def is_at_hand(session: Session) -> bool:
    """A job in the background would be stopped by reading the terminal."""
    with suppress(OSError, AttributeError):
        is_ours = os.isatty(_ERRORS) and os.tcgetpgrp(_INPUT) == os.getpgrp()
        return is_ours and session.settings.authority.prompt and not session.is_a_servers
    return False


def name() -> str:
    import getpass

    with suppress(KeyError, OSError):
        return getpass.getuser()
    return f"user {os.getuid()}"


async def prompt(session: Session, wait: Wait, given: Any, io: Concurrency) -> Reply | None:
    """None is for later. A prompt that blocks the event loop cannot wait for one that is on it."""
    while not _terminal.acquire(blocking=False):
        if io.blocks_loop:
            return None
        await io.waiter().wait(_BETWEEN_LOOKS)
    try:
        _say(f"Run {session.id}, {wait}.", end="\n")
        if wait.needs == "answer":
            question = given["question"]
            _say(question if isinstance(question, str) else json.dumps(question), end="\n")
            line = await _read_line(session, "Your answer, or nothing for later: ", io)
            return Reply("answered", line) if line else None
        _say(json.dumps(given, ensure_ascii=False), end="\n")
        while (line := await _read_line(session, _CHOICES, io)) is not None:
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


async def _read_line(session: Session, label: str, io: Concurrency) -> str | None:
    _say(label)
    line = b""
    while not line.endswith((b"\n", b"\r")):
        session.require_going()
        if not select.select([_INPUT], [], [], 0)[0]:
            await io.waiter().wait(_BETWEEN_LOOKS)
        elif byte := os.read(_INPUT, 1):
            line += byte
        else:
            return None
    return line.decode(errors="replace").strip()


async def notify(session: Session, wait: Wait, io: Concurrency) -> None:
    """The request is on disk and in the inbox, so a hook that fails loses nothing."""
    hook = session.settings.authority.notify
    if hook is None or wait in session.announced:
        return
    try:
        with outside():
            request = pending(session.reread(), wait)
            await io.call_user_function(lambda: session.function(hook)(request))
    except Exception as problem:
        with suppress(Warning):
            warnings.warn(
                f"RUNBACK: nobody was notified, as {hook} failed: {problem!r}", stacklevel=1
            )
