"""Notices SIGINT and SIGTERM on their way to the agent's own handlers.

A signal handler can end a step with any exception: asyncio's handler cancels the step, and others
exit. Only the knowledge that a signal came tells this from an exception that the agent would raise
again in a resume.
"""

from __future__ import annotations

import math
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from runback.runtime.base.patching import patch

_WATCHED = (signal.SIGINT, signal.SIGTERM)
_SHUTDOWN_SECONDS = 30.0
"""An agent that still runs this long after a signal is taken to have ignored the signal."""

_clock = time.monotonic
_received_at = -math.inf


def install() -> None:
    patch(signal, "signal", _set_handler)
    patch(signal, "getsignal", lambda getsignal, number: _unwrapped(getsignal(number)))
    if threading.current_thread() is threading.main_thread():
        for number in _WATCHED:
            handler = signal.getsignal(number)
            if _is_custom(handler):
                # Setting the handler again, now through the patch, wraps it.
                signal.signal(number, handler)


def received_since(started: float) -> bool:
    return _received_at > started and _received_at > _clock() - _SHUTDOWN_SECONDS


def baseline() -> tuple[BaseException | None, float]:
    """Returns the arguments for `handling`. It is called when a run begins."""
    return sys.exception(), _clock()


def handling(earlier_error: BaseException | None, since: float) -> str | None:
    """Returns what the calling code is cleaning up after: "signal", "error", or None.

    `earlier_error` was already being handled when the run began, and so does not count.
    """
    error = sys.exception()
    if error is None or error is earlier_error:
        return None
    if isinstance(error, KeyboardInterrupt):
        return "signal"
    if not isinstance(error, Exception) and received_since(since):
        return "signal"
    return "error"


class _WrappedHandler:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: object) -> Any:
        global _received_at
        _received_at = _clock()
        return self.handler(number, frame)


def _is_custom(handler: object) -> bool:
    return callable(handler) and handler is not signal.default_int_handler


def _set_handler(original: Callable[..., Any], number: int, handler: Any) -> Any:
    if number in _WATCHED and _is_custom(handler):
        handler = _WrappedHandler(handler)
    return _unwrapped(original(number, handler))


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _WrappedHandler) else handler
