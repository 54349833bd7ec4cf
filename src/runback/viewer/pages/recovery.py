"""Resumes a run or rolls it back."""

from __future__ import annotations

from flask import Blueprint, request
from werkzeug import Response

from runback.query import status
from runback.viewer.pages.common import (
    find_run,
    number_in,
)
from runback.viewer.pages.tasks import start_task
from runback.viewer.worker import TaskSpec

pages = Blueprint("recovery", __name__)


@pages.post("/runs/<id:name>/resume")
def resume(name: str) -> Response:
    run = find_run(name)
    status.require_code(run, "resumed")
    return start_task(run, TaskSpec("resume", run.id))


@pages.post("/runs/<id:name>/rollback")
def rollback(name: str) -> Response:
    """Makes a plan, or carries out a confirmed one. Either may replay the agent, in a task."""
    run = find_run(name)
    seen = request.form.get("seen", "")
    status.require_code(run, "rolled back")
    verb = "rollback" if seen else "plan"
    is_partial = bool(request.form.get("partial"))
    return start_task(run, TaskSpec(verb, run.id, number_in("to"), partial=is_partial, seen=seen))
