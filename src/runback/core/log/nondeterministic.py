"""What the user's code read from the clock and from chance, handed out again in a replay.

Readings take no step numbers. Each function has its own series for each source, so that adding or
removing a logger that draws ids leaves the agent's own ids as they were.
"""

from __future__ import annotations

import datetime as dt
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

LIMIT = 100_000
"""Readings kept for one function and source. A simulation may draw millions."""


class Site(NamedTuple):
    source: str
    function: str
    step: int | None
    """The step inside which it was read: 0 at the top, None in one that the recording lacks."""


class Reading(NamedTuple):
    source: str
    function: str
    step: int
    task: str
    value: Any
    after: int
    """The latest step that had begun."""


class Readings:
    def __init__(self, recorded: Iterable[Reading] = ()) -> None:
        self._series: dict[Site, dict[str, deque[Any]]] = defaultdict(dict)
        for source, function, step, task, value, _ in recorded:
            self._series[Site(source, function, step)].setdefault(task, deque()).append(value)
        self._taken: dict[tuple[Site, str], deque[Any]] = {}
        self._offsets: dict[str, Any] = {}
        self._counts: Counter[tuple[str, str]] = Counter()

    def read(self, site: Site, task: str, live: Any, *, runs_on: bool) -> tuple[Any, bool]:
        """The value, and whether it is a recorded one. Past the last of those it is live, unless
        this is a clock that `runs_on` from there."""
        if type(value := self.next(site, task)) is type(live):
            if runs_on:
                self._offsets[site.source] = value - live
            return value, True
        return live + self._offsets[site.source] if site.source in self._offsets else live, False

    def next(self, site: Site, task: str) -> Any:
        series = self._series_of(site, task)
        return series.popleft() if series else None

    def drop(self, readings: Iterable[Reading]) -> None:
        """For those that the agent is not going to take again. Each leads its series."""
        for source, function, step, task, _, _ in readings:
            site = Site(source, function, step)
            if series := self._taken.get((site, task)) or self._series[site].get(task):
                series.popleft()

    def forget(self, sources: Container[str]) -> None:
        """From now on, these sources are read live."""
        for site, tasks in self._series.items():
            if site.source in sources:
                tasks.clear()
        self._taken = {
            key: kept for key, kept in self._taken.items() if key[0].source not in sources
        }

    def advance(self, seconds: float) -> None:
        """Moves on the clocks that run on from a recorded reading, for a sleep that was skipped."""
        for source, offset in self._offsets.items():
            if isinstance(offset, dt.timedelta):
                self._offsets[source] = offset + dt.timedelta(seconds=seconds)
            elif source.endswith("_ns"):
                self._offsets[source] = offset + int(seconds * 1e9)
            else:
                self._offsets[source] = offset + seconds

    def count(self, site: Site) -> int:
        self._counts[site[:2]] += 1
        return self._counts[site[:2]]

    def _series_of(self, site: Site, task: str) -> deque[Any] | None:
        """A task that the recording knows by another name takes the first series not yet taken."""
        if (site, task) not in self._taken and (untaken := self._series.get(site)):
            self._taken[site, task] = untaken.pop(task if task in untaken else next(iter(untaken)))
        return self._taken.get((site, task))
