"""Gets deleted rows out of a store's tables."""

from __future__ import annotations

import time

import psycopg

from runback.store.database import BEING_READ
from runback.store.postgres.connection import Connection
from runback.store.postgres.pool import wait

_READERS_SECONDS = 10
_TABLES = """SELECT quote_ident(tablename), pg_has_role(tableowner, 'USAGE') FROM pg_tables
    WHERE schemaname = ?"""
_NEXT_TRANSACTION = "SELECT CAST(CAST(pg_snapshot_xmax(pg_current_snapshot()) AS xid) AS text)"
_OLDER_SNAPSHOTS = """SELECT 1 FROM (
        SELECT backend_xmin FROM pg_stat_activity
            WHERE (datname = current_database() OR datname IS NULL) AND usesysid IS NOT NULL
        UNION ALL SELECT xmin FROM pg_replication_slots) AS held (oldest)
    WHERE age(oldest) > age(CAST(? AS xid))"""
"""Finds the sessions and replicas that may still see rows which were deleted before a given
transaction. Even a rewrite keeps those rows for them."""


def vacuum(connection: Connection, schema: str, is_erasure: bool) -> str | None:
    """Frees the space of deleted rows, and returns what prevented that, or None. Only an erasure
    rewrites the tables, since every run on every machine has to wait for a rewrite."""
    tables = connection.query(_TABLES, schema)
    if not is_erasure:
        for table, is_ours in tables:
            if is_ours:
                connection.query(f"VACUUM (SKIP_LOCKED) {table}")
        return None
    if not all(is_ours for _, is_ours in tables):
        return "only the role that owns the tables can rewrite them"
    next_transaction = connection.query(_NEXT_TRANSACTION)[0][0]
    deadline = time.monotonic() + _READERS_SECONDS
    while connection.query(_OLDER_SNAPSHOTS, next_transaction):
        if time.monotonic() > deadline:
            return BEING_READ
        wait(0.05)
    connection.query(f"SET lock_timeout = '{_READERS_SECONDS}s'")
    try:
        for table, _ in tables:
            connection.query(f"VACUUM (FULL, ANALYZE) {table}")
    except psycopg.errors.LockNotAvailable:
        return BEING_READ
    finally:
        connection.query("RESET lock_timeout")
    return None
