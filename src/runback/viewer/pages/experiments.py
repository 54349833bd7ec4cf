"""The list of cohorts and blame searches, and a cohort's page."""

from __future__ import annotations

from flask import Blueprint

from runback.core.errors import Error
from runback.experiments.blame_results import blame_of, blamed_runs
from runback.experiments.cohort import Cohort
from runback.experiments.plans import ids_of_kind
from runback.query.intervals import rate
from runback.store.database import Damaged
from runback.viewer.pages.common import NotFound, journal, paged, store, text_in
from runback.viewer.rendering import render

pages = Blueprint("experiments", __name__, url_prefix="/experiments")

_EXPERIMENTS_SHOWN = 20
_ROWS_SHOWN = 100
_ARMS = {"recorded": "As recorded", "control": "Control", "changed": "With the change"}


@pages.get("")
def experiments() -> str:
    known = [(id, True) for id in ids_of_kind(store(), "cohort")] + [
        (id, False) for id in blamed_runs(store())
    ]
    page = paged(known, _EXPERIMENTS_SHOWN)
    cohorts = []
    blames = []
    for id, is_cohort in page.items:
        if is_cohort:
            cohorts.append(journal().experiment(id))
        elif blame := blame_of(store(), id):
            blames.append(blame)
    return render("experiments.html", page=page, cohorts=cohorts, blames=blames)


@pages.get("/<id:name>")
def cohort(name: str) -> str:
    try:
        found = journal().experiment(name)
    except Damaged:
        raise
    except Error as error:
        raise NotFound(error.message, error.hint) from None
    if not isinstance(found, Cohort):
        hint = f"See it with: runback experiments {found.id}"
        raise NotFound(f"Experiment {found.id} is not a cohort.", hint)
    judged = [row for row in found.rows if row.result != "unverifiable"]
    arms = {}
    for arm, title in _ARMS.items():
        verdicts = [getattr(row, arm) for row in judged]
        passes = verdicts.count("pass")
        arms[title] = rate(passes, passes + verdicts.count("fail"))
    result = text_in("result")
    rows = paged([row for row in found.rows if result in ("", row.result)], _ROWS_SHOWN)
    return render("cohort.html", cohort=found, arms=arms, rows=rows, result=result)
