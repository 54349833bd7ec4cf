"""What changes anything: a person's decisions, and forks, resumes and rollbacks."""

from __future__ import annotations

from flask import Blueprint, current_app, redirect, request
from flask.typing import ResponseReturnValue
from werkzeug import Response

from runback.core.errors import Error
from runback.core.log.rollbacks import Rollback
from runback.core.policy import approvals
from runback.core.records import Run
from runback.core.replay.outcomes import require_code, waits_of
from runback.experiments.changing import as_shown
from runback.recovery.group_rollback import effects_in_order
from runback.runtime.extensions.rollback.compensation import NOT_DONE
from runback.store import browsing
from runback.store.database import Damaged
from runback.viewer import forms
from runback.viewer.addresses import href
from runback.viewer.pages.asking import Missing, find_run, find_step, journal, number_in, paged
from runback.viewer.pages.runs import timeline_page
from runback.viewer.rendering import render
from runback.viewer.tasks import Tasks
from runback.viewer.worker import Order, Result

pages = Blueprint("acting", __name__)

_REQUESTS_SHOWN = 25
_SECONDS_HELD = 1.0


def _tasks() -> Tasks:
    tasks: Tasks = current_app.extensions["tasks"]
    return tasks


def _start(run: Run, order: Order) -> Response:
    return redirect(href("tasks", _tasks().start(run, order).id), 303)


@pages.get("/inbox")
def inbox() -> str:
    waiting = browsing.Filter((), {}, "waiting")
    runs = browsing.page_of_runs(journal()._store, waiting, browsing.LAST_KEY, 200).runs
    page = paged(journal().inbox(), _REQUESTS_SHOWN)
    return render(
        "inbox.html",
        page=page,
        requests=[forms.request_of(find_run(each.run)._recording, each) for each in page.items],
        ready=list(filter(_is_decided, runs))[:_REQUESTS_SHOWN],
        by=request.cookies.get("runback-name", ""),
    )


def _is_decided(run: Run) -> bool:
    try:
        return not (run._recording.is_foreign or run.kept != "content" or waits_of(run._recording))
    except Damaged:
        return False


@pages.post("/runs/<id:name>/steps/<int:number>/decision")
def decide(name: str, number: int) -> Response:
    run, form = find_run(name), request.form
    require_code(run._recording, "decided on")
    step, by = find_step(run, number), form.get("by", "").strip()
    settlements = approvals.settlements_of(step._record)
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
    answer = redirect(href("inbox") if is_in_inbox else href("runs", run.id, "steps", step.number))
    answer.status_code = 303
    if by:
        answer.set_cookie("runback-name", by[:200], httponly=True, samesite="Strict")
    return answer


@pages.post("/runs/<id:name>/steps/<int:number>/fork")
def fork(name: str, number: int) -> ResponseReturnValue:
    run = find_run(name)
    step = find_step(run, number)
    try:
        return _start(run, Order("fork", run.id, number, forms.edits_of(request.form)))
    except Error as error:
        offer = forms.offer_at(step)
        return timeline_page(run, step, offer=offer, typed=request.form, error=error), 400


@pages.post("/runs/<id:name>/resume")
def resume(name: str) -> Response:
    run = find_run(name)
    require_code(run._recording, "resumed")
    return _start(run, Order("resume", run.id))


@pages.post("/runs/<id:name>/rollback")
def rollback(name: str) -> Response:
    """Makes a plan, unless the request confirms one. A plan too may have to replay the agent."""
    run, seen = find_run(name), request.form.get("seen", "")
    require_code(run._recording, "rolled back")
    verb, is_partial = "rollback" if seen else "plan", bool(request.form.get("partial"))
    return _start(run, Order(verb, run.id, number_in("to"), partial=is_partial, seen=seen))


@pages.get("/tasks/<id>")
def task(id: str) -> ResponseReturnValue:
    if (found := _tasks().get(id)) is None:
        hint = "What it did is in the list of runs."
        raise Missing("The viewer has been restarted, or has forgotten that task.", hint)
    order, result = found.order, found.wait(_SECONDS_HELD)
    if result is None:
        return render("task.html", order=order, result=None), {"Refresh": "1"}
    if result.rollback:
        return _rollback_page(order, result, result.rollback)
    if result.problem:
        return render("task.html", order=order, result=result)
    landing = href("compare", a=order.run, b=result.fork) if result.fork else None
    return redirect(landing or href("runs", order.run), 303)


def _rollback_page(order: Order, result: Result, report: Rollback) -> str:
    parts, effects = (report, *report.others), effects_in_order(report)
    return render(
        "rollback.html", order=order, result=result, report=report, parts=parts, effects=effects
    )
