"""Finds runs. Python, the command line and the viewer all describe them with a `RunFilter`.

The store applies the conditions that it has an index for: tags, status and search words. The others
are applied here, to the runs that the store returns.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from runback.core.durations import microseconds
from runback.core.errors import Error
from runback.core.records import Run
from runback.runtime.base.specs import checked_tags
from runback.store import Store, browsing, reader

Time = dt.datetime | str | None
"""A datetime, or text such as `2026-03-01` or `7d`, which means seven days ago."""


class _CommonFilterOptions(TypedDict, total=False):
    tags: Mapping[str, str] | None
    status: str | None
    since: Time
    until: Time
    name: str | None
    calling: str | None
    search: str | None
    thread: str | None
    score: str | Sequence[str] | None
    failed: bool | None
    limit: int | None


class FilterOptions(_CommonFilterOptions, total=False):
    """The keywords that select runs. `Journal.runs` describes them."""

    model: str | None


class ExperimentFilterOptions(_CommonFilterOptions, total=False):
    """The same keywords for an experiment, where `model` is the change to try."""

    recorded_model: str | None


@dataclass(frozen=True)
class RunFilter:
    """The conditions that a run must meet. A field that is left out does not restrict anything."""

    tags: Mapping[str, str] = field(default_factory=dict)
    status: str | None = None
    since: Time = None
    until: Time = None
    name: str | None = None
    """The agent's name."""
    calling: str | None = None
    """The name of a step that the run must have."""
    limit: int | None = None
    """How many of the newest matching runs to keep."""
    words: Sequence[str] = ()
    """Each word must occur in the run's id, the agent's name or the tags."""
    search: str | None = None
    """Words or quoted phrases that the run's messages, arguments, results or errors must hold."""
    model: str | None = None
    """A model that the run must have called."""
    thread: str | None = None
    score: Sequence[str] = ()
    """Conditions on the run's scores, such as `reward<1`, which must all hold."""
    failed: bool = False
    """Whether the run must have crashed or have a failing score."""


def filter_of(options: Mapping[str, Any]) -> RunFilter:
    """Returns the filter for the keywords of `FilterOptions` or `ExperimentFilterOptions`.

    Raises:
        Error: A keyword is unknown, or a tag is not valid.
    """
    given = dict(options)
    if "recorded_model" in given:
        given["model"] = given.pop("recorded_model")
    if unknown := given.keys() - FilterOptions.__annotations__.keys():
        known = ", ".join(FilterOptions.__annotations__)
        raise Error(f"`{min(unknown)}` does not select runs.", f"Use one of: {known}.")
    score = given.pop("score", None) or ()
    return RunFilter(
        tags=checked_tags(given.pop("tags", None)),
        score=(score,) if isinstance(score, str) else tuple(score),
        failed=bool(given.pop("failed", None)),
        **given,
    )


def take_experiment_filter(options: Any) -> RunFilter:
    """Removes the keywords of `ExperimentFilterOptions`, and returns their filter."""
    names = ExperimentFilterOptions.__annotations__.keys() & options.keys()
    return filter_of({name: options.pop(name) for name in names})


def list_runs(store: Store, wanted: RunFilter) -> list[Run]:
    """Returns the matching runs, including forks, newest first."""
    if wanted == RunFilter(wanted.tags, wanted.status, limit=wanted.limit):
        return reader.list_runs(store, wanted.tags, wanted.status, wanted.limit)
    matches = _predicate(wanted)
    return [run for run in _candidates(store, wanted) if matches(run)][: wanted.limit]


def list_if_filtered(store: Store, wanted: RunFilter) -> list[Run]:
    """Returns the matching runs, or none if the filter is empty."""
    return [] if wanted == RunFilter() else list_runs(store, wanted)


def select(store: Store, wanted: RunFilter) -> list[Run]:
    """Returns the runs for a cohort or a scorecard, newest first: no fork and no running run."""
    if wanted.limit is not None and wanted.limit < 1:
        raise Error(f"A limit of {wanted.limit} leaves no run.", "Give `limit=` 1 or more.")
    matches = _predicate(wanted)
    runs = [
        run
        for run in _candidates(store, wanted)
        if run.parent is None and run.status != "running" and matches(run)
    ]
    if not runs:
        hint = "See what there is with: runback runs"
        raise Error(f"No recorded run in {store.place} matches.", hint)
    return runs[: wanted.limit]


def page_of_runs(store: Store, wanted: RunFilter, before: int | None = None) -> browsing.Page:
    """Returns up to `wanted.limit` matching runs, and the value of `before` for the next page.

    Forks are left out unless the filter has tags, a status or search words.
    """
    indexed = browsing.Filter(wanted.words, wanted.tags, wanted.status)
    size = wanted.limit or browsing.LAST_KEY
    page = browsing.page_of_runs(store, indexed, before or browsing.LAST_KEY, size)
    return page._replace(runs=list(filter(_predicate(wanted), page.runs)))


def later_runs(store: Store, run: Run) -> Iterator[Run]:
    """Yields the later runs of the same agent, oldest first. Forks do not count."""
    for other in reversed(list_runs(store, RunFilter(name=run.name))):
        if other.parent is None and other.started > run.started:
            yield other


def _candidates(store: Store, wanted: RunFilter) -> list[Run]:
    if wanted.words:
        return page_of_runs(store, replace(wanted, limit=None)).runs
    return reader.list_runs(store, wanted.tags, wanted.status, None)


def _predicate(wanted: RunFilter) -> Callable[[Run], bool]:
    """Returns a test of the conditions that the store does not apply."""
    earliest = _parse_time(wanted.since)
    latest = _parse_time(wanted.until)

    def matches(run: Run) -> bool:
        if wanted.name is not None and run.name != wanted.name:
            return False
        if earliest and run.started < earliest:
            return False
        if latest and run.started > latest:
            return False
        return wanted.calling is None or _may_call(run, wanted.calling)

    return matches


def _may_call(run: Run, tool: str) -> bool:
    try:
        return any(step.name == tool for step in run._recording.records)
    except Error:
        # A run that cannot be read is kept, so that the report can name it.
        return True


def _parse_time(given: Time) -> dt.datetime | None:
    if given is None:
        return None
    if not isinstance(given, str):
        return given.astimezone()
    try:
        has_unit = given.strip()[-1:].isalpha()
        ago = microseconds(given) if has_unit else None
        if ago is not None:
            return dt.datetime.now(dt.UTC) - dt.timedelta(microseconds=ago)
        return dt.datetime.fromisoformat(given.strip()).astimezone()
    except (ValueError, OverflowError):
        hint = "Write it like 2026-03-01, 2026-03-01T14:00, or for time ago, 30m, 12h, 7d or 2w."
        raise Error(f"{given!r} is not a time.", hint) from None
