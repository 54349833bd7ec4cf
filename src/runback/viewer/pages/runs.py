"""A run: its timeline and steps, and the reports beside them."""

from __future__ import annotations

from typing import Any

from flask import Blueprint, Response, request

from runback.core.records import Run, Step
from runback.core.scores import is_failed
from runback.experiments.blame_results import blame_of
from runback.query import status, threads, timeline
from runback.query.description import conditions_of
from runback.query.details import PARTS, Details, read_part
from runback.query.forks import fork_counts, lineage_of
from runback.query.overview import (
    FigureReader,
    head_of,
    landmarks_of,
    read_end,
    running_steps,
    shown_ends,
    workspace_of,
)
from runback.query.scores import scores_of
from runback.viewer import decisions, exporting, filters, submissions
from runback.viewer.addresses import href
from runback.viewer.pages.common import (
    NotFound,
    download,
    find_run,
    find_step,
    here,
    journal,
    number_in,
    paged,
    store,
    text_in,
)
from runback.viewer.pages.triage import suspects_of
from runback.viewer.rendering import render

pages = Blueprint("runs", __name__, url_prefix="/runs/<id:name>")

_STEPS_SHOWN = 200
_REQUESTS_SHOWN = 10
_CLAIMS_SHOWN = 100


def run_page(template: str, run: Run, *, with_suspects: bool = False, **given: Any) -> str:
    """Renders one of a run's tabs. A run that failed is given its suspects without being asked."""
    scores = scores_of(store(), run.id)
    head = head_of(run)
    among = request.args.get("among", "")
    asked, group = filters.unpack(among)
    can_rank = run.kept == "content" and run.status != "running" and bool(run.steps)
    suspects = None
    if with_suspects and can_rank and (is_failed(run, scores) or text_in("suspects")):
        suspects = suspects_of(run)
    # A terminal can resume a run while its page is open, even one that the viewer may not start.
    may_be_resumed = run.status not in ("ok", "asked") and not (head.source or run.parent)
    return render(
        template,
        run=run,
        head=head,
        fork_count=fork_counts(store(), [run.id]).get(run.id, 0),
        blame=blame_of(store(), run.id),
        threads=threads.links_of(run, store()),
        scores=scores,
        running=running_steps(run),
        is_live=run.status == "running" or bool(head.waits) or may_be_resumed,
        among=among,
        is_in_group=bool(group),
        list_address=href("triage", **asked, group=group) if group else href(**asked),
        suspects=suspects,
        suspects_query={"suspects": "yes", "among": among} if can_rank else None,
        **given,
    )


def timeline_page(run: Run, step: Step | None, **given: Any) -> str:
    """Renders the timeline, beside a step, a form to fork it, or else the run's outcome."""
    rows = timeline.rows_of(run)
    place = next((index for index, row in enumerate(rows) if row.step is step), 0)
    given.setdefault("offer", None)
    if step is None:
        given["ends"] = shown_ends(run)
        given["landmarks"] = landmarks_of(run)
        given["workspace"] = workspace_of(run, store())
    else:
        given["detail"] = Details(run, store()).of(step, number_in("message"))
        given["neighbours"] = [
            rows[n].step if 0 <= n < len(rows) else None for n in (place - 1, place + 1)
        ]
        given["is_on_path"] = status.is_current(step)
    waiting = decisions.open_requests(run, store())
    shown = [each for each in waiting if step is None or each.step == step.number]
    given["requests"] = [decisions.decision_form(run, each) for each in shown[:_REQUESTS_SHOWN]]
    given["by"] = submissions.usual_name()
    given["with_suspects"] = step is None
    return run_page("run.html", run, step=step, rows=paged(rows, _STEPS_SHOWN, place), **given)


@pages.get("")
def show(name: str) -> str:
    run = find_run(name)
    number = number_in("step")
    return timeline_page(run, find_step(run, number) if number else None)


@pages.get("/steps/<int:number>")
def step(name: str, number: int) -> str:
    run = find_run(name)
    return timeline_page(run, find_step(run, number))


@pages.get(f"/steps/<int:number>/<any({', '.join(PARTS)}):part>")
def value(name: str, number: int, part: str) -> Response:
    run = find_run(name)
    content = read_part(find_step(run, number), part)
    if content is None:
        raise NotFound(f"Step {number} has no {part}.")
    return download(content, f"{run.id}-{number}-{part}.json", "application/json")


@pages.get("/<any(input, outcome):part>")
def end(name: str, part: str) -> Response:
    run = find_run(name)
    content = read_end(run, part)
    if content is None:
        raise NotFound(f"Run {run.id} has no {part}.")
    return download(content, f"{run.id}-{part}.json", "application/json")


@pages.get("/conditions")
def conditions(name: str) -> str:
    run = find_run(name)
    return run_page("report.html", run, tab="conditions", report=conditions_of(run))


@pages.get("/claims")
def claims(name: str) -> str:
    run = find_run(name)
    report = journal().claims(run)
    shown = paged(report.claims, _CLAIMS_SHOWN)
    return run_page("report.html", run, tab="claims", report=report, shown=shown)


@pages.get("/audit")
def audit(name: str) -> str:
    run = find_run(name)
    return run_page("report.html", run, tab="audit", report=journal().audit(run))


@pages.get("/blame")
def blame(name: str) -> str:
    return run_page("blame.html", find_run(name))


@pages.get("/forks")
def forks(name: str) -> str:
    run = find_run(name)
    before = number_in("before")
    lineage = lineage_of(store(), run, before)
    return run_page(
        "forks.html",
        run,
        root=lineage.root,
        children=lineage.children,
        counts=lineage.counts,
        figures=FigureReader(store()),
        newest=here(before=None) if before else None,
        older=here(before=lineage.older) if lineage.older else None,
    )


@pages.get("/export")
def export(name: str) -> Response:
    run = find_run(name)
    return download(exporting.run_as_html(journal(), run), f"{run.id}.html", "text/html")
