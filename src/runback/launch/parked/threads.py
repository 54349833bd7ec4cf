"""`fork()` copies only the calling thread. Only an idle pool can do without the others."""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from runback.launch import forking
from runback.runtime.base import patching, workers

_POOLS = "concurrent.futures.thread"
_SECONDS_TO_IDLE = 0.5


class Threads:
    def __init__(self) -> None:
        self._pools: WeakSet[Any] = WeakSet()
        self._pool_threads: WeakSet[threading.Thread] = WeakSet()
        self._jobs: set[object] = set()
        patching.when_imported(_POOLS, self._hook_pools)

    def _hook_pools(self, module: Any) -> None:
        patching.patch(module.ThreadPoolExecutor, "submit", self._submit)

    def _submit(self, submit: Callable[..., Any], pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        job = submit(pool, *args, **kwargs)
        self._pools.add(pool)
        self._pool_threads.update(list(pool._threads))
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return job

    def obstacle(self) -> str | None:
        """Returns why a copy would lack a thread that it needs, even once the pools are idle."""
        main = threading.main_thread()
        if threading.current_thread() is not main:
            return "the step is not called on the main thread"
        for thread in threading.enumerate():
            if thread is not main and thread not in self._pool_threads:
                return f"the thread {thread.name!r} is running"
        for pool in list(self._pools):
            has_own_state = pool._max_workers == 1 or getattr(pool, "_initializer", None)
            if has_own_state and any(thread.is_alive() for thread in list(pool._threads)):
                return "a thread pool has an initializer or a single thread, which may hold state"
        return None

    def wait_until_idle(self) -> str | None:
        """Gives the pools a moment to finish their jobs. Returns what is still busy after that."""
        deadline = time.monotonic() + _SECONDS_TO_IDLE
        has_forked = False
        while True:
            if self._is_python_busy():
                busy = "another thread is at work"
            elif len(os.listdir("/proc/self/task")) <= len(sys._current_frames()):
                return None
            else:
                busy = "a library has a native thread"
                if not has_forked:
                    has_forked = True
                    forking.end_library_threads()
            if time.monotonic() > deadline:
                return busy
            time.sleep(0.001)

    def _is_python_busy(self) -> bool:
        if self._jobs:
            return True
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        idle_in = (_POOLS, workers.__name__)
        return any(frame.f_globals.get("__name__") not in idle_in for frame in frames.values())

    def renew(self) -> None:
        """In a copy: makes each pool forget its threads, so that its next job starts one."""
        for pool in list(self._pools):
            for thread in pool._threads:
                sys.modules[_POOLS]._threads_queues.pop(thread, None)
            pool._threads.clear()
            pool._idle_semaphore = threading.Semaphore(0)
            pool._work_queue = queue.SimpleQueue()
