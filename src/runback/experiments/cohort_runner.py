"""Carries a cohort out, within its budget, keeping each row as it is finished."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.settings import Price
from runback.experiments import checks, cohort, rerun
from runback.experiments.changing import Changes, Functions
from runback.experiments.checks import Check
from runback.experiments.cohort import Cohort, Plan, Row
from runback.experiments.executors import open_executor
from runback.experiments.plans import keep_plan, keep_row
from runback.experiments.runner import ExperimentRunner
from runback.experiments.worker_failures import Outage
from runback.query.cost import Budget, total
from runback.runtime.base.configuration import find_settings
from runback.runtime.base.redacting import redactor_for
from runback.runtime.base.specs import Job
from runback.store import Store, experiments
from runback.store.reader import load

_SIGNALS_WAY = 0.05


class Options(TypedDict, total=False):
    dry_run: bool
    budget: float | None
    """In the currency of the prices in `runback.toml`."""
    max_tokens: int | None
    rate: float | None
    """Model calls a minute, at most."""
    jobs: int | None
    engine: str
    """`local` or `ray`."""
    ray_address: str | None
    check_timeout: float
    fork_timeout: float | None
    """Seconds after which a fork in a process of its own is killed."""
    yes: bool
    agent: Callable[..., Any] | None
    confirm: Callable[[Cohort], object] | None
    """Gets the report with its estimate before anything is spent, and may raise."""
    progress: Callable[[int, int], object] | None
    """Gets how many runs are done, and how many there are."""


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
    if unknown := options.keys() - Options.__annotations__.keys():
        raise Error(f"`{min(unknown)}` is no option of a cohort.", "See: runback cohort --help")
    so_far, prices = cohort.report(store, plan), find_settings(os.getcwd()).prices
    runs = cohort.pending(so_far, plan, retry=retry)
    earlier, acted = {row.run: row for row in so_far.rows}, cohort.acted_on(store, plan)
    runs = [run for run in runs if not (run in acted and run in earlier)]
    if not runs:
        return so_far
    _require_the_same_setting(plan, check, functions)
    expected = {run: cohort.estimate(store, plan, run, prices) for run in runs}
    so_far = replace(so_far, pending=len(runs), estimate=total(expected.values()))
    budget = Budget(options.get("budget"), options.get("max_tokens"))
    budget.require_known(total(expected.values()))
    if options.get("dry_run"):
        return so_far
    job = Job(store=store.place, command=plan.command, from_checkpoint=plan.from_checkpoint)
    _require_consent(store, job, runs, yes=options.get("yes", False))
    engine, agent = options.get("engine", "local"), options.get("agent")
    jobs, seconds, address = (
        options.get("jobs"),
        options.get("fork_timeout"),
        options.get("ray_address"),
    )
    with open_executor(
        engine, jobs, agent, functions, seconds, store=job.store, address=address
    ) as executor:
        job = replace(job, tags={"experiment": plan.id}, pace=_pace(options, executor.width))
        lab = ExperimentRunner(job, executor, check, options.get("check_timeout", checks.SECONDS))
        (options.get("confirm") or bool)(so_far)
        redactor, acted = redactor_for(), cohort.acted_on(store, plan, fences=True)
        if plan.id not in experiments.plans(store):
            keep_plan(store, plan, redactor)

        def work(run: str) -> None:
            if not budget.reserve(expected[run]):
                return
            row = _try_once(lab, plan, run, prices, acted.get(run))
            budget.settle(expected[run], row.spent)
            # Ctrl-C also ends the forks that are going, which says nothing about the change.
            if not (cohort.is_in_doubt(row) and lab.is_stopped.wait(_SIGNALS_WAY)):
                row = replace(row, spent=earlier[run].spent + row.spent) if run in earlier else row
                keep_row(store, plan.id, row, redactor)

        progress, done = options.get("progress") or max, len(plan.runs) - len(runs)
        progress(done, len(plan.runs))
        for count, _ in enumerate(lab.map(work, runs), done + 1):
            progress(count, len(plan.runs))
    return cohort.report(store, plan)


def _try_once(
    lab: ExperimentRunner, plan: Plan, run: str, prices: Mapping[str, Price], acted: str | None
) -> Row:
    """`acted` is an earlier fork of this run that began an effect."""
    if acted:
        reason = "an earlier try was cut short after it began an effect, which is not repeated"
        return Row(run, "unverifiable", reason, fork=acted)
    try:
        return cohort.try_on(lab, plan, run, prices)
    except Outage:
        raise
    except Error as error:
        return Row(run, "unverifiable", error.message)


def _require_the_same_setting(plan: Plan, check: Check | None, functions: Functions) -> None:
    for name, reference in plan.change.tools.items():
        if "<" in reference and name not in functions:
            hint = f"Go on from Python, with: Journal().resume_cohort(id, tool={{{name!r}: ...}})"
            raise Error(f"The new {name} of experiment {plan.id} cannot be imported.", hint)
    if check is None:
        hint = "Go on from Python, with: Journal().resume_cohort(id, check=...)"
        raise Error(f"The check of experiment {plan.id} was a function.", hint)
    if plan.directory != os.getcwd() and os.path.isdir(plan.directory):
        hint = "Its check, command and tools are found from there. Go there, and run this again."
        raise Error(f"Experiment {plan.id} was begun in {plan.directory}.", hint)


def _require_consent(store: Store, job: Job, runs: list[str], *, yes: bool) -> None:
    for run in () if yes else runs:
        try:
            recording = load(store, run)
            is_proxied = recording.launch.is_proxied
        except Error:
            continue
        if is_proxied:
            rerun.require_consent(job, recording, yes=yes)


def _pace(options: Options, width: int) -> float:
    """Each job keeps to its share of the rate, so none has to know of the others."""
    if (rate := options.get("rate")) is not None and not rate > 0:
        raise Error(f"A rate of {rate} allows nothing.", "Give --rate in model calls a minute.")
    return 60 * width / rate if rate else 0.0
