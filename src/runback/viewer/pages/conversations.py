"""A run as one conversation, and the form that scores it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from flask import Blueprint, redirect, request
from flask.typing import ResponseReturnValue

from runback.core.errors import Error
from runback.core.records import Run
from runback.query import status
from runback.query.details import values_of
from runback.query.excerpts import Shown
from runback.query.overview import shown_ends
from runback.query.selection import RunFilter, page_of_runs
from runback.reports.conversation import Entry, entries_of, places_of, steps_to_read
from runback.runtime.base.labels import login_name
from runback.store.database import Damaged
from runback.viewer import submissions
from runback.viewer.access import current_user
from runback.viewer.addresses import href
from runback.viewer.pages.common import find_run, journal, number_in, paged, store
from runback.viewer.pages.runs import run_page

pages = Blueprint("conversations", __name__, url_prefix="/runs/<id:name>/conversation")

_STEPS_SHOWN = 200
_SUB_AGENTS_SHOWN = 20


@pages.get("")
def show(name: str) -> str:
    typed = {
        "name": request.cookies.get("runback-score", "correct"),
        "by": submissions.usual_name() or login_name(),
        "step": str(number_in("score") or ""),
    }
    return _page(find_run(name), typed, None)


def _page(run: Run, typed: Mapping[str, str], error: Error | None) -> str:
    steps = steps_to_read(run)
    wanted = number_in("step") or number_in("score")
    place = next((index for index, step in enumerate(steps) if step.number == wanted), 0)
    page = paged(steps, _STEPS_SHOWN, place)
    entries = entries_of(steps, page.first - 1, page.first - 1 + len(page.items))
    ends = shown_ends(run)
    if page.earlier or _opens_with_message(entries):
        ends.pop("input", None)
    if page.later or _repeats_last_reply(run, entries):
        ends.pop("outcome", None)
    values: dict[int, dict[str, Shown]] = {
        entry.step.number: values_of(entry.step) for entry in entries if entry.kind == "step"
    }
    return run_page(
        "conversation.html",
        run,
        with_suspects=True,
        page=page,
        entries=entries,
        places=places_of(entries),
        values=values,
        ends=ends,
        wanted=wanted,
        sub_agents=_sub_agents(run),
        typed=typed,
        error=error,
    )


def _opens_with_message(entries: Sequence[Entry]) -> bool:
    """Whether the user speaks before the model first does, so that the input would add nothing."""
    spoken = (entry.kind for entry in entries if entry.kind == "user" or entry.is_output)
    return next(spoken, None) == "user"


def _repeats_last_reply(run: Run, entries: Sequence[Entry]) -> bool:
    outcome = status.stored_outcome(run)
    if run.status != "ok":
        return False
    said = outcome.get("value") or outcome.get("stdout")
    replies = [entry.text.strip() for entry in entries if entry.kind == "assistant"]
    return not said or (isinstance(said, str) and [said.strip()] == replies[-1:])


def _sub_agents(run: Run) -> list[Run]:
    """Returns the sub-agents that an import stored as runs of their own, oldest first."""
    if "session" not in run.tags:
        return []
    wanted = RunFilter(tags={"parent_session": run.tags["session"]}, limit=_SUB_AGENTS_SHOWN)
    found = page_of_runs(store(), wanted).runs
    return [other for other in reversed(found) if other.id != run.id and not other.parent]


@pages.post("")
def score(name: str) -> ResponseReturnValue:
    run = find_run(name)
    form = request.form
    value = form.get("value", "")
    if value == "other":
        value = form.get("other", "")
    try:
        if not value.strip():
            raise Error("The score has no value.", "Choose pass or fail, or give another value.")
        given = journal().score(
            run,
            form.get("name", ""),
            value,
            step=form.get("step") or None,
            by=current_user().name or form.get("by", "").strip(),
            reason=form.get("reason"),
        )
    except Damaged:
        raise
    except Error as error:
        return _page(run, form, error), 400
    address = href("runs", run.id, "conversation", step=given.step, among=request.args.get("among"))
    response = redirect(f"{address}#step-{given.step}" if given.step else address, 303)
    for cookie, text in {"runback-score": given.name, "runback-name": given.by}.items():
        response.set_cookie(cookie, text, path=href(), httponly=True, samesite="Strict")
    return response
