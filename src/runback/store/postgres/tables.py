"""Makes a store's tables, or brings them up to date, while other processes try the same."""

from __future__ import annotations

import re
import zlib

from runback.core.errors import Error
from runback.store.addresses import Address
from runback.store.database import Damaged
from runback.store.postgres.connection import Connection
from runback.store.schema import upgrade

_TYPES = {
    "engine": "postgres",
    "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "position": "BIGINT PRIMARY KEY",
    "bytes": "BYTEA",
    "clustered": "",
    "now": "CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS BIGINT)",
}
_AS_IN_SQLITE = {"TEXT": 'TEXT COLLATE "C"', "INTEGER": "BIGINT"}
"""Text sorts by code point whatever the database's locale, which lookups by prefix count on."""
_UNSAMPLED = {
    "runs": ("name", "tags"),
    "tags": ("name", "value"),
    "entries": ("entry", "content"),
    "blobs": ("data",),
    "spool": ("data",),
    "experiments": ("plan",),
    "trials": ("result",),
    "texts": ("words", "lexemes"),
    "summaries": ("request", "outcome"),
    "scores": ("name", "given_by", "label", "reason", "identity"),
    "held_spans": ("data",),
}
"""ANALYZE would copy samples of these columns into the catalogue, beyond the reach of erasure."""
_NO_SAMPLING = (
    *(
        f"ALTER TABLE {table} ALTER {column} SET STATISTICS 0"
        for table, columns in _UNSAMPLED.items()
        for column in columns
    ),
    # An index on an expression has samples of its own.
    "ALTER INDEX scores_by_name ALTER COLUMN 1 SET STATISTICS 0",
)
_COMMITS = """CREATE TABLE commits (
    writer BYTEA PRIMARY KEY, serial BIGINT NOT NULL, at TIMESTAMPTZ NOT NULL DEFAULT now())
    WITH (fillfactor = 50)"""


def lock_of(address: Address) -> int:
    """Returns the number of the advisory lock that serialises a store's writes."""
    return int.from_bytes(b"runb") << 32 | zlib.crc32(address.schema.encode())


def prepare(connection: Connection, address: Address, *, may_create: bool) -> bool:
    """Returns whether the store exists, after creating it if allowed and upgrading it if needed."""
    if connection.encoding != "UTF8":
        raise Error(
            f"The database of {address.place} has the encoding {connection.encoding}.",
            "Use one that was made with: CREATE DATABASE NAME ENCODING 'UTF8' TEMPLATE template0",
        )
    version = _version(connection, address)
    if not (version or may_create):
        return False
    if upgrade(address.place, version, _TYPES):
        connection.query("BEGIN")
        connection.query("SELECT pg_advisory_xact_lock(?)", lock_of(address))
        statements = _upgrade_statements(connection, address)
        connection.run([(sql, ()) for sql in (*statements, "COMMIT")], prepare=False)
    return True


def _upgrade_statements(connection: Connection, address: Address) -> list[str]:
    version = _version(connection, address)
    statements = [
        re.sub(r"\b(?:TEXT|INTEGER)\b", lambda found: _AS_IN_SQLITE[found[0]], sql)
        for sql in upgrade(address.place, version, _TYPES)
    ]
    if statements:
        statements += _NO_SAMPLING
    if version:
        return statements
    # IF NOT EXISTS needs the right to make schemas even where there is one.
    if not connection.query("SELECT 1 FROM pg_namespace WHERE nspname = ?", address.schema):
        statements.insert(0, f'CREATE SCHEMA "{address.schema}"')
    return [*statements, _COMMITS]


def _version(connection: Connection, address: Address) -> int:
    tables = connection.query(
        "SELECT tablename FROM pg_tables WHERE schemaname = ?", address.schema
    )
    if not tables:
        return 0
    if ("format",) not in tables:
        raise Error(
            f"The schema {address.schema} at {address.place} holds tables, and no store.",
            "Name another with ?schema=NAME in the URL.",
        )
    # The schema is named, or a role without access to it would be told that the table is missing.
    rows = connection.query(f'SELECT version FROM "{address.schema}".format')
    if not rows or type(rows[0][0]) is not int:
        raise Damaged(address.place, "it does not say which format it has")
    return rows[0][0]
