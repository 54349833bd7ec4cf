"""The list of runs, and the way from a run to the next one in it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flask import Blueprint, redirect, request
from werkzeug import Response

from runback.core.errors import Error
from runback.core.records import STATUSES, Run
from runback.query import formatting, listing, selection
from runback.query.excerpts import Piece
from runback.query.forks import fork_counts, newest_forks
from runback.query.overview import FigureReader
from runback.query.words import words_of
from runback.store.database import Damaged
from runback.viewer import filters
from runback.viewer.addresses import href
from runback.viewer.pages import triage
from runback.viewer.pages.common import (
    find_run,
    here,
    indexing_job,
    journal,
    number_in,
    store,
    text_in,
)
from runback.viewer.rendering import render

pages = Blueprint("lists", __name__)

_RUNS_SHOWN = 50
_FORKS_SHOWN = 4
_MOST_COUNTED = 1000


@pages.get("/")
def runs() -> tuple[str, int]:
    asked = filters.asked_in(request.args)
    shared = {"asked": asked, "statuses": STATUSES, "place": journal().url}
    try:
        wanted = filters.run_filter(asked)
        if job := indexing_job(wanted):
            return render("runs.html", **shared, indexing=job), 200
        return render("runs.html", **shared, **_listed(asked, wanted)), 200
    except Damaged:
        raise
    except Error as error:
        return render("runs.html", **shared, error=error), 400


def _listed(asked: Mapping[str, str], wanted: selection.RunFilter) -> dict[str, Any]:
    before = number_in("before")
    left = None if wanted.limit is None else max(wanted.limit - (number_in("skipped") or 0), 0)
    size = _RUNS_SHOWN if left is None else min(left, _RUNS_SHOWN)
    page = selection.page_of_runs(store(), replace(wanted, limit=size), before)
    exact = selection.run_with_id(store(), asked.get("q", ""))
    matching = [run for run in page.runs if run != exact]
    first = [exact] if exact and not before else []
    originals = {run.id for run in (*first, *matching) if run.parent is None}
    rows = [*first, *(run for run in matching if run.parent not in originals)]
    counts = fork_counts(store(), [run.id for run in rows])
    # A filter shows only the forks that match it.
    is_filtered = bool(asked.keys() - {"limit"})
    shown = matching if is_filtered else newest_forks(store(), list(counts), _FORKS_SHOWN)
    forks: dict[str | None, list[Run]] = defaultdict(list)
    for run in shown:
        if run.parent in originals:
            forks[run.parent].append(run)
    every = [*rows, *(fork for some in forks.values() for fork in some)]
    described = listing.describe(store(), every, selection.search_for(wanted.words))
    # The runs come before their forks when there is no time to read them all.
    reader = FigureReader(store())
    figures = {run.id: reader(run) for run in every}
    older = None
    if page.older and left != size:
        skipped = None if wanted.limit is None else (number_in("skipped") or 0) + size
        older = here(before=page.older, skipped=skipped, end=None)
    return {
        "runs": rows,
        "exact": exact,
        "forks": forks,
        "counts": counts,
        "figures": figures,
        "described": {each.run.id: each for each in described},
        "snippets": {
            each.run.id: _marked(each.hit.snippet, wanted.words) for each in described if each.hit
        },
        "labels": {run.id: _matching_labels(run, wanted.words) for run in every},
        "holding": None if before else _count_holding(wanted),
        "is_filtered": is_filtered,
        # A search reads the runs of its hits, which is too much to repeat every few seconds.
        "is_live": reader.is_incomplete or not wanted.words,
        "among": filters.pack(asked),
        "end": text_in("end"),
        "newest": here(before=None, skipped=None) if before else None,
        "older": older,
    }


def _count_holding(wanted: selection.RunFilter) -> str | None:
    """Says how many runs the command line's search finds, which reads their content alone."""
    search = selection.search_for(wanted.words)
    if search is None or wanted.limit is not None:
        return None
    in_content = replace(wanted, words=(), search=search, limit=_MOST_COUNTED)
    page = selection.page_of_runs(store(), in_content)
    runs = formatting.count(len(page.runs), "run")
    return f"more than {runs}" if page.older else runs


def _matching_labels(run: Run, terms: Sequence[str]) -> list[str]:
    """Names the run's id, agent or tags that hold the terms, if together they hold them all."""
    labels = {"the id": run.id, "the agent's name": run.name}
    labels |= {f"the tag {name}={value}": f"{name} {value}" for name, value in run.tags.items()}
    holders = [
        [label for label, text in labels.items() if term.lower() in text.lower()] for term in terms
    ]
    if not all(holders):
        return []
    return list(dict.fromkeys(found[0] for found in holders))


def _marked(snippet: str, terms: Sequence[str]) -> list[Piece]:
    """Marks the words of a snippet that were searched for."""
    wanted = {word for term in terms for word in words_of(term)}
    pieces = []
    for text in re.split(r"([^\W_]+)", snippet):
        pieces.append(("mark" if wanted.intersection(words_of(text)) else "", text))
    return pieces


@pages.get("/picked")
def picked() -> Response:
    """Leads from the two runs that are ticked to their comparison, with a fork on the right."""
    names = request.args.getlist("run")
    if len(names) != 2:
        hint = "Go back, and tick two in the list of runs."
        raise Error(f"A comparison takes two runs, and you ticked {len(names):,}.", hint)
    first, second = map(find_run, names)
    # The list is newest first, except that a fork stands under its parent.
    if second.parent != first.id:
        first, second = second, first
    return redirect(href("compare", a=first.id, b=second.id), 303)


@pages.get("/runs/<id:name>/<any(next, previous):direction>")
def neighbour(name: str, direction: str) -> Response:
    """Leads to the next or previous run of the list or the triage group that `among` names."""
    run = find_run(name)
    among = request.args.get("among", "")
    asked, group = filters.unpack(among)
    is_next = direction == "next"
    step = None
    if group:
        example = triage.example_beside(asked, group, run.id, is_next=is_next)
        if example is None:
            return redirect(href("triage", **asked, group=group, end=direction), 303)
        other, step = example.run, example.step
    else:
        found = selection.run_beside(store(), filters.run_filter(asked), run, is_older=is_next)
        if found is None:
            return redirect(href(**asked, end=direction), 303)
        other = found.id
    if text_in("tab") == "conversation":
        fragment = f"#step-{step}" if step else ""
        return redirect(href("runs", other, "conversation", step=step, among=among) + fragment, 303)
    if step:
        return redirect(href("runs", other, "steps", step, among=among), 303)
    return redirect(href("runs", other, among=among), 303)
