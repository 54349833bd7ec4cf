"""Notices SIGINT and SIGTERM on their way to the agent's own handlers.

A handler ends a step with whatever it likes: asyncio's cancels it, and others exit. Only knowing of
the signal tells that from something that the agent would do again.
"""

from __future__ import annotations

import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from runback.runtime.base.patching import patch

_NUMBERS = (signal.SIGINT, signal.SIGTERM)
_AFTERMATH = 30.0
"""Seconds. An agent that is still going after this has shrugged the signal off."""
_clock = time.monotonic
_latest: list[float] = []


def install() -> None:
    patch(signal, "signal", _set)
    patch(signal, "getsignal", lambda get, number: _plain(get(number)))
    if threading.current_thread() is threading.main_thread():
        for number in _NUMBERS:
            if _is_the_agents(handler := signal.getsignal(number)):
                signal.signal(number, handler)


def received_since(started: float) -> bool:
    return bool(_latest) and _latest[0] > max(started, _clock() - _AFTERMATH)


def baseline() -> tuple[BaseException | None, float]:
    """What `handling` needs to know of the moment at which a run begins."""
    return sys.exception(), _clock()


def handling(ambient: BaseException | None, since: float) -> str | None:
    """What the calling code is cleaning up after: a `signal`, an `error`, or nothing. `ambient` is
    what was being handled when the run began."""
    error = sys.exception()
    if error is None or error is ambient:
        return None
    is_abrupt = not isinstance(error, Exception)
    is_signal = isinstance(error, KeyboardInterrupt) or (is_abrupt and received_since(since))
    return "signal" if is_signal else "error"


class _Noticing:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: object) -> Any:
        _latest[:] = [_clock()]
        return self.handler(number, frame)


def _is_the_agents(handler: object) -> bool:
    return callable(handler) and handler is not signal.default_int_handler


def _set(original: Callable[..., Any], number: int, handler: Any) -> Any:
    is_watched = number in _NUMBERS and _is_the_agents(handler)
    return _plain(original(number, _Noticing(handler) if is_watched else handler))


def _plain(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Noticing) else handler
