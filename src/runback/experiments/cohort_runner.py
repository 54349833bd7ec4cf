"""Runs a cohort within its budget, and stores each row as soon as it is finished."""

from __future__ import annotations

import os
from collections.abc import Mapping

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.settings import Price
from runback.experiments import checks, cohort
from runback.experiments.base_code import base_of_change
from runback.experiments.changing import Changes, Functions
from runback.experiments.checks import Check
from runback.experiments.cohort import Cohort, Row
from runback.experiments.loop import (
    Options,
    budget_of,
    open_loop,
    require_known_options,
    require_same_directory,
)
from runback.experiments.plans import Plan
from runback.experiments.runner import ExperimentRunner
from runback.experiments.worker_failures import Outage
from runback.query.cost import Spending, total
from runback.runtime.base.configuration import find_settings
from runback.store import Store


class CohortOptions(Options, Changes, total=False):
    pass


def run_cohort(
    store: Store,
    plan: Plan,
    check: Check | None,
    functions: Functions,
    options: Options,
    *,
    retry: bool = False,
) -> Cohort:
    require_known_options(options, "cohort")
    so_far = cohort.report(store, plan)
    prices = find_settings(os.getcwd()).prices
    runs = cohort.pending(so_far, plan, retry=retry)
    earlier = {row.run: row for row in so_far.rows}
    acted = cohort.acted_on(store, plan)
    runs = [run for run in runs if not (run in acted and run in earlier)]
    if not runs:
        return so_far
    _require_resumable(plan, check, functions)
    expected = {run: cohort.estimate(store, plan, run, prices) for run in runs}
    estimate = total(expected.values())
    if not plan.weakness:
        estimate += checks.estimate_weakness(check, store, runs[0])
    so_far = replace(so_far, pending=len(runs), estimate=estimate)
    budget_of(options).require_known(estimate)
    if options.get("dry_run"):
        return so_far
    with (
        base_of_change(store, plan.change, plan.base, runs) as base,
        open_loop(store, plan, check, functions, options, base) as loop,
    ):
        loop.begin(so_far)
        acted = cohort.acted_on(store, plan, fences=True)

        def work(run: str) -> Spending:
            row = _try_once(loop.runner, plan, run, prices, acted.get(run))
            spent = row.spent + loop.runner.check_cost(run, row.fork, row.control_fork)
            row = replace(row, spent=spent)
            if run in earlier:
                row = replace(row, spent=earlier[run].spent + spent)
            loop.keep(row, is_judged=not cohort.is_unverifiable(row))
            return spent

        loop.each(expected, work)
        plan = loop.test_check(cohort.passing(store, plan))
    return cohort.report(store, plan)


def _try_once(
    runner: ExperimentRunner, plan: Plan, run: str, prices: Mapping[str, Price], acted: str | None
) -> Row:
    """`acted` names an earlier fork of this run that started an effect."""
    if acted:
        reason = "an earlier try was interrupted after it started an effect, which is not repeated"
        return Row(run, "unverifiable", reason, fork=acted)
    try:
        return cohort.try_on(runner, plan, run, prices)
    except Outage:
        raise
    except Error as error:
        return Row(run, "unverifiable", error.message)


def _require_resumable(plan: Plan, check: Check | None, functions: Functions) -> None:
    for name, reference in plan.change.tools.items():
        if "<" in reference and name not in functions:
            hint = f"Resume from Python, with: Journal().resume_cohort(id, tool={{{name!r}: ...}})"
            raise Error(f"The new {name} of experiment {plan.id} cannot be imported.", hint)
    if check is None:
        hint = "Resume from Python, with: Journal().resume_cohort(id, check=...)"
        raise Error(f"The check of experiment {plan.id} was a function.", hint)
    require_same_directory(plan)
