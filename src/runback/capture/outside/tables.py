"""Tells from a SQL statement's words which table it changes."""

from __future__ import annotations

import functools
import re

from runback.capture.outside import sql
from runback.capture.outside.sql import StatementKind

WHOLE_FILE = ""
"""Stands in place of a table's name, and means any part of the file."""

_TABLE = re.compile(
    r"\b(?:into|update(?: or \w+)?|delete from|table(?: if exists)?) (?:\W?main\W?\.)?\W?(\w+)"
)
_ONLY_ADDS = ("insert ", "create ")


@functools.lru_cache(maxsize=1024)
def changes_in(script: str) -> tuple[tuple[str, bool], ...]:
    """Returns the table that each statement writes to, and whether it may discard earlier rows.

    Statements about indexes, triggers and maintenance change no rows, and are left out.
    """
    changes = []
    for statement in sql.words_of(script).split(";"):
        statement = statement.strip()
        table = _TABLE.search(statement)
        if table and sql.kind_of(statement) is StatementKind.WRITE:
            may_replace = "replace " in statement or "do update" in statement
            changes.append((table[1], may_replace or not statement.startswith(_ONLY_ADDS)))
    return tuple(dict.fromkeys(changes))


def is_mentioned(table: str, script: str) -> bool:
    return table in re.findall(r"\w+", sql.words_of(script))
