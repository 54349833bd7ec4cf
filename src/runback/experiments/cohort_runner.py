"""Runs a cohort within its budget, and stores each row as soon as it is finished."""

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
from runback.experiments.runner import ExperimentRunner, ForkOptions
from runback.experiments.worker_failures import Outage
from runback.launch.wrapper_commands import repeats_script
from runback.query.cost import Budget, total
from runback.runtime.base.configuration import find_settings
from runback.runtime.base.redacting import redactor_for
from runback.store import Store, experiments
from runback.store.reader import load

_INTERRUPT_DELAY = 0.05
"""Seconds to wait for a Ctrl-C that may have ended a fork before it reached this process."""


class Options(TypedDict, total=False):
    dry_run: bool
    budget: float | None
    """In US dollars, or in the currency of the prices in `runback.toml`."""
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
        raise Error(f"`{min(unknown)}` is not an option of a cohort.", "See: runback cohort --help")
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
    so_far = replace(so_far, pending=len(runs), estimate=total(expected.values()))
    budget = Budget(options.get("budget"), options.get("max_tokens"))
    budget.require_known(total(expected.values()))
    if options.get("dry_run"):
        return so_far
    _require_consent(store, plan.command, runs, yes=options.get("yes", False))
    engine = options.get("engine", "local")
    agent = options.get("agent")
    jobs = options.get("jobs")
    seconds = options.get("fork_timeout")
    address = options.get("ray_address")
    with open_executor(
        engine, jobs, agent, functions, seconds, store=store.place, address=address
    ) as executor:
        fork_options = ForkOptions(
            store.place,
            plan.command,
            tags={"experiment": plan.id},
            from_checkpoint=plan.from_checkpoint,
            model_interval=_pace(options, executor.width),
        )
        runner = ExperimentRunner(
            fork_options, executor, check, options.get("check_timeout", checks.SECONDS)
        )
        if confirm := options.get("confirm"):
            confirm(so_far)
        redactor = redactor_for()
        acted = cohort.acted_on(store, plan, fences=True)
        if plan.id not in experiments.plans(store):
            keep_plan(store, plan, redactor)

        def work(run: str) -> None:
            if not budget.reserve(expected[run]):
                return
            row = _try_once(runner, plan, run, prices, acted.get(run))
            budget.record(expected[run], row.spent)
            # Ctrl-C also ends the running forks, which says nothing about the change.
            if cohort.is_unverifiable(row) and runner.is_stopped.wait(_INTERRUPT_DELAY):
                return
            if run in earlier:
                row = replace(row, spent=earlier[run].spent + row.spent)
            keep_row(store, plan.id, row, redactor)

        progress = options.get("progress") or (lambda done, total: None)
        done = len(plan.runs) - len(runs)
        progress(done, len(plan.runs))
        for count, _ in enumerate(runner.map(work, runs), done + 1):
            progress(count, len(plan.runs))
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
    if plan.directory != os.getcwd() and os.path.isdir(plan.directory):
        hint = "Its check, command and tools are found from there. Go there, and run this again."
        raise Error(f"Experiment {plan.id} was started in {plan.directory}.", hint)


def _require_consent(store: Store, command: tuple[str, ...], runs: list[str], *, yes: bool) -> None:
    if yes:
        return
    for run in runs:
        try:
            recording = load(store, run)
            needs_consent = recording.launch.is_proxied or repeats_script(command, recording)
        except Error:
            continue
        if needs_consent:
            rerun.require_consent(command, recording, yes=yes)


def _pace(options: Options, width: int) -> float:
    """Returns the seconds between one job's model calls. Each job keeps to its own share of the
    rate, so the jobs need no coordination."""
    rate = options.get("rate")
    if rate is not None and not rate > 0:
        raise Error(f"A rate of {rate} allows no calls.", "Give `rate=` in model calls a minute.")
    return 60 * width / rate if rate else 0.0
