"""Threads that wait for the store, so that an event loop need not.

They are not the loop's executor, which the agent may have filled, and they are no
`threading.Thread`, so the agent neither sees them nor waits for them.
"""

from __future__ import annotations

import _thread
import gc
import os
import traceback
from collections.abc import Callable
from queue import SimpleQueue

from runback.core.errors import Error
from runback.runtime.base import log
from runback.runtime.base.context import CURRENT_TASK

_MOST = 8


class _Workers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock = _thread.RLock()
        self._threads = self._unfinished = 0

    def start(self, job: Callable[[], object]) -> None:
        """Runs a job in the background. A job that has a result has to deliver it itself."""
        with self._lock:
            self._unfinished += 1
            is_short = self._threads < min(self._unfinished, _MOST)
            if is_short:
                self._threads += 1
        self._jobs.put(job)
        if is_short:
            _thread.start_new_thread(self._serve, ())

    def _serve(self) -> None:
        CURRENT_TASK.set(None)
        while True:
            try:
                self._jobs.get()()
            except Error as error:
                # The run's next commit tries again, and stops the run if the store still fails.
                log.warning("a background write failed with %s", type(error).__name__)
            except Exception as error:
                traceback.print_exception(error)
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
