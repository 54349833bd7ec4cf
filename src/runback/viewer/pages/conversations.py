"""A run as one conversation, and the form that scores it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from flask import Blueprint, request
from flask.typing import ResponseReturnValue

from runback.core.errors import Error
from runback.core.identity import Outdated
from runback.core.records import Run
from runback.core.scores import Score, checked_name, score_text
from runback.query import status
from runback.query.details import values_of
from runback.query.excerpts import Shown
from runback.query.overview import shown_ends
from runback.query.scores import scores_of
from runback.query.selection import RunFilter, page_of_runs
from runback.reports.conversation import Entry, entries_of, places_of, steps_to_read
from runback.runtime.base.labels import login_name
from runback.store.database import Damaged
from runback.viewer import submissions
from runback.viewer.access import current_user
from runback.viewer.addresses import href
from runback.viewer.pages.common import find_run, journal, number_in, paged, store
from runback.viewer.pages.runs import run_page
from runback.viewer.submissions import Draft, FieldError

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
        draft=Draft(typed, error),
        seen=_state_of(run),
        known=" ".join(map(_mark_of, _by_people(run))),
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

    def act() -> str:
        step = _give_score(run).step
        address = href("runs", run.id, "conversation", step=step, among=request.args.get("among"))
        return f"{address}#step-{step}" if step else address

    try:
        response = submissions.submit(act)
    except Damaged:
        raise
    except Error as error:
        return _page(run, request.form, error), 409 if isinstance(error, Outdated) else 400
    usual = request.form["name"].strip()
    response.set_cookie("runback-score", usual, path=href(), httponly=True, samesite="Strict")
    return response


def _give_score(run: Run) -> Score:
    form = request.form
    if form.get("seen") != _state_of(run):
        raise Outdated(
            "This run has changed since you opened the page, so your score was not saved.",
            "This is how it stands now. What you typed is kept below.",
        )
    with submissions.about("name"):
        name = checked_name(form.get("name", ""))
    value = form.get("value", "")
    if value == "other":
        value = form.get("other", "")
    if not value.strip():
        hint = "Choose pass or fail, or give another value."
        raise FieldError("value", "The score has no value.", hint)
    step = run.step(form["step"]).number if form.get("step") else None
    by = current_user().name or form.get("by", "").strip() or login_name()
    for earlier in _by_people(run):
        is_replaced = (earlier.name, earlier.step, earlier.by) == (name, step, by)
        if is_replaced and _mark_of(earlier) not in form.get("known", "").split():
            raise Outdated(
                f"{by} has given {score_text(earlier)} since you opened the page.",
                "Your score was not saved. Save it again to replace that one.",
            )
    return journal().score(run, name, value, step=step, by=by, reason=form.get("reason"))


def _state_of(run: Run) -> str:
    """Returns what a score rests on. A run that is running may be scored while it adds steps."""
    return "running" if run.status == "running" else status.head_hash(run).hex()


def _by_people(run: Run) -> list[Score]:
    return [each for each in scores_of(store(), run.id) if each.source == "person"]


def _mark_of(score: Score) -> str:
    return str(score.time.timestamp())
