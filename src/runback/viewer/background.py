"""Does slow reading, such as a triage, in threads, and keeps the results for later requests."""

from __future__ import annotations

import datetime as dt
import logging
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from runback.core.errors import Error

_AT_ONCE = 2
_KEPT = 40


class _Stopped(Exception):
    pass


class Job:
    """One piece of work.

    Attributes:
        version: Stands for what the store held when the work began.
        total, done: How many runs it is expected to read, and how many it has read.
        result, error: How it ended. Both are None if it was stopped.
        is_delivered: Whether a page has been given the finished job.
    """

    def __init__(self, version: Any, total: int) -> None:
        self.version = version
        self.total = total
        self.done = 0
        self.started = dt.datetime.now(dt.UTC)
        self.seconds = 0.0
        self.result: Any = None
        self.error: Error | None = None
        self.is_stopped = False
        self.is_delivered = False
        self._finished = threading.Event()

    @property
    def is_finished(self) -> bool:
        return self._finished.is_set()

    @property
    def age(self) -> float:
        """The seconds since the job was started."""
        return (dt.datetime.now(dt.UTC) - self.started).total_seconds()

    def wait(self, seconds: float) -> bool:
        """Returns whether the job has finished, after waiting for that for up to `seconds`."""
        self.is_delivered = self._finished.wait(seconds)
        return self.is_delivered

    def advance(self) -> None:
        """Counts a run. The work calls this, and ends here once it has been stopped."""
        if self.is_stopped:
            raise _Stopped
        self.done += 1

    def run(self, work: Callable[[Job], object], slots: threading.Semaphore) -> None:
        with slots:
            start = time.monotonic()
            try:
                if not self.is_stopped:
                    self.result = work(self)
            except _Stopped:
                pass
            except Error as error:
                self.error = error
            except Exception:
                logging.getLogger("runback.viewer").exception("Reading the runs failed.")
                hint = "The error is printed in the terminal that runs the viewer."
                self.error = Error("The runs could not be read.", hint)
            finally:
                self.seconds = time.monotonic() - start
                self._finished.set()


class Jobs:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(_AT_ONCE)
        self._known: dict[Hashable, Job] = {}

    def get(self, key: Hashable) -> Job | None:
        """Returns the job with this key, which is then the last to be forgotten."""
        with self._lock:
            job = self._known.pop(key, None)
            if job:
                self._known[key] = job
            return job

    def start(
        self, key: Hashable, version: object, work: Callable[[Job], object], total: int = 0
    ) -> Job:
        """Starts the work, unless a job with this key is still running."""
        with self._lock:
            job = self._known.pop(key, None)
            if job is None or job.is_finished or job.is_stopped:
                job = Job(version, total)
                threading.Thread(target=job.run, args=[work, self._slots], daemon=True).start()
            self._known[key] = job
            if len(self._known) > _KEPT:
                self._known.pop(next(iter(self._known))).is_stopped = True
            return job

    def current(
        self, key: Hashable, version: object, work: Callable[[Job], object], total: int = 0
    ) -> Job:
        """Returns the job for this version, and starts it if there is none.

        A result is delivered once even if it is out of date. Otherwise a store that changes
        faster than the work ends would never show any.
        """
        job = self.get(key)
        if job is None or (job.version != version and job.is_delivered):
            return self.start(key, version, work, total)
        return job
