"""Starts a fork from its form."""

from __future__ import annotations

from flask import Blueprint, request
from flask.typing import ResponseReturnValue

from runback.core.errors import Error
from runback.viewer import forms
from runback.viewer.pages.common import (
    find_run,
    find_step,
)
from runback.viewer.pages.runs import timeline_page
from runback.viewer.pages.tasks import start_task
from runback.viewer.worker import TaskSpec

pages = Blueprint("forking", __name__)


@pages.post("/runs/<id:name>/steps/<int:number>/fork")
def fork(name: str, number: int) -> ResponseReturnValue:
    run = find_run(name)
    step = find_step(run, number)
    try:
        return start_task(run, TaskSpec("fork", run.id, number, forms.edits_of(request.form)))
    except Error as error:
        offer = forms.fork_form(step)
        return timeline_page(run, step, offer=offer, typed=request.form, error=error), 400
