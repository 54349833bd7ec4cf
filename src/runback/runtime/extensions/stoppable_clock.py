"""Keeps timeouts from expiring while a person is in the debugger.

Event loops and the waits of `threading` are put on a clock that can be stopped. That covers the
agent's own timeouts, and those with which a replay waits for the recorded order.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from runback.runtime.base import patching

_LEAST_WAIT = 0.05
"""A wait that has run out while the clock stands still is renewed for this many seconds."""

_lost_seconds = 0.0
_stopped_at: float | None = None


def _now() -> float:
    return (_stopped_at or time.monotonic()) - _lost_seconds


@contextmanager
def stopped() -> Iterator[None]:
    global _lost_seconds, _stopped_at
    if _stopped_at is not None:
        yield
        return
    began = _stopped_at = time.monotonic()
    try:
        yield
    finally:
        _lost_seconds += time.monotonic() - began
        _stopped_at = None


@functools.cache
def install() -> None:
    """Must be called before the agent starts, since it cannot reach a wait that has begun."""
    patching.patch(threading.Condition, "wait", _wait)
    patching.patch(threading.Thread, "join", _join)
    patching.when_imported("asyncio.base_events", _hook_loops)


def _hook_loops(base_events: Any) -> None:
    patching.replace(base_events.BaseEventLoop, "time", lambda loop: _now())


def _wait(
    original: Callable[..., bool], condition: threading.Condition, timeout: float | None = None
) -> bool:
    if timeout is None or timeout <= 0:
        return original(condition, timeout)
    return any(original(condition, seconds) for seconds in _waits(timeout))


def _join(
    original: Callable[..., None], thread: threading.Thread, timeout: float | None = None
) -> None:
    if timeout is None or timeout <= 0:
        original(thread, timeout)
        return
    for seconds in _waits(timeout):
        original(thread, seconds)
        if not thread.is_alive():
            return


def _waits(timeout: float) -> Iterator[float]:
    """Yields real waits until `timeout` seconds have passed on this clock."""
    deadline = _now() + timeout
    yield timeout
    while (left := deadline - _now()) > 0:
        yield left if _stopped_at is None else max(left, _LEAST_WAIT)
