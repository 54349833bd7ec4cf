"""The queries that prune a store, and those that check it for damage."""

from __future__ import annotations

import os
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from runback.core.log.entries import RunStarted
from runback.core.log.retention import ERASED
from runback.store.database import Statement
from runback.store.groups import leave_statements
from runback.store.scores import retention_statements
from runback.store.search import removal_statements
from runback.store.sql import (
    HAS_LEFTOVERS,
    IN_THREAD,
    RUN_SHIFT,
    EntryRow,
    RunRow,
    Store,
    add_blobs,
    add_entries,
)

_PAGE = 200
_BETWEEN = "position >= ? AND position < ?"
_DELETE_HELD_SPANS = "DELETE FROM held_spans WHERE run = (SELECT id FROM runs WHERE key = ?)"
REFUSE_IF = "INSERT INTO entries SELECT * FROM entries WHERE position = ? AND EXISTS ({})"
"""Repeats a key, and so fails the whole write, if the query finds anything."""


class Rewrite(NamedTuple):
    """The replacement for all of a run's entries, with one more entry at the end. That last entry
    also fences off any writer."""

    seen: RunRow
    opening: RunStarted
    stage: int
    rows: Sequence[EntryRow]
    blobs: Mapping[bytes, bytes]


def rewrite(store: Store, rewrites: Sequence[Rewrite], tree: Sequence[RunRow]) -> None:
    """Replaces the entries of some runs of a fork tree. Raises `Conflict`, and changes nothing, if
    any run of the tree was leased, pinned, pruned, appended to or forked after it was read."""
    anchor = rewrites[0].seen.key << RUN_SHIFT
    forks = Counter(row.parent for row in tree)
    changed = "SELECT 1 FROM runs WHERE key = ? AND (token <> ? OR pinned <> ? OR stage <> ?)"
    # Forks are counted, since PostgreSQL may commit a fork after another that has a higher key.
    forked = "SELECT 1 WHERE (SELECT count(*) FROM runs WHERE parent = ?) <> ?"
    statements: list[Statement] = []
    for row in tree:
        seen = row.key, row.token, row.pinned, row.stage
        statements.append((REFUSE_IF.format(changed), (anchor, *seen)))
        statements.append((REFUSE_IF.format(forked), (anchor, row.id, forks[row.id])))
    rewritten = {each.seen.key for each in rewrites}
    for row in tree:
        # A fork that was pruned earlier is still indexed under the names in its parent's steps.
        if row.stage or row.key in rewritten:
            statements += removal_statements(store, row.key)
    for row, opening, stage, rows, blobs in rewrites:
        first = row.key << RUN_SHIFT
        tags = msgspec.json.encode(opening.tags).decode()
        between = first, first + len(rows) - 1
        statements += [
            (f"DELETE FROM entries WHERE {_BETWEEN}", between),
            *add_entries(first, rows),
            *add_blobs(blobs),
            ("DELETE FROM spool WHERE run = ?", (row.key,)),
            (_DELETE_HELD_SPANS, (row.key,)),
            *retention_statements(row.key, stage),
            (
                "UPDATE runs SET stage = ?, name = ?, tags = ? WHERE key = ?",
                (stage, opening.name, tags, row.key),
            ),
        ]
        if row.tags and not opening.tags:
            statements.append(("DELETE FROM tags WHERE run = ?", (row.key,)))
        if stage == ERASED:
            statements.append(("DELETE FROM tags WHERE name = ? AND run = ?", (IN_THREAD, row.key)))
            statements += leave_statements(row.id, is_deleted=False)
    store.database.write(statements)


def delete(store: Store, row: RunRow) -> None:
    """Deletes a run that is too damaged to be rewritten."""
    if store.watermarks:
        store.watermarks.write(row.key, 0, b"")
    store.database.write(deletion_statements(store, row))


def deletion_statements(store: Store, row: RunRow) -> list[Statement]:
    return [
        (f"DELETE FROM entries WHERE {_BETWEEN}", _positions(row.key)),
        ("DELETE FROM spool WHERE run = ?", (row.key,)),
        (_DELETE_HELD_SPANS, (row.key,)),
        ("DELETE FROM tags WHERE run = ?", (row.key,)),
        *retention_statements(row.key, ERASED),
        *removal_statements(store, row.key),
        ("DELETE FROM runs WHERE key = ?", (row.key,)),
        *leave_statements(row.id, is_deleted=True),
    ]


def _positions(key: int) -> tuple[int, int]:
    return key << RUN_SHIFT, (key + 1) << RUN_SHIFT


def pin(store: Store, run: str, *, is_pinned: bool) -> None:
    store.database.write([("UPDATE runs SET pinned = ? WHERE id = ?", (int(is_pinned), run))])


class DeletionMarks(NamedTuple):
    token: bytes
    """A random row among the marks. It is gone once another prune has marked the blobs anew."""
    blobs: set[bytes]


def mark_blobs(store: Store) -> DeletionMarks:
    """Marks every blob for deletion. From then on, a writer stores each blob that it needs again,
    which clears the blob's mark."""
    token = os.urandom(16)
    store.database.write(
        [
            ("DELETE FROM doomed", ()),
            ("INSERT INTO doomed SELECT digest FROM blobs", ()),
            ("INSERT INTO doomed VALUES (?)", (token,)),
        ]
    )
    marked = {digest for (digest,) in store.database.read("SELECT digest FROM doomed")}
    return DeletionMarks(token, marked - {token})


def delete_marked_blobs(store: Store, marks: DeletionMarks, unused: Collection[bytes]) -> bool:
    """Deletes the unused blobs that are still marked, and clears all marks. Returns False, and
    changes nothing, if another prune has taken over."""
    find = "SELECT digest FROM doomed WHERE digest = ?"
    delete = f"DELETE FROM blobs WHERE digest IN ({find}) AND EXISTS ({find})"
    is_ours = bool(store.database.read(find, (marks.token,)))
    store.database.write(
        [
            *((delete, (digest, marks.token)) for digest in unused),
            (f"DELETE FROM doomed WHERE EXISTS ({find})", (marks.token,)),
        ]
    )
    return is_ours


def _is_intact(data: object, checksum: object) -> bool:
    return checksum == (zlib.crc32(data) if isinstance(data, bytes) else None)


def altered_contents(store: Store, key: int) -> list[int]:
    """Returns the indexes of the entries whose content is not, byte for byte, what was written."""
    sql = f"SELECT position, content, checksum FROM entries WHERE {_BETWEEN}"
    rows = store.database.read(sql, _positions(key))
    return [position - (key << RUN_SHIFT) for position, *row in rows if not _is_intact(*row)]


def altered_spools(store: Store, key: int) -> list[int]:
    """Returns the numbers of the steps whose stored chunks are not what was written."""
    rows = store.database.read("SELECT step, data, checksum FROM spool WHERE run = ?", (key,))
    return sorted({step for step, *row in rows if not _is_intact(*row)})


def blobs(store: Store) -> Iterator[tuple[bytes, bytes, bool]]:
    """Yields each blob's digest and data, and whether the data matches its checksum."""
    after = b""
    sql = f"SELECT digest FROM blobs WHERE digest > ? ORDER BY digest LIMIT {_PAGE}"
    while page := store.database.read(sql, (after,)):
        for (digest,) in page:
            one = "SELECT data, checksum FROM blobs WHERE digest = ?"
            for data, checksum in store.database.read(one, (digest,)):
                yield digest, data, _is_intact(data, checksum)
        after = page[-1][0]


def tags_by_run(store: Store) -> dict[int, dict[str, str]]:
    found: dict[int, dict[str, str]] = {}
    for name, value, key in store.database.read("SELECT name, value, run FROM tags"):
        if (name, value) != HAS_LEFTOVERS and name != IN_THREAD:
            found.setdefault(key, {})[name] = value
    return found


def lost_runs(store: Store) -> int:
    """Counts the runs that have entries but are missing from the list of runs."""
    sql = (
        f"SELECT count(DISTINCT position >> {RUN_SHIFT}) FROM entries"
        f" WHERE position >> {RUN_SHIFT} NOT IN (SELECT key FROM runs)"
    )
    return sum(count for (count,) in store.database.read(sql))
