"""The routes that change something: decisions, forks, resumes and rollbacks."""

from __future__ import annotations

from flask import Blueprint, current_app, redirect, request
from flask.typing import ResponseReturnValue
from werkzeug import Response

from runback.core.errors import Error
from runback.core.log.rollbacks import Rollback
from runback.core.records import Run
from runback.experiments.changing import as_shown
from runback.query import status
from runback.query.selection import RunFilter, page_of_runs
from runback.recovery.group_rollback import effects_in_order
from runback.runtime.extensions.rollback.compensation import NOT_DONE
from runback.store.database import Damaged
from runback.viewer import forms
from runback.viewer.addresses import href
from runback.viewer.pages.common import (
    NotFound,
    find_run,
    find_step,
    journal,
    number_in,
    paged,
    store,
)
from runback.viewer.pages.runs import timeline_page
from runback.viewer.rendering import render
from runback.viewer.tasks import Tasks
from runback.viewer.worker import TaskResult, TaskSpec

pages = Blueprint("actions", __name__)

_REQUESTS_SHOWN = 25
_SECONDS_HELD = 1.0


def _tasks() -> Tasks:
    tasks: Tasks = current_app.extensions["tasks"]
    return tasks


def _start(run: Run, spec: TaskSpec) -> Response:
    return redirect(href("tasks", _tasks().start(run, spec).id), 303)


@pages.get("/inbox")
def inbox() -> str:
    runs = page_of_runs(store(), RunFilter(status="waiting", limit=200)).runs
    page = paged(journal().inbox(), _REQUESTS_SHOWN)
    return render(
        "inbox.html",
        page=page,
        requests=[forms.decision_form(find_run(each.run), each) for each in page.items],
        ready=list(filter(_is_decided, runs))[:_REQUESTS_SHOWN],
        by=request.cookies.get("runback-name", ""),
    )


def _is_decided(run: Run) -> bool:
    try:
        return status.is_decided(run)
    except Damaged:
        return False


@pages.post("/runs/<id:name>/steps/<int:number>/decision")
def decide(name: str, number: int) -> Response:
    run = find_run(name)
    form = request.form
    status.require_code(run, "decided on")
    step = find_step(run, number)
    by = form.get("by", "").strip()
    settlements = status.settlements_of(step)
    if settlements and form.get("settlements") not in (None, str(len(settlements))):
        problem = f"Since that page was loaded, step {number} was settled as {settlements[-1]}."
        raise Error(problem, "Load the page again.")
    match form.get("decision"):
        case "approve":
            journal().approve(run, number, by=by)
        case "edit":
            journal().approve(run, number, by=by, args=as_shown(forms.json_in(form, "arguments")))
        case "reject":
            journal().reject(run, number, by=by, reason=forms.text_in(form, "reason"))
        case "answer":
            given = forms.json_in if form.get("is_json") else forms.text_in
            journal().answer(run, number, as_shown(given(form, "answer")), by=by)
        case "done":
            journal().settle(run, number, as_shown(forms.json_in(form, "result")), by=by)
        case "not_done":
            journal().settle(run, number, NOT_DONE, by=by)
        case "undone" | "keep" as decision:
            journal().close_leftover(run, number, undone=decision == "undone", by=by)
        case _:
            raise Error("That is not a decision.")
    is_in_inbox = form.get("back") == "inbox"
    response = redirect(
        href("inbox") if is_in_inbox else href("runs", run.id, "steps", step.number)
    )
    response.status_code = 303
    if by:
        response.set_cookie("runback-name", by[:200], httponly=True, samesite="Strict")
    return response


@pages.post("/runs/<id:name>/steps/<int:number>/fork")
def fork(name: str, number: int) -> ResponseReturnValue:
    run = find_run(name)
    step = find_step(run, number)
    try:
        return _start(run, TaskSpec("fork", run.id, number, forms.edits_of(request.form)))
    except Error as error:
        offer = forms.fork_form(step)
        return timeline_page(run, step, offer=offer, typed=request.form, error=error), 400


@pages.post("/runs/<id:name>/resume")
def resume(name: str) -> Response:
    run = find_run(name)
    status.require_code(run, "resumed")
    return _start(run, TaskSpec("resume", run.id))


@pages.post("/runs/<id:name>/rollback")
def rollback(name: str) -> Response:
    """Makes a plan, or carries out a confirmed one. Either may replay the agent, in a task."""
    run = find_run(name)
    seen = request.form.get("seen", "")
    status.require_code(run, "rolled back")
    verb = "rollback" if seen else "plan"
    is_partial = bool(request.form.get("partial"))
    return _start(run, TaskSpec(verb, run.id, number_in("to"), partial=is_partial, seen=seen))


@pages.get("/tasks/<id>")
def task(id: str) -> ResponseReturnValue:
    if (found := _tasks().get(id)) is None:
        hint = "Look for its result in the list of runs."
        raise NotFound("The viewer has been restarted, or has forgotten that task.", hint)
    spec = found.spec
    result = found.wait(_SECONDS_HELD)
    if result is None:
        return render("task.html", spec=spec, result=None), {"Refresh": "1"}
    if result.rollback:
        return _rollback_page(spec, result, result.rollback)
    if result.problem:
        return render("task.html", spec=spec, result=result)
    landing = href("compare", a=spec.run, b=result.fork) if result.fork else None
    return redirect(landing or href("runs", spec.run), 303)


def _rollback_page(spec: TaskSpec, result: TaskResult, report: Rollback) -> str:
    parts = (report, *report.others)
    effects = effects_in_order(report)
    return render(
        "rollback.html", spec=spec, result=result, report=report, parts=parts, effects=effects
    )
