"""Finds runs that cost far more, or take far longer, than the same agent's other runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import median

from runback.query.formatting import duration
from runback.reports.triage.signals import Signal
from runback.reports.triage.summary import Summary

_MIN_RUNS = 5
_TIMES_THE_MEDIAN = 3
_DEVIATIONS = 6
_MIN_EXCESS = {"time": 0.5, "model calls": 5}
"""A run has to exceed the median by this much, because small figures vary widely."""
_TITLES = {
    "cost": "Outlier in cost: spends far more than the agent's other runs",
    "tokens": "Outlier in cost: uses far more tokens than the agent's other runs",
    "model calls": "Outlier in cost: makes far more model calls than the agent's other runs",
    "time": "Outlier in time: takes far longer than the agent's other runs",
}


def outliers(runs: Sequence[Summary]) -> Iterator[tuple[Summary, Signal]]:
    """`runs` are those of one agent. Each is reported under one measure of cost at most."""
    costly = set()
    for name in ("cost", "tokens", "model calls"):
        for run, signal in _outliers_in(runs, name):
            if run not in costly:
                costly.add(run)
                yield run, signal
    yield from _outliers_in(runs, "time")


def _outliers_in(runs: Sequence[Summary], name: str) -> Iterator[tuple[Summary, Signal]]:
    measured = {run: run.measures[name] for run in runs if name in run.measures}
    if len(measured) < _MIN_RUNS:
        return
    usual = median(measure.amount for measure in measured.values())
    deviation = median(abs(measure.amount - usual) for measure in measured.values())
    excess = max(_DEVIATIONS * deviation, _MIN_EXCESS.get(name, 0))
    limit = max(_TIMES_THE_MEDIAN * usual, usual + excess)
    for run, (amount, step) in measured.items():
        if amount > limit:
            reason = f"this run has {_shown(name, amount)}, and the median is {_shown(name, usual)}"
            yield run, Signal("outlier", _TITLES[name], step, reason, 0.1)


def _shown(name: str, amount: float) -> str:
    if name == "time":
        return f"a time of {duration(amount)}"
    return f"a cost of {amount:,.4f}" if name == "cost" else f"{amount:,.0f} {name}"
