"""Resumes a run or rolls it back, and shows the report of a finished rollback."""

from __future__ import annotations

from flask import Blueprint, request
from flask.typing import ResponseReturnValue
from msgspec.structs import replace
from werkzeug import Response

from runback.core.identity import Outdated
from runback.core.log.leftovers import reports_of
from runback.core.log.rollbacks import Rollback
from runback.core.records import Run
from runback.query import status
from runback.query.overview import head_of
from runback.recovery.group_rollback import effects_in_order
from runback.viewer import decisions, submissions
from runback.viewer.access import current_user
from runback.viewer.pages.common import NotFound, find_run, number_in
from runback.viewer.pages.tasks import start_task
from runback.viewer.rendering import render
from runback.viewer.submissions import Draft, FieldError
from runback.viewer.worker import TaskSpec

pages = Blueprint("recovery", __name__)

_MAX_MEMBERS = 200


@pages.get("/runs/<id:name>/resume")
def resume_form(name: str) -> str:
    return _resume_page(find_run(name), Draft())


def _resume_page(run: Run, draft: Draft) -> str:
    decided = decisions.decided_run(run)
    offer = decisions.resume_offer(run) if head_of(run).can_resume else None
    return render("resume.html", run=run, decided=decided, offer=offer, draft=draft)


@pages.post("/runs/<id:name>/resume")
def resume(name: str) -> ResponseReturnValue:
    run = find_run(name)
    status.require_code(run, "resumed")

    def act() -> str:
        offer = decisions.resume_offer(run)
        if request.form.get("seen") != offer.seen:
            raise Outdated(
                "This run has changed since you opened the page, so it was not resumed.",
                "This is how it stands now.",
            )
        if offer.repeated and not request.form.get("repeat"):
            raise FieldError("repeat", "Tick this to confirm, or cancel.")
        spec = TaskSpec("resume", run.id, seen=offer.seen, user=current_user().authenticated)
        return start_task(run, spec).location

    try:
        return submissions.submit(act)
    except (Outdated, FieldError) as error:
        page = _resume_page(run, Draft(request.form, error))
        return page, 409 if isinstance(error, Outdated) else 400


@pages.post("/runs/<id:name>/rollback")
def rollback(name: str) -> Response:
    """Makes a plan, or carries out a confirmed one. Either may replay the agent, in a task."""
    run = find_run(name)
    status.require_code(run, "rolled back")
    seen = request.form.get("seen", "")
    spec = TaskSpec(
        "rollback" if seen else "plan",
        run.id,
        number_in("to"),
        partial=bool(request.form.get("partial")),
        seen=seen,
        user=current_user().authenticated,
    )
    if not seen:
        return start_task(run, spec)
    return submissions.submit(lambda: start_task(run, spec).location)


@pages.get("/runs/<id:name>/rollback")
def report(name: str) -> str:
    """Reads the latest report from the journal. Each `also` names a run that went back with it."""
    others = tuple(map(_latest_report, request.args.getlist("also")[:_MAX_MEMBERS]))
    found = replace(_latest_report(name), others=others, order=())
    if any(other.status != "done" for other in others):
        found = replace(found, status="incomplete")
    effects = effects_in_order(found)
    return render("rollback.html", report=found, parts=(found, *others), effects=effects)


def _latest_report(name: str) -> Rollback:
    run = find_run(name)
    reports = reports_of(status.recording_of(run))
    if not reports:
        raise NotFound(
            f"Run {run.id} has no report of a rollback.",
            "It has not been rolled back, or its content has expired.",
        )
    return reports[-1]
