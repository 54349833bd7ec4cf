"""Starts a task, and shows its progress and its result."""

from __future__ import annotations

from flask import Blueprint, current_app, redirect
from flask.typing import ResponseReturnValue
from werkzeug import Response

from runback.core.log.rollbacks import Rollback
from runback.core.records import Run
from runback.recovery.group_rollback import effects_in_order
from runback.viewer.addresses import href
from runback.viewer.pages.common import (
    NotFound,
)
from runback.viewer.rendering import render
from runback.viewer.tasks import Tasks
from runback.viewer.worker import TaskResult, TaskSpec

pages = Blueprint("tasks", __name__)

_SECONDS_HELD = 1.0


def known_tasks() -> Tasks:
    tasks: Tasks = current_app.extensions["tasks"]
    return tasks


def start_task(run: Run, spec: TaskSpec) -> Response:
    return redirect(href("tasks", known_tasks().start(run, spec).id), 303)


@pages.get("/tasks/<id>")
def task(id: str) -> ResponseReturnValue:
    if (found := known_tasks().get(id)) is None:
        hint = "Look for its result in the list of runs."
        raise NotFound("The viewer has been restarted, or has forgotten that task.", hint)
    spec = found.spec
    if spec.experiment:
        return redirect(href("experiments", "tasks", id), 303)
    result = found.wait(_SECONDS_HELD)
    if result is None:
        return render("task.html", spec=spec, result=None), {"Refresh": "1"}
    if result.rollback:
        return _rollback_page(spec, result, result.rollback)
    if result.problem:
        return render("task.html", spec=spec, result=result)
    landing = href("compare", a=spec.run, b=result.fork) if result.fork else None
    return redirect(landing or href("runs", spec.run), 303)


def _rollback_page(spec: TaskSpec, result: TaskResult, report: Rollback) -> ResponseReturnValue:
    """Shows a plan. A finished rollback has an address that outlasts the task."""
    if report.status in ("done", "incomplete"):
        also = [other.run for other in report.others if other.status in ("done", "incomplete")]
        return redirect(href("runs", report.run, "rollback", also=also or None), 303)
    parts = (report, *report.others)
    effects = effects_in_order(report)
    return render(
        "rollback.html", spec=spec, result=result, report=report, parts=parts, effects=effects
    )
