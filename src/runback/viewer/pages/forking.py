"""The form for a fork, and starting the fork."""

from __future__ import annotations

from flask import Blueprint, request
from flask.typing import ResponseReturnValue

from runback.core.errors import Error
from runback.viewer import forms
from runback.viewer.pages.common import find_run, find_step, text_in
from runback.viewer.pages.runs import timeline_page
from runback.viewer.pages.tasks import start_task
from runback.viewer.submissions import Draft
from runback.viewer.worker import TaskSpec

pages = Blueprint("forking", __name__, url_prefix="/runs/<id:name>/steps/<int:number>/fork")


@pages.get("")
def form(name: str, number: int) -> str:
    """Starts with the recorded values, or with the change of the fork that `like` names."""
    run = find_run(name)
    step = find_step(run, number)
    like = text_in("like")
    typed = forms.fields_of(find_run(like)) if like else {}
    offer = forms.fork_form(step)
    return timeline_page(run, step, offer=offer, draft=Draft(typed), source=like)


@pages.post("")
def fork(name: str, number: int) -> ResponseReturnValue:
    run = find_run(name)
    step = find_step(run, number)
    offer = forms.fork_form(step)
    try:
        edits = forms.edits_of(request.form, offer)
        return start_task(run, TaskSpec("fork", run.id, number, edits))
    except Error as error:
        page = timeline_page(
            run, step, offer=offer, draft=Draft(request.form, error), source="sent"
        )
        return page, 400
