"""Sets up an experiment, estimates it, starts it, and follows or stops it."""

from __future__ import annotations

import math
import os
from collections import Counter
from dataclasses import replace
from typing import Any

import msgspec
from flask import Blueprint, redirect, request
from flask.typing import ResponseReturnValue
from werkzeug import Response

from runback.core.errors import Error
from runback.core.records import STATUSES, Run
from runback.core.values.hashing import digest_of
from runback.experiments.defaults import BLAME_SAMPLES
from runback.experiments.plans import read_plan
from runback.query import editing, selection
from runback.query.overview import fork_point, obstacle_to_running
from runback.runtime.base.configuration import find_settings
from runback.store.database import Damaged
from runback.viewer import experimenting, filters, forms
from runback.viewer.addresses import href
from runback.viewer.edits import COHORT_CHANGES, ForkEdits
from runback.viewer.experimenting import Experiment, PageCheck
from runback.viewer.pages.common import NotFound, find_run, here, journal, store, text_in
from runback.viewer.pages.tasks import known_tasks
from runback.viewer.rendering import render
from runback.viewer.submissions import Draft, FieldError, about
from runback.viewer.tasks import Task
from runback.viewer.worker import TaskSpec

pages = Blueprint("experiment_setup", __name__, url_prefix="/experiments")

_NEW = "/new/<any(cohort, blame, sweep, continuation):kind>"
_MOST_RUNS = 1000
_MOST_SAMPLES = 1000
_SUGGESTED = 30
_SECONDS_HELD = 0.3


@pages.get(_NEW)
def form(kind: str) -> str:
    """Starts with the run in `run`, or with the step and the change of the fork in `like`."""
    typed = {"run": text_in("run")}
    if like := text_in("like"):
        fork = find_run(like)
        typed |= forms.fields_of(fork)
        if fork.parent and (at := fork_point(fork)):
            typed["at"] = _name_of_step(find_run(fork.parent), at)
    return _page(kind, typed, source=like or typed["run"])


@pages.post(_NEW)
def submit(kind: str) -> ResponseReturnValue:
    """Shows the estimate. Starts the experiment only if that very estimate has been seen."""
    try:
        wanted, left_out = _wanted(kind)
        estimate = experimenting.estimate(journal(), wanted)
        seen = digest_of(msgspec.json.encode((wanted, estimate.size, estimate.check))).hex()
        if request.form.get("start") == seen:
            task = known_tasks().launch(TaskSpec("experiment", wanted.runs[0], experiment=wanted))
            return redirect(href("experiments", "tasks", task.id), 303)
    except Damaged:
        raise
    except Error as error:
        return _page(kind, request.form, source="sent", error=error), 400
    found: dict[str, Any] = {
        "estimate": estimate,
        "seen": seen,
        "left_out": left_out,
        "wanted": wanted,
    }
    return _page(kind, request.form, source="sent", is_stale="start" in request.form, **found)


def _page(kind: str, typed: Any, error: Error | None = None, **given: Any) -> str:
    given = {"estimate": None, **given}
    if kind == "cohort":
        given |= _selection()
    elif kind == "continuation":
        given["plan"] = read_plan(store(), text_in("cohort"), "cohort")
    else:
        newest = selection.RunFilter(limit=_SUGGESTED)
        given["suggested"] = selection.page_of_runs(store(), newest).runs
    return render(
        "experiments/setup.html",
        kind=kind,
        typed=typed,
        draft=Draft(typed, error),
        action=here(),
        named=find_settings(os.getcwd()).checks,
        judge_model=os.environ.get("RUNBACK_JUDGE_MODEL", "").partition("@http")[0],
        max_samples=BLAME_SAMPLES,
        **given,
    )


def _selection() -> dict[str, Any]:
    """Describes the runs that the filter selects. The newest suggests steps and reads."""
    asked = filters.asked_in(request.args)
    found: dict[str, Any] = {"asked": asked, "statuses": STATUSES, "filter_error": None}
    try:
        runs = _selected()
    except Damaged:
        raise
    except Error as error:
        return {**found, "filter_error": error, "count": 0}
    steps = runs[0].steps
    reads = editing.fork_choices(steps[0]).reads if steps else []
    changes = [name for name in COHORT_CHANGES if reads or name != "refresh"]
    names = dict.fromkeys("model" if step.kind == "model" else step.name for step in steps)
    offer = forms.ForkForm(changes, {"format": "json"}, reads)
    return {**found, "count": len(runs), "offer": offer, "steps": list(names)[:_SUGGESTED]}


def _selected() -> list[Run]:
    wanted = filters.run_filter(filters.asked_in(request.args))
    bounded = replace(wanted, limit=min(wanted.limit or _MOST_RUNS + 1, _MOST_RUNS + 1))
    count = selection.count_selected(store(), bounded)
    if not count:
        raise Error("No finished run matches.", "Forks are never selected. Widen the filter.")
    if count > _MOST_RUNS:
        hint = "Narrow the filter, or fill in “Only the newest” under “More filters”."
        raise Error(f"More than {_MOST_RUNS:,} runs match, which is the most for a page.", hint)
    return selection.select(store(), bounded)


def _name_of_step(run: Run, number: int) -> str:
    """Names a step so that its counterpart can be found in other runs."""
    step = run.step(number)
    same = [each for each in run.steps if each.name == step.name and each.number <= number]
    return step.name if len(same) == 1 else f"{step.name}#{len(same)}"


def _wanted(kind: str) -> tuple[Experiment, Counter[str]]:
    """Reads the form. Also returns how many runs are left out, by the reason."""
    left_out: Counter[str] = Counter()
    if kind == "continuation":
        plan = read_plan(store(), text_in("cohort"), "cohort")
        return Experiment("cohort", plan.runs, budget=_budget(), continues=plan.id), left_out
    if kind == "cohort":
        return _cohort(left_out), left_out
    with about("run"):
        run = find_run(forms.text_in(request.form, "run"))
    runs = (run.id,)
    if kind == "sweep":
        check = None if _field("check") in (None, "none") else _check()
        asks_model = "asks_model" in request.form
        wanted = Experiment(
            kind, runs, check, _field("at"), asks_model=asks_model, budget=_budget()
        )
        return wanted, left_out
    samples = request.form.get("max_samples", type=int) or 0
    if not 0 < samples <= _MOST_SAMPLES:
        raise FieldError(
            "max_samples", f"The most forks has to be a whole number from 1 to {_MOST_SAMPLES:,}."
        )
    against = _field("against")
    if against:
        with about("against"):
            against = find_run(against).id
    wanted = Experiment(
        kind,
        runs,
        _check(),
        edits=ForkEdits(model=forms.no_address("model", _field("model"))),
        max_samples=samples,
        against=against,
    )
    return wanted, left_out


def _cohort(left_out: Counter[str]) -> Experiment:
    at = _field("at")
    if not at:
        raise FieldError("at", "A cohort needs the step at which each run is forked.", "Name one.")
    edits = forms.edits_of(request.form, forms.ForkForm(COHORT_CHANGES, {}))
    check = _check()
    runs = []
    for run in _selected():
        if reason := obstacle_to_running(run) or _lacks_step(run, at):
            left_out[reason] += 1
        else:
            runs.append(run.id)
    if not runs:
        raise FieldError("at", "None of these runs can be tried.", " ".join(left_out))
    return Experiment("cohort", tuple(runs), check, at, edits, _budget())


def _lacks_step(run: Run, at: str) -> str | None:
    try:
        run.step(at)
    except Damaged:
        raise
    except Error:
        return f"There is no step “{at}”."
    return None


def _check() -> PageCheck:
    match request.form.get("check"):
        case "expression":
            field = "expression"
            check = PageCheck(expression=forms.text_in(request.form, field))
        case "judge":
            field = "question"
            model = forms.no_address("judge_model", _field("judge_model"))
            if not (model or os.environ.get("RUNBACK_JUDGE_MODEL")):
                raise FieldError("judge_model", "The judge needs a model.", "Fill in its name.")
            check = PageCheck(judge=forms.text_in(request.form, field), model=model)
        case "named":
            field = "name"
            check = PageCheck(name=forms.text_in(request.form, field))
        case _:
            raise Error("Pick a check.", "It tells whether a run passes.")
    with about(field):
        check.parsed()
    return check


def _field(name: str) -> str | None:
    return request.form.get(name, "").replace("\0", "").strip() or None


def _budget() -> float | None:
    if not _field("budget"):
        return None
    budget = request.form.get("budget", type=float)
    if budget is None or not 0 < budget < math.inf:
        raise FieldError(
            "budget", "The budget has to be a number above 0.", "Leave it empty for no limit."
        )
    return budget


def _find_task(id: str) -> Task:
    task = known_tasks().get(id)
    if task is None or task.spec.experiment is None:
        hint = "Whatever it had stored is in the list of experiments."
        raise NotFound("The viewer has been restarted, or has forgotten that experiment.", hint)
    return task


@pages.get("/tasks/<id>")
def progress(id: str) -> str:
    task = _find_task(id)
    result = task.wait(_SECONDS_HELD)
    return render("experiments/progress.html", task=task, result=result)


@pages.post("/tasks/<id>/stop")
def stop(id: str) -> Response:
    _find_task(id).stop()
    return redirect(href("experiments", "tasks", id), 303)
