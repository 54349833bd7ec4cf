"""Lists runs a page at a time.

A page starts before a run's key and not at an offset, so every page costs the same to read.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from runback.core.log import threads
from runback.core.records import Run
from runback.store.conditions import LAST_KEY, all_of, in_chunks, is_one_of, is_tagged
from runback.store.database import Statement
from runback.store.reader import require_status, run_from_row
from runback.store.sql import RunRow, Store, index_rows

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,39})(\.[0-9]{1,40})?(e[+-][0-9]{1,2})?")
"""A number as programs print one. Text such as `007` or `12e3` is more likely an id."""
_MAX_DECIMALS = 12


class Filter(NamedTuple):
    tags: Mapping[str, str]
    conditions: Sequence[Statement]
    """The other conditions on the table of runs."""
    accepts: Callable[[Run], bool]
    """A last test, since SQL cannot tell a running run from a killed one."""
    among: Collection[int] | None = None
    """The keys of the only runs to consider, such as those that a search found."""


class Page(NamedTuple):
    runs: list[Run]
    """Newest first."""
    older: int | None
    """The key before which the next page starts."""


def page_of_runs(store: Store, wanted: Filter, before: int, size: int) -> Page:
    """Returns up to `size` runs with keys below `before`."""
    found: list[Run] = []
    last_key = before
    for row in _rows(store, wanted, before, size + 1):
        run = run_from_row(store, row)
        if not wanted.accepts(run):
            continue
        if len(found) == size:
            return Page(found, last_key)
        found.append(run)
        last_key = row.key
    return Page(found, None)


def _rows(store: Store, wanted: Filter, before: int, at_once: int) -> Iterator[RunRow]:
    if wanted.among is not None:
        keys = sorted((key for key in wanted.among if key < before), reverse=True)
        for some in in_chunks(keys):
            where, parameters = all_of([is_one_of("key", some), condition_of(wanted)])
            yield from store.runs_where(where, list(parameters))
        return
    while True:
        condition = condition_of(wanted)
        if len(wanted.tags) == 1 and not wanted.conditions:
            # With no other condition, only the newest of a tag's runs have to be looked at.
            [(name, value)] = wanted.tags.items()
            condition = is_tagged(_tag_rows(name, value), at_once, before)
        where, parameters = all_of([("key < ?", [before]), condition])
        rows = store.runs_where(where, list(parameters), at_once)
        yield from rows
        if len(rows) < at_once:
            return
        before = rows[-1].key


def condition_of(wanted: Filter) -> Statement:
    """Returns the part of a filter that the table of runs can answer."""
    tagged = (is_tagged(_tag_rows(name, value)) for name, value in wanted.tags.items())
    return all_of([*tagged, *wanted.conditions])


def _tag_rows(name: str, value: str) -> list[tuple[str, str]]:
    """Lists the usual spellings of a number too, so that the index of tags still answers."""
    rows = index_rows(name, value)
    if not _NUMBER.fullmatch(value):
        return rows
    number = Decimal(value)
    spellings = {f"{number:.{decimals}f}" for decimals in range(_MAX_DECIMALS + 1)}
    spellings |= {f"{number:f}", f"{float(number):g}", repr(float(number))}
    return rows + [(name, each) for each in sorted(spellings) if Decimal(each) == number]


def keys_with_labels(store: Store, words: Sequence[str]) -> set[int]:
    """Returns the keys of the runs that have each word in their id, agent's name or tags."""
    where, parameters = all_of([_has_label(word) for word in words])
    return {
        key for (key,) in store.database.read(f"SELECT key FROM runs WHERE {where}", parameters)
    }


def revision(store: Store) -> tuple[int, int, int]:
    """Returns a count of the runs' starts and ends, the last score's key, and a sum of stages."""
    sql = "SELECT COUNT(*) + COUNT(ended), (SELECT MAX(key) FROM scores), SUM(stage) FROM runs"
    [(runs, scores, stages)] = store.database.read(sql) or [(0, 0, 0)]
    return runs, scores or 0, int(stages or 0)


def _has_label(word: str) -> Statement:
    escaped = word.replace("!", "!!").replace("%", "!%").replace("_", "!_")
    return "LOWER(id || ' ' || name || ' ' || tags) LIKE LOWER(?) ESCAPE '!'", [f"%{escaped}%"]


def may_have_status(status: str) -> Statement:
    """Returns the condition for a status. A run that was killed is still listed as running."""
    require_status(status)
    return "status IN (?, ?)", [status, "running" if status == "interrupted" else status]


def is_in_thread(thread: str) -> Statement:
    return is_tagged(index_rows(threads.TAG, thread))


def neighbour_in_thread(store: Store, thread: str, run: str, *, is_later: bool) -> Run | None:
    """Returns the run that comes just before or after this one in a thread. Forks do not count."""
    in_thread, parameters = is_in_thread(thread)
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
