"""The queries that take things out of a store, and those that look it over."""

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
from runback.store.groups import leaving
from runback.store.sql import (
    HAS_LEFTOVERS,
    RUN_SHIFT,
    EntryRow,
    RunRow,
    Store,
    add_blobs,
    add_entries,
)

_PAGE = 200
_BETWEEN = "position >= ? AND position < ?"
_REFUSE_IF = "INSERT INTO entries SELECT * FROM entries WHERE position = ? AND EXISTS ({})"
"""Repeats a key, and so fails the whole write, if the query finds anything."""


class Rewrite(NamedTuple):
    """A run's entries anew, and one more. That one also fences off any writer."""

    seen: RunRow
    opening: RunStarted
    stage: int
    rows: Sequence[EntryRow]
    blobs: Mapping[bytes, bytes]


def rewrite(store: Store, rewrites: Sequence[Rewrite], family: Sequence[RunRow]) -> None:
    """`Conflict`, and no change, if any run of the family has since been taken, pinned, pruned,
    added to or forked."""
    anchor, forks = rewrites[0].seen.key << RUN_SHIFT, Counter(row.parent for row in family)
    changed = "SELECT 1 FROM runs WHERE key = ? AND (token <> ? OR pinned <> ? OR stage <> ?)"
    # Counted, since PostgreSQL may commit a fork after another that has a higher key.
    forked = "SELECT 1 WHERE (SELECT count(*) FROM runs WHERE parent = ?) <> ?"
    statements: list[Statement] = []
    for row in family:
        seen = row.key, row.token, row.pinned, row.stage
        statements.append((_REFUSE_IF.format(changed), (anchor, *seen)))
        statements.append((_REFUSE_IF.format(forked), (anchor, row.id, forks[row.id])))
    for row, opening, stage, rows, blobs in rewrites:
        first, tags = row.key << RUN_SHIFT, msgspec.json.encode(opening.tags).decode()
        between = first, first + len(rows) - 1
        statements += [
            (f"DELETE FROM entries WHERE {_BETWEEN}", between),
            *add_entries(first, rows),
            *add_blobs(blobs),
            ("DELETE FROM spool WHERE run = ?", (row.key,)),
            (
                "UPDATE runs SET stage = ?, name = ?, tags = ? WHERE key = ?",
                (stage, opening.name, tags, row.key),
            ),
        ]
        if row.tags and not opening.tags:
            statements.append(("DELETE FROM tags WHERE run = ?", (row.key,)))
        if stage == ERASED:
            statements += leaving(row.id, is_deleted=False)
    store.database.write(statements)


def delete(store: Store, row: RunRow) -> None:
    """For a run that is too damaged to be rewritten."""
    if store.ends:
        store.ends.note(row.key, 0, b"")
    store.database.write(
        [
            (f"DELETE FROM entries WHERE {_BETWEEN}", _positions(row.key)),
            *((f"DELETE FROM {table} WHERE run = ?", (row.key,)) for table in ("spool", "tags")),
            ("DELETE FROM runs WHERE key = ?", (row.key,)),
            *leaving(row.id, is_deleted=True),
        ]
    )


def _positions(key: int) -> tuple[int, int]:
    return key << RUN_SHIFT, (key + 1) << RUN_SHIFT


def pin(store: Store, run: str, *, is_pinned: bool) -> None:
    store.database.write([("UPDATE runs SET pinned = ? WHERE id = ?", (int(is_pinned), run))])


class Doom(NamedTuple):
    mark: bytes
    """Lies among the doomed until another prune dooms them anew, the spared ones included."""
    blobs: set[bytes]


def doom_blobs(store: Store) -> Doom:
    """From here on a writer counts on no blob, and spares any that it stores again."""
    mark = os.urandom(16)
    store.database.write(
        [
            ("DELETE FROM doomed", ()),
            ("INSERT INTO doomed SELECT digest FROM blobs", ()),
            ("INSERT INTO doomed VALUES (?)", (mark,)),
        ]
    )
    doomed = {digest for (digest,) in store.database.read("SELECT digest FROM doomed")}
    return Doom(mark, doomed - {mark})


def end_doom(store: Store, doom: Doom, unused: Collection[bytes]) -> bool:
    """False, and no change, if another prune has taken over."""
    find = "SELECT digest FROM doomed WHERE digest = ?"
    delete = f"DELETE FROM blobs WHERE digest IN ({find}) AND EXISTS ({find})"
    is_ours = bool(store.database.read(find, (doom.mark,)))
    store.database.write(
        [
            *((delete, (digest, doom.mark)) for digest in unused),
            (f"DELETE FROM doomed WHERE EXISTS ({find})", (doom.mark,)),
        ]
    )
    return is_ours


def _is_intact(data: object, checksum: object) -> bool:
    return checksum == (zlib.crc32(data) if isinstance(data, bytes) else None)


def altered_contents(store: Store, key: int) -> list[int]:
    """The places of the entries whose content is not, byte for byte, what was written."""
    sql = f"SELECT position, content, checksum FROM entries WHERE {_BETWEEN}"
    rows = store.database.read(sql, _positions(key))
    return [position - (key << RUN_SHIFT) for position, *row in rows if not _is_intact(*row)]


def altered_spools(store: Store, key: int) -> list[int]:
    rows = store.database.read("SELECT step, data, checksum FROM spool WHERE run = ?", (key,))
    return sorted({step for step, *row in rows if not _is_intact(*row)})


def blobs(store: Store) -> Iterator[tuple[bytes, bytes, bool]]:
    """Each with whether it is intact."""
    after = b""
    sql = f"SELECT digest FROM blobs WHERE digest > ? ORDER BY digest LIMIT {_PAGE}"
    while page := store.database.read(sql, (after,)):
        for (after,) in page:
            one = "SELECT data, checksum FROM blobs WHERE digest = ?"
            for data, checksum in store.database.read(one, (after,)):
                yield after, data, _is_intact(data, checksum)


def tags_by_run(store: Store) -> dict[int, dict[str, str]]:
    found: dict[int, dict[str, str]] = {}
    for name, value, key in store.database.read("SELECT name, value, run FROM tags"):
        if (name, value) != HAS_LEFTOVERS:
            found.setdefault(key, {})[name] = value
    return found


def lost_runs(store: Store) -> int:
    """How many runs have entries, and are not in the list of runs."""
    sql = (
        f"SELECT count(DISTINCT position >> {RUN_SHIFT}) FROM entries"
        f" WHERE position >> {RUN_SHIFT} NOT IN (SELECT key FROM runs)"
    )
    return sum(count for (count,) in store.database.read(sql))
