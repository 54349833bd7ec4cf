"""Finds what a change to the agent's code adds to the findings of a run, for a gate."""

from __future__ import annotations

import copy

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.experiments.runner import ExperimentRunner
from runback.experiments.sweep.planning import require_sweepable
from runback.experiments.sweep.report import Finding, SweepRow, grouped
from runback.experiments.sweep.trials import RunSweep


def added_findings(runner: ExperimentRunner, run: Recording) -> list[Finding]:
    """Sweeps the run under the new code and the base's, with no model and no check.

    Returns the findings that only the new code has.
    Raises `Error` if either code does not repeat the run well enough to be swept.
    """
    assert runner.base
    require_sweepable(run)
    if not (run.closing and run.closing.status == "ok"):
        return []
    changed = _sweep(runner, run)
    if not changed.findings:
        return []
    base = _sweep(runner.base, run)
    known = {finding.cause for finding in base.findings}
    return [finding for finding in grouped(changed.findings) if finding.cause not in known]


def _sweep(runner: ExperimentRunner, run: Recording) -> SweepRow:
    runner = copy.copy(runner)
    runner.check = None
    sweep = RunSweep(run, (), None, {})
    faults = sweep.prepare(runner)
    if sweep.obstacle:
        raise Error(f"the run cannot be swept, because {sweep.obstacle}")
    while faults:
        for fault in faults:
            sweep.try_fault(runner, fault, asks_model=False)
        faults = sweep.still_to_persist()
    return sweep.row()
