"""Threads that wait for the store, so that an event loop need not.

They are not the loop's executor, which the agent may have filled, and they are no
`threading.Thread`, so the agent neither sees them nor waits for them.
"""

from __future__ import annotations

import _thread
import gc
import os
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from runback.runtime.state.task import SCOPE

_MOST = 8


class _Workers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock = _thread.RLock()
        self._threads = self._unfinished = 0

    def start(self, job: Callable[[], object]) -> None:
        """A job that has something to tell, an error included, has to tell it itself."""
        with self._lock:
            self._unfinished += 1
            is_short = self._threads < min(self._unfinished, _MOST)
            self._threads += is_short
        self._jobs.put(job)
        if is_short:
            _thread.start_new_thread(self._serve, ())

    def _serve(self) -> None:
        SCOPE.set(None)
        while True:
            with suppress(Exception):
                self._jobs.get()()
            with self._lock:
                self._unfinished -= 1


def is_collecting() -> bool:
    """Whether the garbage collector has broken into this thread, which may be holding any lock."""
    return _thread.get_ident() in _collectors


def _note_collection(phase: str, _: object) -> None:
    _collectors[:] = [_thread.get_ident()] if phase == "start" else []


_collectors: list[int] = []
gc.callbacks.append(_note_collection)
workers = _Workers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=workers.reset)
