"""Runs a sweep: first every fork that needs no model, and then, with consent, those that do."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TypeAlias

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.replay.faults.kinds import Fault
from runback.experiments import checks
from runback.experiments.checks import Check
from runback.experiments.loop import ExperimentLoop, Options, budget_of, open_loop
from runback.experiments.plans import Plan, keep_plan
from runback.experiments.sweep.report import Sweep, report
from runback.experiments.sweep.trials import RunSweep
from runback.query.cost import Spending, total
from runback.runtime.base.redacting import redactor_for
from runback.store import Store

FORK_TIMEOUT = 300.0
"""Seconds. A fault can make an agent hang, and one such fork must not hang the sweep."""

_Job: TypeAlias = tuple[RunSweep, Fault]


def run_sweep(
    store: Store,
    plan: Plan,
    runs: Sequence[RunSweep],
    check: Check | None,
    options: Options,
    *,
    offline: bool,
) -> Sweep:
    planned = [(run, fault) for run in runs for fault in run.planned]
    if not planned:
        raise Error(
            "None of the faults fits any of the steps.",
            f"See which do with: runback sweep {plan.runs[0]} --dry-run",
        )
    estimate = total(run.estimate(fault) for run, fault in planned)
    if options.get("dry_run"):
        cases = tuple(run.case_of(fault) for run, fault in planned)
        rows = [replace(run.row(), cases=()) for run in runs]
        return replace(report(plan, rows), verdict="planned", planned=cases, estimate=estimate)
    budget_of(options).require_known(estimate)
    if options.get("fork_timeout") is None:
        options = {**options, "fork_timeout": FORK_TIMEOUT}

    with open_loop(store, plan, check, {}, options) as loop:
        prepared = loop.runner.map(lambda run: run.prepare(loop.runner), runs)
        jobs = [(run, f) for run, faults in zip(runs, prepared, strict=True) for f in faults]
        keep_plan(store, plan, redactor_for())
        try:
            _try_all(loop, runs, jobs, asks_model=False)
            so_far = report(plan, [run.row() for run in runs])
            jobs = [(run, fault) for run in runs for fault in run.needing_model]
            if jobs and not offline and _may_spend(so_far, options):
                _try_all(loop, runs, jobs, asks_model=True)
        finally:
            rows = [run.row() for run in runs]
            for row in rows:
                loop.keep(row)
    return report(plan, rows)


def _may_spend(so_far: Sweep, options: Options) -> bool:
    confirm = options.get("confirm")
    return bool(confirm(so_far) if confirm else options.get("yes"))


def _try_all(
    loop: ExperimentLoop, runs: Sequence[RunSweep], jobs: list[_Job], *, asks_model: bool
) -> None:
    """Tries each fault, and then makes it persist wherever the agent retried."""
    model = _ModelHealth()
    while jobs:
        _try_each(loop, jobs, model if asks_model else None)
        jobs = [(run, fault) for run in runs for fault in run.still_to_persist()]


class _ModelHealth:
    """Keeps a sweep from trying a model again and again that has never answered it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._has_answered = False
        self.failure: str | None = None

    def note(self, cause: str | None, reason: str | None) -> None:
        with self._lock:
            # An agent that lacks its API key fails before it reaches the fault.
            if cause not in ("model_failed", "drift"):
                self._has_answered, self.failure = True, None
            elif not self._has_answered:
                self.failure = reason


def _try_each(loop: ExperimentLoop, jobs: list[_Job], model: _ModelHealth | None) -> None:
    runner = loop.runner
    by_key = {f"{run.recording.id} {fault.step} {fault.label}": (run, fault) for run, fault in jobs}
    expected = {}
    for key, (run, fault) in by_key.items():
        expected[key] = run.estimate(fault) if model else Spending()
        if runner.check is not None:
            expected[key] += checks.estimate(runner.check, runner.store, run.recording.id)
        run.leave_out(fault, "budget", "the sweep was interrupted, or its budget was used up")

    def work(key: str) -> Spending:
        run, fault = by_key[key]
        if model and model.failure:
            run.leave_out(fault, "model_failed", model.failure)
            return Spending()
        spent = run.try_fault(runner, fault, asks_model=model is not None)
        if model:
            model.note(*run.cause_of(fault))
        return spent

    loop.each(expected, work)
