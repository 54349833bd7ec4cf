"""The list of experiments, and the result of a cohort, a gate or a sweep."""

from __future__ import annotations

from collections import Counter

from flask import Blueprint

from runback.core.errors import Error
from runback.experiments.blame_results import blame_of, blamed_runs
from runback.experiments.cohort import Cohort, is_unverifiable
from runback.experiments.gate import wording
from runback.experiments.gate.results import GateReport, GateRow
from runback.experiments.plans import read_plan
from runback.experiments.sweep.report import Sweep
from runback.query.intervals import rate
from runback.store.database import Damaged
from runback.store.experiments import plans
from runback.viewer.experimenting import obstacle_to_continuing
from runback.viewer.pages.common import NotFound, journal, paged, store, text_in
from runback.viewer.pages.tasks import known_tasks
from runback.viewer.rendering import render
from runback.viewer.tasks import Task

pages = Blueprint("experiments", __name__, url_prefix="/experiments")

_EXPERIMENTS_SHOWN = 20
_ROWS_SHOWN = 100
_ARMS = {"recorded": "As recorded", "control": "Control", "changed": "With the change"}
_GATE_ORDER = ("changed", "unverifiable", "equivalent", "identical")


@pages.get("")
def experiments() -> str:
    known = [(id, False) for id in plans(store())] + [(id, True) for id in blamed_runs(store())]
    page = paged(known, _EXPERIMENTS_SHOWN)
    reports = [journal().experiment(id) for id, is_blame in page.items if not is_blame]
    blames = [blame_of(store(), id) for id, is_blame in page.items if is_blame]
    running = _running()
    unfinished = {task.progress.experiment for task in running}
    reports = [each for each in reports if each.id not in unfinished]
    return render(
        "experiments/list.html",
        page=page,
        running=running,
        cohorts=[each for each in reports if isinstance(each, Cohort)],
        gates=[each for each in reports if isinstance(each, GateReport)],
        sweeps=[each for each in reports if isinstance(each, Sweep)],
        blames=list(filter(None, blames)),
    )


def _running() -> list[Task]:
    return [task for task in known_tasks().running() if task.spec.experiment]


@pages.get("/<id:name>")
def show(name: str) -> str:
    try:
        found = journal().experiment(name)
    except Damaged:
        raise
    except Error as error:
        raise NotFound(error.message, error.hint) from None
    task = next((each for each in _running() if each.progress.experiment == found.id), None)
    if isinstance(found, GateReport):
        return _gate(found)
    if isinstance(found, Sweep):
        return _sweep(found, task)
    return _cohort(found, task)


def _cohort(found: Cohort, task: Task | None) -> str:
    judged = [row for row in found.rows if row.result != "unverifiable"]
    arms = {}
    for arm, title in _ARMS.items():
        verdicts = [getattr(row, arm) for row in judged]
        passes = verdicts.count("pass")
        arms[title] = rate(passes, passes + verdicts.count("fail"))
    result = text_in("result")
    return render(
        "experiments/cohort.html",
        cohort=found,
        arms=arms,
        rows=paged([row for row in found.rows if result in ("", row.result)], _ROWS_SHOWN),
        result=result,
        task=task,
        left=found.pending + sum(map(is_unverifiable, found.rows)),
        obstacle=obstacle_to_continuing(read_plan(store(), found.id)),
    )


def _gate(found: GateReport) -> str:
    result = text_in("result")
    rows = [row for row in found.rows if result in ("", row.result)]
    rows.sort(key=lambda row: _GATE_ORDER.index(row.result))
    return render(
        "experiments/gate.html",
        gate=found,
        wording=wording,
        rows=paged(rows, _ROWS_SHOWN),
        forks={row.run: _telling_fork(row) for row in found.rows},
        result=result,
    )


def _telling_fork(row: GateRow) -> str | None:
    """Returns the fork that shows the most of the run's differences."""
    wanted = {difference.key for difference in row.differences}
    arms = [sample.changed for sample in row.samples if sample.changed.fork]
    if not arms:
        return next(iter(row.forks), None)
    return max(arms, key=lambda arm: len(wanted & {each.key for each in arm.differences})).fork


def _sweep(found: Sweep, task: Task | None) -> str:
    kinds: dict[str | None, str] = {}
    for finding in found.findings:
        for fork in (finding.fork, *(case.fork for case in finding.also)):
            kinds.setdefault(fork, finding.kind)
    return render(
        "experiments/sweep.html",
        sweep=found,
        task=task,
        reasons=Counter(case.reason for case in found.not_covered).most_common(),
        needing_model=sum(case.cause == "model" for case in found.not_covered),
        cases=paged([*found.not_covered, *found.covered], _ROWS_SHOWN),
        kinds=kinds,
    )
