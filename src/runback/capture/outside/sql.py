"""Tells what a SQL statement does from its words, and builds one that returns given rows."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Sequence
from typing import Any

_COMMENTS_AND_STRINGS = re.compile(r"'(?:[^']|'')*'|--[^\n]*|/\*.*?\*/", re.DOTALL)
_CHANGES_ROWS = re.compile(r"\b(insert|update|delete|replace(?= into))\b")
_IS_IDEMPOTENT = re.compile(r"create (unique |virtual )?\w+ if not exists\b")
_IS_TEMPORARY = re.compile(r"create temp(orary)? ")
_SETS_VERSION = re.compile(r"pragma (\w+\.)?(user_version|application_id) ?[=(]")
_READS_SCHEMA = re.compile(
    r"\bsqlite_(temp_)?(master|schema)\b|\bpragma[ _](\w+\.)?(table_|index_|user_version)"
)
_TABLE_WRITTEN = re.compile(
    r"\b(?:into|update(?: or \w+)?|delete from|table(?: if exists)?) (?:temp\.)?\W?(\w+)"
)
_DML = ("insert", "update", "delete", "replace")


class StatementKind(enum.Enum):
    QUERY = "reads rows"
    SCHEMA = "reads the schema"
    WRITE = "changes the database"
    IDEMPOTENT = "creates what does not exist yet"
    COMMIT = "ends a transaction and keeps it"
    ROLLBACK = "ends a transaction and drops it"
    OTHER = "concerns the connection alone"


def words_of(sql: str) -> str:
    return " ".join(_COMMENTS_AND_STRINGS.sub(" ", sql).lower().split())


@functools.lru_cache(maxsize=1024)
def kind_of(sql: str) -> StatementKind:
    words = words_of(sql).strip("; ")
    first = re.split(r"\W", words, maxsplit=1)[0]
    if first in _DML or (first == "with" and _CHANGES_ROWS.search(words)):
        return StatementKind.WRITE
    if _IS_TEMPORARY.match(words):
        return StatementKind.OTHER
    if _IS_IDEMPOTENT.match(words):
        return StatementKind.IDEMPOTENT
    if first in ("create", "drop", "alter", "vacuum", "reindex", "analyze"):
        return StatementKind.WRITE
    if _SETS_VERSION.match(words):
        return StatementKind.WRITE
    if _READS_SCHEMA.search(words):
        return StatementKind.SCHEMA
    if first in ("select", "with"):
        return StatementKind.QUERY
    if first in ("commit", "end", "release"):
        return StatementKind.COMMIT
    if first == "rollback" and " to " not in words:
        return StatementKind.ROLLBACK
    return StatementKind.OTHER


def kind_of_script(script: str) -> StatementKind:
    kinds = {kind_of(statement) for statement in words_of(script).split(";")}
    if StatementKind.WRITE in kinds:
        return StatementKind.WRITE
    return StatementKind.IDEMPOTENT if StatementKind.IDEMPOTENT in kinds else StatementKind.OTHER


@functools.lru_cache(maxsize=1024)
def opens_transaction(sql: str) -> bool:
    """Whether `sqlite3` by default begins a transaction before this statement."""
    return words_of(sql).startswith(_DML)


@functools.lru_cache(maxsize=1024)
def functions_in(sql: str) -> frozenset[str]:
    return frozenset(re.findall(r"(\w+) ?\(", words_of(sql)))


def first_rows(sql: str, count: int) -> str:
    return f"SELECT * FROM (\n{sql.rstrip().rstrip(';')}\n) LIMIT {count}"


def returning(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> tuple[str, list[Any]]:
    """Returns a query, and its parameters, that gives these rows under these column names."""
    quoted = ('"' + name.replace('"', '""') + '"' for name in columns)
    names = ", ".join(f"column{n} AS {name}" for n, name in enumerate(quoted, 1))
    given = rows or [[None] * len(columns)]
    values = ", ".join("(" + ", ".join("?" for _ in row) + ")" for row in given)
    parameters = [value for row in given for value in row]
    return f"SELECT {names} FROM (VALUES {values}) LIMIT {len(rows)}", parameters


@functools.lru_cache(maxsize=1024)
def table_written(sql: str) -> str | None:
    found = _TABLE_WRITTEN.search(words_of(sql))
    return found[1] if found else None
