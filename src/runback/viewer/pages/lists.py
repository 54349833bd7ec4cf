"""The list of runs, and the scorecard."""

from __future__ import annotations

import shlex
from collections import defaultdict
from typing import Any

from flask import Blueprint

from runback.core.errors import Error
from runback.core.records import STATUSES, Run
from runback.query.overview import Figuring
from runback.store import browsing
from runback.viewer.pages.asking import here, journal, number_in, text_in
from runback.viewer.rendering import render

pages = Blueprint("lists", __name__)

_RUNS_SHOWN = 50
_FORKS_SHOWN = 4
_SCORED = 200
_MAX_WORDS = 20


@pages.get("/")
def runs() -> str:
    store, search, status = journal()._store, text_in("q"), text_in("status")
    words, tags = _terms(search)
    wanted, before = browsing.Filter(words, tags, status or None), number_in("before")
    page = browsing.page_of_runs(store, wanted, before or browsing.LAST_KEY, _RUNS_SHOWN)
    heads = {run.id for run in page.runs if run.parent is None}
    counts = browsing.fork_counts(store, list(heads))
    is_filtered = bool(search or status)
    shown = page if is_filtered else browsing.forks_of(store, list(counts), _FORKS_SHOWN)
    forks: dict[str | None, list[Run]] = defaultdict(list)
    for run in shown.runs:
        forks[run.parent].append(run)
    return render(
        "runs.html",
        runs=[run for run in page.runs if run.parent not in heads],
        forks=forks,
        counts=counts,
        figures=Figuring(store),
        search=search,
        status=status,
        statuses=STATUSES,
        newest=here(before=None) if before else None,
        older=page.older and here(before=page.older),
        place=store.place,
    )


def _terms(search: str) -> tuple[list[str], dict[str, str]]:
    """Words, and tags as `name=value`. Quotes hold a term with spaces together."""
    try:
        terms = shlex.split(search)
    except ValueError:
        terms = search.split()
    parts = [term.partition("=") for term in terms[:_MAX_WORDS]]
    tags = {name: value for name, equals, value in parts if name and equals}
    return ["".join(part) for part in parts if not (part[0] and part[1])], tags


@pages.get("/scorecard")
def scorecard() -> str:
    asked = {name: text_in(name) for name in ("agent", "tags", "since")}
    limit = number_in("limit") or _SCORED
    found: dict[str, Any] = {"card": None, "error": None}
    try:
        words, tags = _terms(asked["tags"])
        if words:
            raise Error(f"{words[0]!r} is not a tag.", "Write it as name=value.")
        name, since = asked["agent"] or None, asked["since"] or None
        found["card"] = journal().scorecard(tags=tags, name=name, since=since, limit=limit)
    except Error as error:
        found["error"] = error
    return render("scorecard.html", asked=asked, limit=limit, **found)
