"""Finds runs. Python, the command line and the viewer all describe them with a `RunFilter`.

The database answers every condition, so no run is loaded that the search index already holds.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypedDict

from runback.core.durations import microseconds
from runback.core.errors import Error
from runback.core.log.entries import to_datetime
from runback.core.records import Run
from runback.query import indexing, scores, words
from runback.runtime.base.labels import checked_tags
from runback.store import Store, browsing
from runback.store.conditions import LAST_KEY
from runback.store.database import Statement
from runback.store.reader import run_from_row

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
    """The terms of the viewer's search box. The run's id, agent and tags must hold them all, or
    else its content must, as for `search`."""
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
    for name, value in given.items():
        if isinstance(value, str):
            # A command line in another encoding gives text that no database accepts.
            given[name] = value.encode(errors="replace").decode()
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
    return _page(store, wanted, with_forks=True).runs


def list_if_filtered(store: Store, wanted: RunFilter) -> list[Run]:
    """Returns the matching runs, or none if the filter is empty."""
    return [] if wanted == RunFilter() else list_runs(store, wanted)


def select(store: Store, wanted: RunFilter) -> list[Run]:
    """Returns the runs for a cohort or a scorecard, newest first: no fork and no running run."""
    if wanted.limit is not None and wanted.limit < 1:
        raise Error(f"A limit of {wanted.limit} leaves no run.", "Give `limit=` 1 or more.")
    runs = _page(store, wanted, with_forks=False, with_running=False).runs
    if not runs:
        hint = "See what there is with: runback runs"
        raise Error(f"No recorded run in {store.place} matches.", hint)
    return runs


def page_of_runs(store: Store, wanted: RunFilter, before: int | None = None) -> browsing.Page:
    """Returns up to `wanted.limit` matching runs, and the value of `before` for the next page.

    Forks are left out if the filter is empty. `listing.describe` gives the page's summaries and
    search hits.
    """
    return _page(store, wanted, with_forks=_has_conditions(wanted), before=before or LAST_KEY)


def _has_conditions(wanted: RunFilter) -> bool:
    return replace(wanted, limit=None, words=tuple(wanted.words)) != RunFilter()


def count_selected(store: Store, wanted: RunFilter) -> int:
    """Counts the runs that `select` would return."""
    return len(_page(store, wanted, with_forks=False, with_running=False).runs)


def run_with_id(store: Store, text: str) -> Run | None:
    """Returns the run whose whole id is this text, as it is or in lower case."""
    row = store.run(text) or store.run(text.lower())
    return run_from_row(store, row) if row else None


def run_beside(store: Store, wanted: RunFilter, run: Run, *, is_older: bool) -> Run | None:
    """Returns the run that follows or precedes this one in `page_of_runs`, if there is one."""
    row = store.run(run.id)
    if row is None:
        return None
    if wanted.limit is not None:
        listed = page_of_runs(store, wanted).runs
        ids = [each.id for each in listed]
        if run.id not in ids:
            return None
        place = ids.index(run.id) + (1 if is_older else -1)
        return listed[place] if 0 <= place < len(listed) else None
    if is_older:
        return next(iter(page_of_runs(store, replace(wanted, limit=1), row.key).runs), None)
    # Runs are only listed newest first, so ever wider ranges of keys are tried.
    with_forks = _has_conditions(wanted)
    for width in (30, 1000, 30_000, LAST_KEY):
        before = min(row.key + width, LAST_KEY)
        newer = _page(store, wanted, with_forks=with_forks, before=before, after=row.key).runs
        if newer:
            return newer[-1]
    return None


def search_for(terms: Sequence[str]) -> str | None:
    """Returns the `search` that takes each term as a phrase, or None if no term has a word."""
    phrases = [" ".join(words.words_of(term)) for term in terms]
    return " ".join(f'"{phrase}"' for phrase in phrases if phrase) or None


class Revision(NamedTuple):
    """Numbers that change when runs start or end, are scored, or are pruned or erased."""

    runs: int
    scores: int
    retention: int


def revision(store: Store) -> Revision:
    return Revision(*browsing.revision(store))


def later_runs(store: Store, run: Run) -> Iterator[Run]:
    """Yields the later runs of the same agent, oldest first. Forks do not count."""
    wanted = RunFilter(name=run.name, since=run.started)
    for other in reversed(_page(store, wanted, with_forks=False).runs):
        if other.started > run.started:
            yield other


def _page(
    store: Store,
    wanted: RunFilter,
    *,
    with_forks: bool,
    with_running: bool = True,
    before: int = LAST_KEY,
    after: int | None = None,
) -> browsing.Page:
    def accepts(run: Run) -> bool:
        if run.status == "running" and not with_running:
            return False
        # SQL lets through every run that may have been killed.
        is_in_doubt = wanted.failed and run.status in ("running", "interrupted")
        if is_in_doubt and not scores.failed_among(store, [run]):
            return False
        return wanted.status in (None, run.status)

    phrases = [] if wanted.search is None else words.phrases_of(wanted.search)
    conditions = _conditions(store, wanted)
    if not with_forks:
        conditions.append(("parent IS NULL", ()))
    if after is not None:
        conditions.append(("key > ?", [after]))
    indexed = browsing.Filter(wanted.tags, conditions, accepts)
    if phrases or wanted.calling is not None or wanted.model is not None:
        where = browsing.condition_of(indexed)
        found = indexing.find(store, where, phrases, wanted.calling, wanted.model)
        indexed = indexed._replace(among=found)
    if wanted.words:
        found = _with_words(store, browsing.condition_of(indexed), wanted.words)
        if indexed.among is not None:
            found.intersection_update(indexed.among)
        indexed = indexed._replace(among=found)
    size = LAST_KEY if wanted.limit is None else min(max(wanted.limit, 0), LAST_KEY)
    return browsing.page_of_runs(store, indexed, before, size)


def _with_words(store: Store, where: Statement, terms: Sequence[str]) -> set[int]:
    keys = browsing.keys_with_labels(store, terms)
    if search := search_for(terms):
        keys |= indexing.find(store, where, words.phrases_of(search), None, None)
    return keys


def _conditions(store: Store, wanted: RunFilter) -> list[Statement]:
    """Returns the conditions on the table of runs, apart from those for tags."""
    conditions = []
    if wanted.status is not None:
        conditions.append(browsing.may_have_status(wanted.status))
    if wanted.name is not None:
        conditions.append(("name = ?", [wanted.name]))
    if wanted.thread is not None:
        conditions.append(browsing.is_in_thread(str(wanted.thread)))
    for test, given in (("started >= ?", wanted.since), ("started <= ?", wanted.until)):
        if time := _parse_time(given):
            conditions.append((test, [(time - to_datetime(0)) // dt.timedelta(microseconds=1)]))
    return conditions + scores.conditions(store, wanted.score, is_failed=wanted.failed)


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
