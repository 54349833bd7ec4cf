"""The inbox, and the decisions that a person makes there."""

from __future__ import annotations

from flask import Blueprint, redirect, request
from werkzeug import Response

from runback.core.errors import Error
from runback.core.records import Run
from runback.experiments.changing import as_shown
from runback.query import status
from runback.query.selection import RunFilter, page_of_runs
from runback.runtime.extensions.rollback.compensation import NOT_DONE
from runback.store.database import Damaged
from runback.viewer import forms
from runback.viewer.addresses import href
from runback.viewer.pages.common import (
    find_run,
    find_step,
    journal,
    paged,
    store,
)
from runback.viewer.rendering import render

pages = Blueprint("inbox", __name__)

_REQUESTS_SHOWN = 25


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
