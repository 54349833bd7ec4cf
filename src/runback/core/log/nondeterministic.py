"""The clock and random values that the user's code read, which a replay returns again.

These readings are not steps. Each calling function has its own series for each source, so adding
or removing a logger that generates ids does not change the ids that the agent itself gets.
"""

from __future__ import annotations

import datetime as dt
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

LIMIT = 100_000
"""The most readings that are kept for one function and source. A simulation may draw millions."""


class Site(NamedTuple):
    """Where a value is read."""

    source: str
    function: str
    step: int | None
    """The enclosing step: 0 at the top, or None inside a step that the recording lacks."""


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
        """For each clock, how far its last recorded value was from the live one."""
        self._counts: Counter[tuple[str, str]] = Counter()
        self.lead = 0.0
        """The seconds by which the agent's clocks are ahead, because its back-off was skipped."""

    def read(self, site: Site, task: str, live: Any, *, runs_on: bool) -> tuple[Any, bool]:
        """Returns the value for the agent, and whether it is a recorded value.

        Once the recorded values are used up, the live value is returned. A clock that `runs_on` is
        shifted so that it continues from its last recorded value.
        """
        value = self.next(site, task)
        if type(value) is type(live):
            if runs_on:
                self._offsets[site.source] = value - live
            return value, True
        if site.source in self._offsets:
            return live + self._offsets[site.source], False
        return live, False

    def next(self, site: Site, task: str) -> Any:
        series = self._series_of(site, task)
        return series.popleft() if series else None

    def drop(self, readings: Iterable[Reading]) -> None:
        """Discards readings that the agent will skip. Each must be the first of its series."""
        for source, function, step, task, _, _ in readings:
            site = Site(source, function, step)
            series = self._taken.get((site, task)) or self._series[site].get(task)
            if series:
                series.popleft()

    def forget(self, sources: Container[str]) -> None:
        """From now on, these sources are read live."""
        for site, tasks in self._series.items():
            if site.source in sources:
                tasks.clear()
        self._taken = {
            key: kept for key, kept in self._taken.items() if key[0].source not in sources
        }

    def advance(self, seconds: float, only: Container[str] | None = None) -> None:
        """Advances the shifted clocks, or `only` these, as by a sleep that was skipped."""
        for source, offset in self._offsets.items():
            if only is not None and source not in only:
                continue
            self._offsets[source] = later(source, offset, seconds)

    def count(self, site: Site) -> int:
        """Counts a reading, and returns how many this function has taken from this source."""
        key = site.source, site.function
        self._counts[key] += 1
        return self._counts[key]

    def _series_of(self, site: Site, task: str) -> deque[Any] | None:
        """A task that the recording knows by another name takes the first series not yet taken."""
        untaken = self._series.get(site)
        if untaken and (site, task) not in self._taken:
            label = task if task in untaken else next(iter(untaken))
            self._taken[site, task] = untaken.pop(label)
        return self._taken.get((site, task))


def later(source: str, value: Any, seconds: float) -> Any:
    """Adds seconds to a clock's reading or offset, in that clock's own unit."""
    if isinstance(value, dt.datetime | dt.timedelta):
        return value + dt.timedelta(seconds=seconds)
    if source.endswith("_ns"):
        return value + int(seconds * 1e9)
    return value + seconds
