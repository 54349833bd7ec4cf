"""Lists runs a page at a time, for the viewer.

A page starts before a run's key and not at an offset, so every page costs the same to read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from runback.core.log import threads
from runback.core.records import Run
from runback.store.reader import require_status, run_from_row
from runback.store.sql import Store, index_rows

LAST_KEY = 1 << 31


class Filter(NamedTuple):
    words: Sequence[str]
    """Each word has to be in the id, the agent's name or the tags."""
    tags: Mapping[str, str]
    status: str | None


class Page(NamedTuple):
    runs: list[Run]
    """Newest first."""
    older: int | None
    """The key before which the next page starts."""


def page_of_runs(store: Store, wanted: Filter, before: int, size: int) -> Page:
    """Returns up to `size` runs with keys below `before`. An empty filter leaves forks out."""
    where, parameters = _conditions(wanted)
    found: list[tuple[int, Run]] = []
    while len(found) <= size:
        rows = store.runs_where(f"key < ? AND {where}", [before, *parameters], size + 1)
        for row in rows:
            # SQL cannot tell a running run from a killed one, so the status is checked again here.
            run = run_from_row(store, row)
            if wanted.status in (None, run.status):
                found.append((row.key, run))
        if len(rows) <= size:
            break
        before = rows[-1].key
    older = found[size - 1][0] if len(found) > size else None
    return Page([run for _, run in found[:size]], older)


def _conditions(wanted: Filter) -> tuple[str, list[Any]]:
    conditions: list[str] = []
    parameters: list[Any] = []
    for word in wanted.words:
        conditions.append("LOWER(id || ' ' || name || ' ' || tags) LIKE LOWER(?) ESCAPE '!'")
        escaped = word.replace("!", "!!").replace("%", "!%").replace("_", "!_")
        parameters.append(f"%{escaped}%")
    for name, value in wanted.tags.items():
        condition, values = _has_tag(name, value)
        conditions.append(condition)
        parameters += values
    if status := wanted.status:
        require_status(status)
        conditions.append("status IN (?, ?)")
        parameters += [status, "running" if status == "interrupted" else status]
    return " AND ".join(conditions) or "parent IS NULL", parameters


def _has_tag(name: str, value: str) -> tuple[str, list[str]]:
    rows = index_rows(name, value)
    tagged = " UNION ALL ".join("SELECT run FROM tags WHERE name = ? AND value = ?" for _ in rows)
    return f"key IN ({tagged})", [part for row in rows for part in row]


def neighbour_in_thread(store: Store, thread: str, run: str, *, is_later: bool) -> Run | None:
    """Returns the run that comes just before or after this one in a thread. Forks do not count."""
    in_thread, parameters = _has_tag(threads.TAG, thread)
    nearest, side = ("min", ">") if is_later else ("max", "<")
    own_key = "(SELECT key FROM runs WHERE id = ?)"
    others = f"{in_thread} AND parent IS NULL AND key {side} {own_key}"
    where = f"key = (SELECT {nearest}(key) FROM runs WHERE {others})"
    rows = store.runs_where(where, [*parameters, run])
    return run_from_row(store, rows[0]) if rows else None


def fork_counts(store: Store, parents: Sequence[str]) -> dict[str, int]:
    if not parents:
        return {}
    sql = f"SELECT parent, COUNT(*) FROM runs WHERE {_forked_from(parents)} GROUP BY parent"
    return dict(store.database.read(sql, parents))


def forks_of(store: Store, parents: Sequence[str], most: int, before: int = LAST_KEY) -> Page:
    """Returns the newest `most` forks of each parent. The page's `older` means something only for a
    single parent."""
    if not parents:
        return Page([], None)
    ranked = (
        "SELECT key, ROW_NUMBER() OVER (PARTITION BY parent ORDER BY key DESC) AS place"
        f" FROM runs WHERE {_forked_from(parents)} AND key < ?"
    )
    newest = f"key IN (SELECT key FROM ({ranked}) AS ranked WHERE place <= ?)"
    rows = store.runs_where(newest, [*parents, before, most])
    older = rows[-1].key if len(rows) == most else None
    return Page([run_from_row(store, row) for row in rows], older)


def _forked_from(parents: Sequence[str]) -> str:
    return f"parent IN ({', '.join('?' * len(parents))})"
