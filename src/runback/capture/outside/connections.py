"""Describes a SQLite call, and inspects its connection without disturbing the agent's cursor."""

from __future__ import annotations

import os
import sqlite3
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from runback.capture.outside import sql
from runback.capture.outside.sql import StatementKind
from runback.capture.outside.transactions import outliving
from runback.core.values.hashing import digest_of
from runback.runtime.state.task import TaskContext

MAX_ROWS = 200

original_execute = sqlite3.Cursor.execute

skipped_outcomes: weakref.WeakKeyDictionary[sqlite3.Cursor, dict[str, Any]] = (
    weakref.WeakKeyDictionary()
)
"""The `lastrowid` and `rowcount` of each cursor whose last statement was skipped."""
unrepeatable_functions = {"random", "randomblob", "changes", "last_insert_rowid", "total_changes"}
"""A query that calls one of these is not run a second time. The agent's own are added."""
_paths: dict[int, str] = {}
"""The file of each connection, by the connection's id. It is empty for a database in memory."""


@dataclass
class SqlCall:
    """One call of `execute`, `executemany` or `executescript`."""

    task: TaskContext
    cursor: sqlite3.Cursor
    text: str
    parameters: Any
    run: Callable[[], Any]
    """Runs the statement as the agent asked."""
    is_many: bool = False
    is_script: bool = False

    @property
    def kind(self) -> StatementKind:
        return sql.kind_of_script(self.text) if self.is_script else sql.kind_of(self.text)

    @property
    def key(self) -> str:
        return short_hash(self.text)

    @property
    def digest(self) -> str:
        """A hash of the statement's parameters, unless those come from an iterator."""
        return "" if self.is_many else short_hash(self.parameters)


class RowObserver:
    """A row factory that first passes each row of a `RETURNING` clause to a callback."""

    def __init__(self, factory: Any, show: Callable[[sqlite3.Cursor, Any], None]) -> None:
        self.factory = factory
        self._show = show

    def __call__(self, cursor: sqlite3.Cursor, row: Any) -> Any:
        self._show(cursor, row)
        return self.factory(cursor, row) if self.factory else row


def outcome_of(cursor: sqlite3.Cursor) -> dict[str, Any]:
    return {"lastrowid": cursor.lastrowid, "rowcount": cursor.rowcount}


def short_hash(value: object) -> str:
    return digest_of(ascii(value).encode())[1:9].hex()


def _fetch(connection: sqlite3.Connection, query: str, parameters: Any = ()) -> list[Any]:
    """Returns a query's first rows as tuples, without disturbing the agent's cursor."""
    cursor = sqlite3.Cursor(connection)
    try:
        return original_execute(cursor, query, parameters).fetchmany(MAX_ROWS + 1)
    finally:
        cursor.close()


def forget_path(connection: object) -> None:
    """Forgets a connection id, which a new connection has just reused."""
    _paths.pop(id(connection), None)
    outliving.discard(id(connection))


def path_of(connection: sqlite3.Connection) -> str:
    if id(connection) not in _paths:
        try:
            _paths[id(connection)] = os.fsdecode(_fetch(connection, "PRAGMA database_list")[0][2])
        except sqlite3.Error:
            return ""
    return _paths[id(connection)]


def peek(statement: SqlCall) -> list[Any] | None:
    """Returns the first rows that a query is about to give, or None if it cannot run twice."""
    if not statement.is_many and not sql.functions_in(statement.text) & unrepeatable_functions:
        with suppress(sqlite3.Error, TypeError, ValueError, OverflowError):
            return _fetch(statement.cursor.connection, statement.text, statement.parameters)
    return None


def writes_only_temporary_tables(statement: SqlCall) -> bool:
    """Whether the statement writes to a temporary table, which a resume has to fill again."""
    if statement.is_script:
        return False
    with suppress(sqlite3.Error):
        tables = _fetch(statement.cursor.connection, "SELECT lower(name) FROM sqlite_temp_master")
        return (sql.table_written(statement.text),) in tables
    return False


def commits_at_once(statement: SqlCall) -> bool:
    connection = statement.cursor.connection
    if connection.in_transaction:
        return False
    is_automatic = (
        connection.isolation_level is None or getattr(connection, "autocommit", 0) is True
    )
    return is_automatic or statement.is_script or not sql.opens_transaction(statement.text)
