"""The list of runs."""

from __future__ import annotations

import shlex
from collections import defaultdict

from flask import Blueprint

from runback.core.records import STATUSES, Run
from runback.query.forks import fork_counts, newest_forks
from runback.query.overview import FigureReader
from runback.query.selection import RunFilter, page_of_runs
from runback.viewer.pages.common import here, journal, number_in, store, text_in
from runback.viewer.rendering import render

pages = Blueprint("lists", __name__)

_RUNS_SHOWN = 50
_FORKS_SHOWN = 4
_MAX_WORDS = 20


@pages.get("/")
def runs() -> str:
    search = text_in("q")
    status = text_in("status")
    before = number_in("before")
    words, tags = _terms(search)
    wanted = RunFilter(tags=tags, status=status or None, words=words, limit=_RUNS_SHOWN)
    page = page_of_runs(store(), wanted, before)
    heads = {run.id for run in page.runs if run.parent is None}
    counts = fork_counts(store(), list(heads))
    # A search shows only the forks that match it.
    shown = page.runs if search or status else newest_forks(store(), list(counts), _FORKS_SHOWN)
    forks: dict[str | None, list[Run]] = defaultdict(list)
    for run in shown:
        forks[run.parent].append(run)
    return render(
        "runs.html",
        runs=[run for run in page.runs if run.parent not in heads],
        forks=forks,
        counts=counts,
        figures=FigureReader(store()),
        search=search,
        status=status,
        statuses=STATUSES,
        newest=here(before=None) if before else None,
        older=here(before=page.older) if page.older else None,
        place=journal().url,
    )


def _terms(search: str) -> tuple[list[str], dict[str, str]]:
    """Splits a search into words and `name=value` tags. Quotes keep a term with spaces whole."""
    try:
        terms = shlex.split(search)
    except ValueError:
        terms = search.split()
    parts = [term.partition("=") for term in terms[:_MAX_WORDS]]
    tags = {name: value for name, equals, value in parts if name and equals}
    return ["".join(part) for part in parts if not (part[0] and part[1])], tags
