"""Reads and writes, each of which takes effect once however often the connection drops.

A write first raises its writer's serial number in `commits`, in the same transaction, and fails if
that has been done before. So a write whose reply was lost is simply sent again: it waits for the
first if that is still going, and only one of the two can commit. What the rows hold plays no part,
so another process's entry is never taken for one's own.

Writes are serialised by one advisory lock, as they are by SQLite's file. Writes that are marked
`Concurrent` share it. A process suspended while it is sending a large write would hold the lock
for ever, and no timeout of PostgreSQL 15 covers that. So whoever is kept waiting ends its session.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psycopg

from runback.store.addresses import Address
from runback.store.database import Concurrent, Conflict, Statement
from runback.store.postgres import tables, vacuuming
from runback.store.postgres.connection import Connection
from runback.store.postgres.pool import Pool

_RAISE_SERIAL = """INSERT INTO commits SELECT ?, ? FROM pg_advisory_xact_lock{}(?)
    ON CONFLICT (writer) DO UPDATE SET at = now(),
        serial = CASE WHEN commits.serial < excluded.serial THEN excluded.serial END"""
_RAISE_SERIAL_EXCLUSIVE, _RAISE_SERIAL_SHARED = (
    _RAISE_SERIAL.format(""),
    _RAISE_SERIAL.format("_shared"),
)
_CONFIRM = "UPDATE commits SET at = now() WHERE writer = ? AND serial = ? RETURNING 1"
_FORBID = """INSERT INTO commits VALUES (?, ?) ON CONFLICT (writer)
    DO UPDATE SET serial = excluded.serial"""
_STALLED_SECONDS = 10.0
_EVICT = """SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND datname = current_database()
        AND (CAST(classid AS BIGINT) << 32 | CAST(objid AS BIGINT)) = ?
        AND wait_event = 'ClientRead' AND state_change < now() - make_interval(secs => ?)
        AND pg_has_role(usesysid, 'USAGE')"""
_BEGIN = ("BEGIN", ()), ("SET LOCAL lock_timeout = '2s'", ())
_RELATIONS = "pg_class WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = ?)"
_SIZE = f"SELECT coalesce(sum(pg_total_relation_size(oid)), 0) FROM {_RELATIONS} AND relkind = 'r'"
_FAULTS = f"""SELECT relname || CASE relkind WHEN 'i' THEN ' is an invalid index'
        ELSE ' is unlogged, so a crash would empty it' END
    FROM {_RELATIONS} AND (relkind = 'r' AND relpersistence <> 'p'
        OR oid IN (SELECT indexrelid FROM pg_index WHERE NOT indisvalid))"""


class _Ticket(NamedTuple):
    """Identifies one write. Each writer id has one write in progress at a time."""

    writer: bytes
    serial: int


class Postgres:
    def __init__(self, address: Address, secrets: Mapping[str, str]) -> None:
        self.place = address.place
        self._address = address
        self._pool = Pool(address, secrets)
        self._lock = tables.lock_of(address)
        self._forget_tickets()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_tickets)

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        def work(connection: Connection) -> list[tuple[Any, ...]]:
            if not self._make_ready(connection, may_create=False):
                return []
            return connection.run([(sql, parameters)], prepare=True)

        return self._pool.run_with_retries(work, "read")

    def write(self, statements: Sequence[Statement]) -> None:
        ticket = self._ticket()
        may_commit = False
        raise_serial = (
            _RAISE_SERIAL_SHARED if isinstance(statements, Concurrent) else _RAISE_SERIAL_EXCLUSIVE
        )
        transaction = [*_BEGIN, (raise_serial, (*ticket, self._lock)), *statements, ("COMMIT", ())]

        def work(connection: Connection) -> None:
            nonlocal may_commit
            self._make_ready(connection, may_create=True)
            earlier_may_commit = may_commit
            may_commit = True
            try:
                _commit(connection, transaction, ticket, self._lock)
            except psycopg.Error as problem:
                may_commit = (
                    earlier_may_commit or not connection.is_idle or problem.sqlstate is None
                )
                raise

        try:
            self._pool.run_with_retries(work, "written")
        except BaseException as problem:
            if may_commit and not isinstance(problem, Conflict):
                self._abandoned.append(ticket)
            else:
                self._reusable.append(ticket)
            raise
        self._reusable.append(ticket)

    def compact(self, *, is_erasure: bool) -> str | None:
        self.write(Concurrent([("DELETE FROM commits WHERE at < now() - interval '30 days'", ())]))
        return self._pool.run_with_retries(
            lambda connection: vacuuming.vacuum(connection, self._address.schema, is_erasure),
            "compacted",
        )

    def size(self) -> int:
        return sum(size for (size,) in self.read(_SIZE, (self._address.schema,)))

    def faults(self) -> list[str]:
        return [fault for (fault,) in self.read(_FAULTS, (self._address.schema,))]

    def close(self) -> None:
        self._pool.close()

    def _forget_tickets(self) -> None:
        self._reusable: list[_Ticket] = []
        self._abandoned: list[_Ticket] = []
        """The tickets of writes that were given up or interrupted, and may still commit."""

    def _ticket(self) -> _Ticket:
        try:
            writer, serial = self._reusable.pop()
        except IndexError:
            writer, serial = os.urandom(16), 0
        return _Ticket(writer, serial + 1)

    def _make_ready(self, connection: Connection, *, may_create: bool) -> bool:
        """Returns whether the store exists. It also makes sure that no abandoned write can still
        commit, so that the caller can find out what became of such a write."""
        if not connection.has_tables:
            connection.has_tables = tables.prepare(connection, self._address, may_create=may_create)
        if not connection.has_tables:
            return False
        for ticket in list(self._abandoned):
            connection.query(_FORBID, *ticket)
            with suppress(ValueError):
                self._abandoned.remove(ticket)
        return True


def _commit(
    connection: Connection, transaction: Sequence[Statement], ticket: _Ticket, lock: int
) -> None:
    """Sends a transaction until it is known to be committed and replicated.

    A commit can be visible on the primary and missing from a synchronous standby, if the server
    restarted or its wait for the standby was cancelled. The latter gives only a warning. A later
    commit that finds the first, and is itself acknowledged, proves that both were replicated.
    """
    is_acknowledged = False
    while not is_acknowledged:
        try:
            connection.run(transaction, prepare=True)
            is_acknowledged = not connection.warnings
        except psycopg.Error as problem:
            if connection.has_failed:
                connection.query("ROLLBACK")
            if isinstance(problem, psycopg.errors.LockNotAvailable):
                connection.query(_EVICT, lock, _STALLED_SECONDS)
                continue
            # A serial number that was raised before becomes NULL, which the table refuses.
            is_repeat = isinstance(problem, psycopg.errors.NotNullViolation)
            if not (is_repeat and problem.diag.table_name == "commits"):
                raise
        if not is_acknowledged:
            is_committed = bool(connection.query(_CONFIRM, *ticket))
            is_acknowledged = is_committed and not connection.warnings
