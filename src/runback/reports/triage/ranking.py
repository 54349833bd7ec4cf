"""Ranks the steps of one run by the signals that point at them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from runback.reports.triage.signals import Signal
from runback.reports.triage.summary import Summary

_LATER = 0.7
"""Each further signal of a kind counts this much less, since it may follow from the first."""
_MAX_REASONS = 3


class Ranked(NamedTuple):
    step: int
    reason: str
    score: float
    instead: str | None


def shares_among(passing: Sequence[Summary]) -> dict[str, float]:
    """Returns the share of these runs that have each pattern, taken lower if they are few."""
    counts = Counter(title for run in passing for title in {each.title for each in run.signals})
    return {title: count / (len(passing) + 2) for title, count in counts.items() if title}


def rank(run: Summary, shares: dict[str, float]) -> list[Ranked]:
    """Returns the steps that any signal points at, likeliest first.

    `shares` says how common each pattern is in passing runs. A common one counts for less.
    """
    earlier: Counter[str] = Counter()
    by_step: dict[int, list[Signal]] = defaultdict(list)
    for signal in sorted(run.signals, key=lambda signal: signal.step):
        weight = signal.weight * _LATER ** earlier[signal.kind] * (1 - shares.get(signal.title, 0))
        earlier[signal.kind] += 1
        if weight:
            by_step[signal.step].append(signal._replace(weight=weight))
    ranked = [_combined(signals) for signals in by_step.values()]
    return sorted(ranked, key=lambda each: (-each.score, each.step))


def _combined(signals: list[Signal]) -> Ranked:
    signals = sorted(signals, key=lambda signal: -signal.weight)
    score = 1 - prod(1 - signal.weight for signal in signals)
    reasons = list(dict.fromkeys(signal.reason for signal in signals))[:_MAX_REASONS]
    instead = next((signal.instead for signal in signals if signal.instead), None)
    return Ranked(signals[0].step, "; ".join(reasons), score, instead)
