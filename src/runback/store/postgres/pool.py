"""A process's connections, and its retries while the server is unreachable.

`psycopg_pool` is not used because it keeps threads of its own, which the agent would see and a
`fork()` would lose.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeVar

import psycopg

from runback.store.addresses import Address
from runback.store.database import seconds_in
from runback.store.postgres import failures
from runback.store.postgres.connection import Connection

T = TypeVar("T")

_TIMEOUT = 60.0
_FIRST_TIMEOUT = 2.0
"""The timeout for a server that has never responded, whose address may be mistyped."""
_SAME_OUTAGE = 5.0
"""For this long after one call has timed out, the next calls retry only once. A failing run makes
several calls as it ends, and should not wait for each."""

_inherited: list[Connection] = []
"""Connections from before a `fork()`. Closing one in the child would end the parent's session."""


class Pool:
    def __init__(self, address: Address, secrets: Mapping[str, str]) -> None:
        self._address = address
        self._secrets = secrets
        self._idle: list[Connection] = []
        self._has_answered = False
        self._gave_up = -_SAME_OUTAGE
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)
        atexit.register(self.close)

    def run_with_retries(self, work: Callable[[Connection], T], verb: str) -> T:
        """Repeats the work after each transient failure, until the timeout. `verb` completes the
        error message "The store cannot be ..."."""
        first_failure = None
        pause = 0.0
        while True:
            try:
                with self._borrow() as connection:
                    result = work(connection)
            except psycopg.Error as problem:
                if not failures.is_transient(problem):
                    raise failures.explain(problem, self._address.place, verb) from None
                now = time.monotonic()
                if first_failure is None:
                    first_failure = now
                else:
                    is_same_outage = 0 < first_failure - self._gave_up < _SAME_OUTAGE
                    if is_same_outage or now - first_failure >= self._timeout(problem):
                        self._gave_up = now
                        raise failures.explain(problem, self._address.place, verb) from None
                wait(pause)
                pause = min(pause * 2 + 0.02, 0.5)
            else:
                self._gave_up = -_SAME_OUTAGE
                return result

    def close(self) -> None:
        while connection := self._take():
            connection.close()

    def _timeout(self, problem: psycopg.Error) -> float:
        is_known_to_exist = self._has_answered or failures.is_busy(problem)
        return seconds_in(
            "RUNBACK_STORE_PATIENCE", _TIMEOUT if is_known_to_exist else _FIRST_TIMEOUT
        )

    def _reset(self) -> None:
        _inherited.extend(self._idle)
        self._idle = []
        self._threads_with_permit: set[int] = set()
        self._permits: SimpleQueue[None] = SimpleQueue()
        for _ in range(self._address.pool):
            self._permits.put(None)

    def _take(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    @contextmanager
    def _borrow(self) -> Iterator[Connection]:
        with self._permit():
            connection = self._take() or Connection(self._address, self._secrets)
            self._has_answered = True
            is_reusable = False
            try:
                yield connection
                is_reusable = True
            except psycopg.Error as problem:
                if failures.is_lost(problem):
                    # Whatever ended this connection has most likely ended them all.
                    self.close()
                is_reusable = isinstance(problem, psycopg.IntegrityError)
                raise
            finally:
                if is_reusable and connection.is_idle:
                    self._idle.append(connection)
                else:
                    connection.close()

    @contextmanager
    def _permit(self) -> Iterator[None]:
        # The garbage collector or a signal handler can get here in the middle of another call on
        # the same thread. Waiting for that call's permit would be a deadlock.
        thread = threading.get_ident()
        if thread in self._threads_with_permit:
            yield
            return
        self._permits.get()
        try:
            self._threads_with_permit.add(thread)
            yield
        finally:
            self._threads_with_permit.discard(thread)
            self._permits.put(None)


def wait(seconds: float) -> None:
    """Sleeps without `time.sleep`, which a run patches."""
    threading.Event().wait(seconds)
