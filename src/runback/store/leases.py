"""Leases, which give each run one writer.

A lease keeps other processes from taking a run that is active, and a background thread renews it.
The lease is not what makes a takeover safe: the first entry that the new writer appends fences the
old writer off.
"""

from __future__ import annotations

import _thread
import os
import shlex
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from runback.core.errors import Error
from runback.store import owners
from runback.store.database import log_background_failure, seconds_in
from runback.store.sql import LeaseClaim, RunRow, Store

_DEFAULT_TERM_SECONDS = 30.0


def _term() -> float:
    return seconds_in("RUNBACK_LEASE_SECONDS", _DEFAULT_TERM_SECONDS)


def new_token(prefix: str = "") -> str:
    return prefix + os.urandom(8).hex()


def is_held(row: RunRow) -> bool:
    """Whether the run's lease is unexpired and its process may still be alive."""
    return bool(row.is_leased) and not owners.is_gone(row.owner)


def taken_over(run: str) -> Error:
    return Error(
        f"Run {run} was taken over by another process.",
        f"See where it stands with: runback show {run}",
    )


class Lease:
    def __init__(self, store: Store, run: str, token: str, owner: str | None = None) -> None:
        self.store = store
        self.run = run
        self.token = token
        self._owner = owner or owners.this_process()

    @classmethod
    @contextmanager
    def held(cls, store: Store, run: str) -> Iterator[Lease]:
        lease = cls.take(store, run)
        try:
            yield lease
        finally:
            lease.release()

    @classmethod
    def take(cls, store: Store, run: str) -> Lease:
        """Takes the lease of an existing run, and keeps renewing it."""
        lease = cls(store, run, new_token())
        while row := store.run(run):
            if row.token == lease.token:
                break
            if row.home:
                raise Error(
                    f"This is a copy of run {run}, which continues in {row.home}.",
                    f"Use that store, or bring the run here with: runback copy {run} "
                    f"--store {shlex.quote(row.home)} --to {shlex.quote(store.place)}",
                )
            if is_held(row):
                host, pid, _ = row.owner.rsplit(" ", 2)
                raise Error(
                    f"Run {run} is in use by process {pid} on {host}.",
                    f"Wait for it, or stop it at its next step with: runback pause {run}",
                )
            store.require_whole(row)
            store.claim(row, lease.claim)
        return lease.keep()

    @property
    def claim(self) -> LeaseClaim:
        return LeaseClaim(self._owner, self.token, int(_term() * 1e6))

    def keep(self) -> Lease:
        """Renews the lease from now on, whatever the agent's threads are doing."""
        _renewer.add(self)
        return self

    def forget(self) -> None:
        """Stops renewing the lease. The entry that ends a run releases the lease itself."""
        _renewer.discard(self)

    def release(self) -> None:
        self.forget()
        # If the store cannot be written, the lease expires by itself.
        with suppress(Error):
            self.store.extend([(self.run, self.token)], 0)

    def is_asked_to_pause(self) -> bool:
        """Raises `Error` if another process has taken the lease."""
        token, is_asked = self.store.lease(self.run)
        if token != self.token:
            raise taken_over(self.run)
        return is_asked


class _Renewer:
    """Renews all of this process's leases, three times in each term. Its thread is not a
    `threading.Thread`, so the agent neither sees it nor waits for it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._lock = _thread.allocate_lock()
        self._term: float | None = None
        """The term that the current thread renews for. None while there is no thread."""

    def add(self, lease: Lease) -> None:
        with self._lock:
            self._leases.add(lease)
            term = _term()
            if self._term != term:
                self._term = term
                _thread.start_new_thread(self._renew, (term,))

    def discard(self, lease: Lease) -> None:
        with self._lock:
            self._leases.discard(lease)

    def _renew(self, term: float) -> None:
        """Ends when no lease is left, or when a thread for another term has been started."""
        # This waits on a lock that is never released, because a run patches `time.sleep`.
        timer = _thread.allocate_lock()
        timer.acquire()
        while not timer.acquire(timeout=term / 3):
            with self._lock:
                if self._term != term:
                    return
                due = self._leases_by_store()
                if not due:
                    self._term = None
            for store, leases in due.items():
                try:
                    store.extend(leases, int(term * 1e6))
                except Error as error:
                    # The next renewal may work, and a run whose own write fails stops by itself.
                    log_background_failure("A lease could not be renewed", error)

    def _leases_by_store(self) -> dict[Store, list[tuple[str, str]]]:
        """Keeps no reference to a `Lease`, so that a lease which is dropped expires."""
        found: dict[Store, list[tuple[str, str]]] = {}
        for lease in self._leases:
            found.setdefault(lease.store, []).append((lease.run, lease.token))
        return found


_renewer = _Renewer()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renewer.reset)
