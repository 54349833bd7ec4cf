"""The review of a run, with its forms to sign off and to add a note."""

from __future__ import annotations

from collections.abc import Callable

from flask import Blueprint, request
from flask.typing import ResponseReturnValue

from runback.core.errors import Error
from runback.core.identity import Outdated
from runback.query import status
from runback.reports import signoffs
from runback.store.database import Damaged
from runback.viewer import submissions
from runback.viewer.addresses import href
from runback.viewer.pages.common import find_run, journal, paged, store
from runback.viewer.pages.runs import run_page
from runback.viewer.submissions import Draft

pages = Blueprint("review", __name__, url_prefix="/runs/<id:name>")

_ACTIONS_SHOWN = 50


@pages.get("/review")
def review(name: str) -> str:
    return _review_page(name, Draft())


def _review_page(name: str, draft: Draft) -> str:
    run = find_run(name)
    report = journal().review(run)
    return run_page(
        "review.html",
        run,
        review=report,
        actions=paged(report.actions, _ACTIONS_SHOWN),
        seen=status.head_hash(run).hex(),
        draft=draft,
        by=submissions.usual_name(),
    )


@pages.post("/review")
def add(name: str) -> ResponseReturnValue:
    run = find_run(name)
    is_note = request.form.get("form") == "note"
    record: Callable[[str], None] = _add_note if is_note else _sign_off

    def act() -> str:
        if request.form.get("seen") != status.head_hash(run).hex():
            raise Outdated(
                "This run has changed since you opened the page, so nothing was recorded.",
                "Read the review as it is now, and send the form again. What you typed is kept.",
            )
        record(run.id)
        return href("runs", run.id, "review")

    try:
        return submissions.submit(act)
    except Damaged:
        raise
    except Error as error:
        page = _review_page(name, Draft(request.form, error))
        return page, 409 if isinstance(error, Outdated) else 400


def _add_note(run: str) -> None:
    wrong = submissions.required("wrong", "Say what was wrong.")
    found = submissions.required("found", "Say how it was found.")
    change = submissions.required("change", "Say what should change.")
    signoffs.correct(store(), run, submissions.decider(), wrong, found, change)


def _sign_off(run: str) -> None:
    version = submissions.required("version", "Name the version that you accept.")
    fallback = submissions.required("fallback", "Say what to do if the agent goes wrong.")
    signoffs.sign(store(), run, submissions.decider(), version, fallback)
