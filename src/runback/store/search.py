"""The search index: each run's words in the engine's own full-text index, and its summary.

All of it can be made again from the entries. The words arrive split and normalised, with a space
between them, so the engines agree on what matches.

SQLite's FTS5 table keeps no text, and removes a row only if it is given that row's words again. So
`texts` holds them, compressed. PostgreSQL's `tsvector` cannot place words beyond a limit, so its
index has no positions, and a phrase is confirmed in the words themselves.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from runback.store.addresses import is_url
from runback.store.database import Concurrent, Statement
from runback.store.sql import RUN_SHIFT, RunRow, Store

_IS_UNCHANGED = "id = ? AND stage = ?"
"""Keeps what was read before a prune from being stored after it."""
_HAS_ENTRY = f"EXISTS (SELECT 1 FROM entries WHERE position = (runs.key << {RUN_SHIFT}) + {{}})"
_IS_BEHIND = (
    "NOT EXISTS (SELECT 1 FROM summaries WHERE summaries.run = runs.key"
    f" AND NOT {_HAS_ENTRY.format('summaries.length')})"
)
_MARK_AS_INDEXED = (
    f"UPDATE runs SET is_stale = 0 WHERE {_IS_UNCHANGED} AND status <> 'running' AND expires = 0"
    f" AND NOT {_HAS_ENTRY.format('?')}"
)
"""A run that is leased, or was killed, stays marked, since its steps do not mark it again."""
_ADD_WORDS = (
    "INSERT INTO word_index (rowid, words) SELECT key, decompress(words) FROM texts WHERE run = ?"
)
_REMOVE_WORDS = (
    "INSERT INTO word_index (word_index, rowid, words)"
    " SELECT 'delete', key, decompress(words) FROM texts WHERE run = ?"
)


class Summary(NamedTuple):
    request: str | None = None
    outcome: str | None = None


class IndexedRun(NamedTuple):
    """What the index holds of a run, as it was when it had `length` entries."""

    row: RunRow
    length: int
    summary: Summary
    texts: Sequence[str]


def stale_runs(store: Store, where: Statement) -> list[RunRow]:
    """Returns the runs that meet a condition and have entries which the index lacks, oldest
    first."""
    condition, parameters = where
    # The marked runs are found first, because the condition may hold for nearly every run.
    if not store.database.read(f"SELECT 1 FROM runs WHERE is_stale = 1 AND {_IS_BEHIND} LIMIT 1"):
        return []
    rows = store.runs_where(f"is_stale = 1 AND {_IS_BEHIND} AND {condition}", list(parameters))
    return rows[::-1]


def store_runs(store: Store, runs: Sequence[IndexedRun]) -> None:
    """Replaces what the index holds of these runs, which have to be in the order of their keys."""
    statements = Concurrent()
    for row, length, summary, texts in runs:
        seen = row.id, row.stage
        unchanged = f"FROM runs WHERE {_IS_UNCHANGED}"
        statements += removal_statements(store, row.key)
        add_summary = f"INSERT INTO summaries SELECT key, ?, ?, ? {unchanged}"
        statements.append((add_summary, (length, *summary, *seen)))
        for text in texts:
            words = f" {text} " if is_url(store.place) else zlib.compress(text.encode(), 3)
            add_text = f"INSERT INTO texts (run, words) SELECT key, ? {unchanged}"
            statements.append((add_text, (words, *seen)))
        if not is_url(store.place):
            statements.append((_ADD_WORDS, (row.key,)))
        statements.append((_MARK_AS_INDEXED, (*seen, length)))
    store.database.write(statements)


def removal_statements(store: Store, key: int) -> list[Statement]:
    """Returns the statements that take a run out of the index, and mark it as stale."""
    # In PostgreSQL the mark also locks the run's row, so two processes index a run in turn.
    statements = ["UPDATE runs SET is_stale = 1 WHERE key = ?"]
    if not is_url(store.place):
        statements.append(_REMOVE_WORDS)
    statements += ["DELETE FROM texts WHERE run = ?", "DELETE FROM summaries WHERE run = ?"]
    return [(sql, (key,)) for sql in statements]


def clear(store: Store) -> None:
    """Empties the index without reading it, and marks every run as stale."""
    statements = ["DELETE FROM texts", "DELETE FROM summaries", "UPDATE runs SET is_stale = 1"]
    if not is_url(store.place):
        statements.append("INSERT INTO word_index (word_index) VALUES ('delete-all')")
    store.database.write([(sql, ()) for sql in statements])


def runs_with(store: Store, phrases: Sequence[str]) -> set[int]:
    """Returns the keys of the runs that have a text with all of these phrases."""
    if is_url(store.place):
        words = dict.fromkeys(word for phrase in phrases for word in phrase.split())
        longer = [f" {phrase} " for phrase in phrases if " " in phrase]
        tests = ["lexemes @@ CAST(? AS tsquery)", *("strpos(words, ?) > 0" for _ in longer)]
        sql = f"SELECT run FROM texts WHERE {' AND '.join(tests)}"
        parameters = [" & ".join(f"'{word}'" for word in words), *longer]
    else:
        matching = "SELECT rowid FROM word_index WHERE word_index MATCH ?"
        sql = f"SELECT run FROM texts WHERE key IN ({matching})"
        parameters = [" AND ".join(f'"{phrase}"' for phrase in phrases)]
    return {key for (key,) in store.database.read(sql, parameters)}


def texts_of(store: Store, run: str) -> list[str]:
    """Returns the texts of the run with this id, in order."""
    words = "words" if is_url(store.place) else "decompress(words)"
    sql = f"SELECT {words} FROM texts WHERE run = (SELECT key FROM runs WHERE id = ?) ORDER BY key"
    return [text for (text,) in store.database.read(sql, (run,))]


def summaries(store: Store, where: Statement) -> dict[str, Summary]:
    """Returns, by id, the summaries of the indexed runs that meet a condition."""
    condition, parameters = where
    sql = f"SELECT id, request, outcome FROM runs JOIN summaries ON run = key WHERE {condition}"
    return {id: Summary(*summary) for id, *summary in store.database.read(sql, parameters)}
