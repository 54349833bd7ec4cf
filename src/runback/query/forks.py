"""Reads the family tree of a run's forks, a limited number at a time."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from runback.core.records import Run
from runback.store import Store, browsing, reader
from runback.store.conditions import LAST_KEY

_CHILDREN_SHOWN = 100
_DESCENDANTS_SHOWN = 10
_MAX_GENERATIONS = 12


class Lineage(NamedTuple):
    """A run's ancestors, and the forks that descend from it."""

    root: Run
    children: dict[str | None, list[Run]]
    """The forks to show under each run, by that run's id."""
    counts: dict[str, int]
    """How many forks each run has in all."""
    older: int | None
    """The value of `before` for the next page of the run's own forks."""


def fork_counts(store: Store, runs: list[str]) -> dict[str, int]:
    """Returns the number of forks of each of these runs that has any."""
    return browsing.fork_counts(store, runs)


def newest_forks(store: Store, runs: list[str], limit: int) -> list[Run]:
    """Returns up to `limit` forks of each of these runs."""
    return browsing.forks_of(store, runs, limit).runs


def lineage_of(store: Store, run: Run, before: int | None) -> Lineage:
    line = _ancestry(store, run)
    page = browsing.forks_of(store, [run.id], _CHILDREN_SHOWN, before or LAST_KEY)
    children: dict[str | None, list[Run]] = defaultdict(list)
    children.update({each.parent: [each] for each in line[1:]})
    counts = fork_counts(store, [each.id for each in line])
    generation = page.runs
    for _ in range(_MAX_GENERATIONS):
        for each in generation:
            children[each.parent].append(each)
        ids = [each.id for each in generation[:_CHILDREN_SHOWN]]
        counts |= fork_counts(store, ids)
        generation = newest_forks(store, ids, _DESCENDANTS_SHOWN)
    return Lineage(line[0], children, counts, page.older)


def _ancestry(store: Store, run: Run) -> list[Run]:
    """Returns the ancestors that are in the store, oldest first, followed by the run."""
    line = [run]
    while len(line) < _MAX_GENERATIONS:
        parent = line[0].parent
        if not parent or not store.run(parent):
            break
        line.insert(0, reader.find_run(store, parent))
    return line
