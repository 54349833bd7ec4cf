"""The inbox, and the decisions that a person makes there."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from flask import Blueprint, request
from flask.typing import ResponseReturnValue

from runback.core.codec import Encoded, parse
from runback.core.errors import Error
from runback.core.identity import Decider, Outdated
from runback.core.records import Run, Step
from runback.experiments.changing import as_shown, stored
from runback.journal import recovery
from runback.query import status
from runback.query.selection import RunFilter, page_of_runs
from runback.recovery import operator_actions, preview
from runback.runtime.extensions.rollback.compensation import NOT_DONE
from runback.store.database import Damaged
from runback.viewer import decisions, submissions
from runback.viewer.addresses import href
from runback.viewer.pages.common import (
    find_run,
    find_step,
    journal,
    number_in,
    paged,
    store,
    text_in,
)
from runback.viewer.rendering import render
from runback.viewer.submissions import Draft, FieldError

pages = Blueprint("inbox", __name__)

_REQUESTS_SHOWN = 25
_WAITING_READ = 200


@pages.get("/inbox")
def inbox() -> str:
    """After a decision, `run` and `step` name the step whose outcome the page reports."""
    runs = page_of_runs(store(), RunFilter(status="waiting", limit=_WAITING_READ)).runs
    outcome = None
    if name := text_in("run"):
        run = find_run(name)
        outcome = preview.latest_decision(run, number_in("step") or 0)
        runs = [run, *(other for other in runs if other.id != run.id)]
    page = paged(journal().inbox(), _REQUESTS_SHOWN)
    return render(
        "inbox.html",
        page=page,
        requests=[decisions.decision_form(find_run(each.run), each) for each in page.items],
        decided=_decided(runs),
        outcome=outcome,
        by=submissions.usual_name(),
    )


def _decided(runs: list[Run]) -> list[decisions.DecidedRun]:
    found = []
    for run in runs:
        # A damaged run must not hide the others.
        with suppress(Damaged):
            is_ready = run.status == "waiting" and status.is_decided(run)
            if is_ready or preview.unused_decisions(run):
                found.append(decisions.decided_run(run))
        if len(found) == _REQUESTS_SHOWN:
            break
    return found


@pages.get("/runs/<id:name>/steps/<int:number>/decision")
def decision(name: str, number: int) -> str:
    return _decision_page(name, number, Draft())


def _decision_page(name: str, number: int, draft: Draft) -> str:
    run = find_run(name)
    step = find_step(run, number)
    waiting = [each for each in decisions.open_requests(run, store()) if each.step == number]
    return render(
        "decision.html",
        run=run,
        step=step,
        offered=decisions.decision_form(run, waiting[0]) if waiting else None,
        outcome=preview.latest_decision(run, number),
        draft=draft,
        by=submissions.usual_name(),
    )


@pages.post("/runs/<id:name>/steps/<int:number>/decision")
def decide(name: str, number: int) -> ResponseReturnValue:
    status.require_code(find_run(name), "decided on")

    def act() -> str:
        run = find_run(name)
        _record(run, find_step(run, number))
        if request.form.get("back") == "inbox":
            return href("inbox", run=run.id, step=number)
        return href("runs", run.id, "steps", number)

    try:
        return submissions.submit(act)
    except Damaged:
        raise
    except Error as error:
        page = _decision_page(name, number, Draft(request.form, error))
        return page, 409 if isinstance(error, Outdated) else 400


def _record(run: Run, step: Step) -> None:
    # This comes before any mistake in a field, because a refused form is drawn from the new state.
    # The action checks again, under the run's lease.
    if request.form.get("seen") != preview.fingerprint(step):
        raise Outdated(
            "This request has changed since you opened it, so your decision was not recorded.",
            "This is how it stands now. What you typed is kept below.",
        )
    by = submissions.decider()
    target = store(), run.id, step.number
    match request.form.get("decision"):
        case "approve":
            operator_actions.approve(*target, by)
        case "edit":
            _approve_with_edits(run, step, by)
        case "withdraw":
            operator_actions.withdraw(*target, by)
        case "reject":
            reason = submissions.required("reason", "Give a reason. The agent is told it.")
            operator_actions.reject(*target, by, reason)
        case "answer":
            answer = _text_or_json("answer", submissions.required("answer", "Give an answer."))
            operator_actions.answer(*target, by, Encoded(stored(as_shown(answer))))
        case "done":
            recovery.settle(*target, as_shown(_result()), by, replace=False)
        case "not_done":
            recovery.settle(*target, NOT_DONE, by, replace=False)
        case "undone" | "keep" as choice:
            recovery.close_leftover(*target, by, undone=choice == "undone")
        case _:
            raise Error("Choose a decision.")


def _approve_with_edits(run: Run, step: Step, by: Decider) -> None:
    typed = _json("arguments", submissions.required("arguments", "Give the arguments."))
    asked = journal().describe(run, step.number)["input"]
    if missing := list(decisions.left_out(typed, asked)):
        raise FieldError(
            "arguments",
            f"You removed {', '.join(missing)}, but the call cannot be made without a value there.",
            "Put it back with the value that you want, or reject the call and tell the agent why.",
        )
    if not isinstance(typed, dict):
        raise FieldError("arguments", "The arguments have to be a JSON object.")
    removed = [name for name in asked if name not in typed]
    with submissions.about("arguments"):
        edits = parse(stored(as_shown(typed)))
        operator_actions.approve(store(), run.id, step.number, by, edits, removed)


def _result() -> Any:
    """Many effects, such as sending an e-mail, return nothing that the agent needs."""
    text = request.form.get("result", "").replace("\r\n", "\n").strip()
    if text.startswith(("{", "[")) and not request.form.get("is_json"):
        hint = "Tick “Read it as JSON”. Otherwise the agent would get it as plain text."
        raise FieldError("result", "This looks like JSON.", hint)
    return _text_or_json("result", text) if text else None


def _text_or_json(field: str, text: str) -> Any:
    return _json(field, text) if request.form.get("is_json") else text


def _json(field: str, text: str) -> Any:
    try:
        value = msgspec.json.decode(text)
        json.loads(text, object_pairs_hook=partial(_require_distinct, field))
    except (msgspec.MsgspecError, RecursionError) as problem:
        hint = 'Check the commas and brackets. Text needs quotes, as in "some text".'
        raise FieldError(field, f"This is not valid JSON: {problem}.", hint) from None
    return value


def _require_distinct(field: str, pairs: list[tuple[str, Any]]) -> None:
    """Refuses a repeated name, because its last value would silently replace the others."""
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise FieldError(field, f"{name[:80]!r} is given {count} times.", "Keep one of them.")
