"""The spans that a collector has acknowledged, and the transaction that makes a run of them.

A span is *pending* until its trace has been assembled with it. It is held for a while after that,
because a late span can change any step of the run, which is then made again from all the spans.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from runback.core.log.entries import RunEnded, unpack_entry
from runback.store.database import Concurrent, Conflict, Statement
from runback.store.maintenance import REFUSE_IF, deletion_statements
from runback.store.sql import RUN_SHIFT, RunRow, Store

_NOW = "(SELECT now FROM clock)"
_IS_USED = (
    "SELECT 1 FROM runs WHERE key = ? AND (pinned <> 0 OR stage <> 0"
    " OR EXISTS (SELECT 1 FROM runs AS forks WHERE forks.parent = runs.id)"
    " OR EXISTS (SELECT 1 FROM scores WHERE scores.run = runs.key AND source <> 'import'))"
)


class NewSpan(NamedTuple):
    trace: str
    digest: bytes
    is_root: int
    data: bytes


class HeldSpan(NamedTuple):
    digest: bytes
    run: str | None
    """The run that has the span, if any."""
    data: bytes


class Replaceable(NamedTuple):
    """A run that nobody has forked, pinned, scored, pruned or added a note to."""

    row: RunRow
    length: int


def add(store: Store, spans: Iterable[NewSpan]) -> None:
    """Stores spans durably. One that the store has already is ignored."""
    sql = f"INSERT INTO held_spans VALUES (?, ?, ?, 1, {_NOW}, NULL, ?) ON CONFLICT DO NOTHING"
    # They are sorted, because two writers with the same spans could otherwise deadlock.
    store.database.write(Concurrent((sql, span) for span in sorted(spans)))


def counts(store: Store, trace: str) -> tuple[int, int]:
    """Returns how many spans of a trace are pending, and how many are held in all."""
    sql = "SELECT coalesce(sum(is_pending), 0), count(*) FROM held_spans WHERE trace = ?"
    [(pending, total)] = store.database.read(sql, (trace,))
    return int(pending), int(total)


def pending_traces(store: Store, quiet_seconds: int) -> list[str]:
    """Returns the traces with pending spans that have had no new span for this long."""
    sql = (
        "SELECT trace FROM held_spans WHERE is_pending = 1 GROUP BY trace"
        f" HAVING max(received) <= {_NOW} - ? ORDER BY min(received)"
    )
    return [trace for (trace,) in store.database.read(sql, (quiet_seconds * 10**6,))]


def of_trace(store: Store, trace: str) -> list[HeldSpan]:
    sql = "SELECT digest, run, data FROM held_spans WHERE trace = ? ORDER BY received, digest"
    return list(map(HeldSpan._make, store.database.read(sql, (trace,))))


def replaceable(store: Store, row: RunRow) -> Replaceable | None:
    """Raises `Conflict` if another collector has replaced the run since the row was read."""
    length = store.length(row.key)
    last = store.entries(row.key, length - 1, length)
    current = store.run(row.id)
    if current is None or current.key != row.key:
        raise Conflict
    if not last or not isinstance(unpack_entry(last[0].entry), RunEnded):
        return None
    return None if store.database.read(_IS_USED, (row.key,)) else Replaceable(row, length)


def replacement_statements(
    store: Store, old: Replaceable, new_run: Sequence[Statement]
) -> list[Statement]:
    """Returns the statements that put a new run in the place of one with the same id.

    They raise `Conflict` if the old run has been used or replaced since it was read. The old run is
    deleted last, so that the new one cannot get its key and be mistaken for it by a reader.
    """
    key = old.row.key
    first = key << RUN_SHIFT
    has_grown = "SELECT 1 FROM entries WHERE position = ?"
    return [
        (REFUSE_IF.format(_IS_USED), (first, key)),
        (REFUSE_IF.format(has_grown), (first, first + old.length)),
        ("UPDATE runs SET id = id || ' replaced' WHERE key = ?", (key,)),
        *new_run,
        *deletion_statements(store, old.row),
    ]


def assembled_statements(
    trace: str, spans: Sequence[HeldSpan], run: str | None, new_data: Mapping[bytes, bytes]
) -> list[Statement]:
    """Returns the statements that note which run has these spans, and replace the data of some."""
    where = "WHERE trace = ? AND digest = ?"
    statements: list[Statement] = []
    for span in spans:
        if span.run is None or span.run != run:
            sql = f"UPDATE held_spans SET is_pending = 0, run = ? {where}"
            statements.append((sql, (run, trace, span.digest)))
    for digest, data in new_data.items():
        statements.append((f"UPDATE held_spans SET data = ? {where}", (data, trace, digest)))
    return statements


def expire(store: Store, ended_seconds: int, open_seconds: int) -> None:
    """Deletes the spans of assembled traces that have been quiet for long enough.

    `ended_seconds` applies to a trace whose root has arrived, and `open_seconds` to any other.
    """
    expired = (
        "SELECT trace FROM held_spans GROUP BY trace HAVING max(is_pending) = 0"
        f" AND max(received) <= {_NOW} - CASE WHEN max(is_root) = 1"
        f" THEN {ended_seconds * 10**6:d} ELSE {open_seconds * 10**6:d} END"
    )
    if store.database.read(f"{expired} LIMIT 1"):
        store.database.write([(f"DELETE FROM held_spans WHERE trace IN ({expired})", ())])
