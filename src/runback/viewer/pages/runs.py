"""A run: its timeline and steps, and the reports beside them."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from flask import Blueprint, Response, request

from runback.core.policy.inbox import pending, waiting_in
from runback.core.records import Run, Step
from runback.experiments.blame_results import blame_of
from runback.query import timeline
from runback.query.description import conditions_of
from runback.query.details import PARTS, Details, ref_of
from runback.query.files import FilesOf
from runback.query.overview import Figuring, ends_of, head_of, landmarks_of, shown_ends
from runback.recovery import leftovers
from runback.store import browsing
from runback.viewer import exporting, forms
from runback.viewer.pages.asking import (
    Missing,
    download,
    find_run,
    find_step,
    here,
    journal,
    number_in,
    paged,
)
from runback.viewer.rendering import render

pages = Blueprint("runs", __name__, url_prefix="/runs/<id:name>")

_STEPS_SHOWN = 200
_REQUESTS_SHOWN = 10
_CLAIMS_SHOWN = 100
_FORKS_SHOWN = 100
_INNER_FORKS_SHOWN = 10
_MAX_GENERATIONS = 12


def _page(template: str, run: Run, **given: Any) -> str:
    store = journal()._store
    forks = browsing.fork_counts(store, [run.id]).get(run.id, 0)
    shared = {"head": head_of(run), "fork_count": forks, "blame": blame_of(store, run.id)}
    return render(template, run=run, **shared, **given)


def timeline_page(run: Run, step: Step | None, **given: Any) -> str:
    """Beside the timeline is the step, its fork's form if one is given, or the run's outcome."""
    recording, store = run._recording, journal()._store
    rows = timeline.rows_of(run)
    place = next((index for index, row in enumerate(rows) if row.step is step), 0)
    given = {"offer": None, **given}
    if step is None:
        given |= {"ends": shown_ends(recording), "landmarks": landmarks_of(run)}
        given["workspace"] = FilesOf(recording, store).of_run()
    else:
        given["detail"] = Details(run, store).of(step, number_in("message"))
        given["neighbours"] = [
            rows[n].step if 0 <= n < len(rows) else None for n in (place - 1, place + 1)
        ]
        given["is_on_path"] = any(each.number == step.number for each in recording.records)
    asked = [pending(recording, wait) for wait in waiting_in(recording, run.status)]
    requests = {each.step: each for each in (*leftovers.requests_of(recording), *asked)}
    shown = [each for each in requests.values() if step is None or each.step == step.number]
    given["requests"] = [forms.request_of(recording, each) for each in shown[:_REQUESTS_SHOWN]]
    given["by"] = request.cookies.get("runback-name", "")
    return _page("run.html", run, step=step, rows=paged(rows, _STEPS_SHOWN, place), **given)


@pages.get("")
def show(name: str) -> str:
    run, number = find_run(name), number_in("step")
    return timeline_page(run, find_step(run, number) if number else None)


@pages.get("/steps/<int:number>")
def step(name: str, number: int) -> str:
    run = find_run(name)
    return timeline_page(run, find_step(run, number))


@pages.get("/steps/<int:number>/fork")
def fork_form(name: str, number: int) -> str:
    run = find_run(name)
    found = find_step(run, number)
    return timeline_page(run, found, offer=forms.offer_at(found), typed={}, error=None)


@pages.get(f"/steps/<int:number>/<any({', '.join(PARTS)}):part>")
def value(name: str, number: int, part: str) -> Response:
    run = find_run(name)
    if (ref := ref_of(find_step(run, number)._record, part)) is None:
        raise Missing(f"Step {number} has no {part}.")
    return download(run._recording.read(ref), f"{run.id}-{number}-{part}.json", "application/json")


@pages.get("/<any(input, outcome):part>")
def end(name: str, part: str) -> Response:
    recording = find_run(name)._recording
    if (ref := ends_of(recording).get(part)) is None:
        raise Missing(f"Run {recording.id} has no {part}.")
    return download(recording.read(ref), f"{recording.id}-{part}.json", "application/json")


@pages.get("/conditions")
def conditions(name: str) -> str:
    run = find_run(name)
    return _page("report.html", run, tab="conditions", report=conditions_of(run._recording))


@pages.get("/claims")
def claims(name: str) -> str:
    run = find_run(name)
    report = journal().claims(run)
    shown = paged(report.claims, _CLAIMS_SHOWN)
    return _page("report.html", run, tab="claims", report=report, shown=shown)


@pages.get("/audit")
def audit(name: str) -> str:
    run = find_run(name)
    return _page("report.html", run, tab="audit", report=journal().audit(run))


@pages.get("/blame")
def blame(name: str) -> str:
    return _page("blame.html", find_run(name))


@pages.get("/forks")
def forks(name: str) -> str:
    """The run's ancestors, and below it all that descends from it."""
    run, store = find_run(name), journal()._store
    line = [run]
    while (parent := line[0].parent) and store.run(parent) and len(line) < _MAX_GENERATIONS:
        line.insert(0, find_run(parent))
    before = number_in("before")
    page = browsing.forks_of(store, [run.id], _FORKS_SHOWN, before or browsing.LAST_KEY)
    children: dict[str | None, list[Run]] = defaultdict(list)
    children.update({each.parent: [each] for each in line[1:]})
    counts, generation = browsing.fork_counts(store, [each.id for each in line]), page.runs
    for _ in range(_MAX_GENERATIONS):
        for each in generation:
            children[each.parent].append(each)
        ids = [each.id for each in generation[:_FORKS_SHOWN]]
        counts |= browsing.fork_counts(store, ids)
        generation = browsing.forks_of(store, ids, _INNER_FORKS_SHOWN).runs
    return _page(
        "forks.html",
        run,
        root=line[0],
        children=children,
        counts=counts,
        figures=Figuring(store),
        newest=here(before=None) if before else None,
        older=page.older and here(before=page.older),
    )


@pages.get("/export")
def export(name: str) -> Response:
    run = find_run(name)
    return download(exporting.run_as_html(journal(), run), f"{run.id}.html", "text/html")
