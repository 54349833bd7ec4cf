"""One writer a run.

A lease keeps others from taking a run that is going. It is not what makes a takeover safe: the
first entry that the new writer appends fences the old one off.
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
from runback.store.database import seconds_in
from runback.store.sql import LeaseClaim, RunRow, Store

_SECONDS = 30.0


def _term() -> float:
    return seconds_in("RUNBACK_LEASE_SECONDS", _SECONDS)


def new_token(prefix: str = "") -> str:
    return prefix + os.urandom(8).hex()


def is_held(row: RunRow) -> bool:
    return bool(row.is_leased) and not owners.is_gone(row.owner)


def taken_over(run: str) -> Error:
    return Error(
        f"Run {run} was taken over by another process.",
        f"See where it stands with: runback show {run}",
    )


class Lease:
    def __init__(self, store: Store, run: str, token: str, owner: str | None = None) -> None:
        self.store, self.run, self.token = store, run, token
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
        lease = cls(store, run, new_token())
        while (row := store.run(run)) and row.token != lease.token:
            if row.home:
                raise Error(
                    f"This is a copy of run {run}, which goes on in {row.home}.",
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
        """Renews the lease from a thread of its own, whatever the agent's threads are doing."""
        _keeper.add(self)
        return self

    def forget(self) -> None:
        """For a lease that ended with its run."""
        _keeper.discard(self)

    def release(self) -> None:
        self.forget()
        # It runs out by itself.
        with suppress(Error):
            self.store.extend([(self.run, self.token)], 0)

    def is_asked_to_pause(self) -> bool:
        """Raises if the lease has gone to another."""
        token, is_asked = self.store.lease(self.run)
        if token != self.token:
            raise taken_over(self.run)
        return is_asked


class _Keeper:
    """Its thread is no `threading.Thread`, so the agent neither sees it nor waits for it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._lock = _thread.allocate_lock()
        self._term: float | None = None

    def add(self, lease: Lease) -> None:
        with self._lock:
            self._leases.add(lease)
            if self._term != (term := _term()):
                self._term = term
                _thread.start_new_thread(self._renew, (term,))

    def discard(self, lease: Lease) -> None:
        with self._lock:
            self._leases.discard(lease)

    def _renew(self, term: float) -> None:
        never = _thread.allocate_lock()
        never.acquire()
        while not never.acquire(timeout=term / 3):
            due: dict[Store, list[tuple[str, str]]] = {}
            with self._lock:
                if self._term != term:
                    return
                for store, run, token in [(h.store, h.run, h.token) for h in self._leases]:
                    due.setdefault(store, []).append((run, token))
                self._term = term if due else None
            for store, leases in due.items():
                with suppress(Error):
                    store.extend(leases, int(term * 1e6))


_keeper = _Keeper()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keeper.reset)
