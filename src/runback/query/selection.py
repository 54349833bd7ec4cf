"""Chooses the runs of a cohort or a scorecard."""

from __future__ import annotations

import datetime as dt
from collections.abc import Mapping
from contextlib import suppress

from runback.core.durations import microseconds
from runback.core.errors import Error
from runback.core.records import Run
from runback.store import Store
from runback.store.reader import list_runs

Moment = dt.datetime | str | None


def select(
    store: Store,
    tags: Mapping[str, str],
    status: str | None,
    since: Moment,
    until: Moment,
    name: str | None,
    calling: str | None,
    limit: int | None,
) -> list[Run]:
    """Newest first. Never a fork, nor a run that is still going."""
    if limit is not None and limit < 1:
        raise Error(f"A limit of {limit} leaves no run.", "Give --limit 1 or more.")
    earliest, latest = _moment(since), _moment(until)
    runs = [
        run
        for run in list_runs(store, tags, status, None)
        if run.parent is None and run.status != "running" and name in (None, run.name)
        if (earliest or run.started) <= run.started <= (latest or run.started)
        if calling is None or _may_call(run, calling)
    ]
    if not runs:
        raise Error(
            f"No recorded run in {store.place} matches.",
            "See what there is with: runback runs",
        )
    return runs[:limit]


def _may_call(run: Run, tool: str) -> bool:
    """A run that cannot be read stays in, to be reported."""
    with suppress(Error):
        return any(step.name == tool for step in run._recording.records)
    return True


def _moment(given: Moment) -> dt.datetime | None:
    if not isinstance(given, str):
        return given and given.astimezone()
    try:
        if given.strip()[-1:].isalpha() and (ago := microseconds(given)) is not None:
            return dt.datetime.now(dt.UTC) - dt.timedelta(microseconds=ago)
        return dt.datetime.fromisoformat(given.strip()).astimezone()
    except (ValueError, OverflowError):
        hint = "Write it like 2026-03-01, 2026-03-01T14:00, or for time ago, 30m, 12h, 7d or 2w."
        raise Error(f"{given!r} is not a time.", hint) from None
