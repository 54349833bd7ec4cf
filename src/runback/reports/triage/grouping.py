"""Groups runs by the patterns that they show, and keeps those that set failing runs apart.

Runs are compared only within one agent. Otherwise every tool of an agent that fails often would
look like a cause. With many patterns some differ by chance, so a behaviour has to pass a test at
a level that is divided among all behaviours. A problem needs less evidence, since it is worth
fixing in any case. A behaviour that follows a problem, such as an apology after an error, is its
symptom.
"""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist
from typing import NamedTuple

from runback.reports.triage.ranking import rank, shares_among
from runback.reports.triage.report import UNEXPLAINED, Example, Group
from runback.reports.triage.signals import Signal
from runback.reports.triage.summary import Summary, Verdict

_LEVEL = 0.05
_FAULT_LEVEL = 0.1
_MIN_RATIO = 1.5
"""How many times as common a pattern has to be in failing runs."""
_OVERLAP = 0.8
"""A behaviour is dropped if this share of its failing runs is in a group that ranks higher, or
shows it after a problem."""

Pattern = dict[Summary, Signal]
Totals = Counter[tuple[object, str]]
"""The number of runs for each agent and verdict."""


class _Contrast(NamedTuple):
    observed: int
    """How many of the compared runs show the pattern."""
    expected: float
    """How many would show it if it were as common as in passing runs."""
    p_value: float

    @property
    def excess(self) -> float:
        return self.observed - self.expected


def group(runs: Sequence[Summary]) -> tuple[list[Group], int]:
    """Returns the groups in order, and how many problems do not set failing runs apart."""
    totals: Totals = Counter((run.agent, run.verdict) for run in runs)
    patterns = _patterns(runs)
    problems = [pattern for pattern in patterns if _is_problem(pattern)]
    behaviours = [pattern for pattern in patterns if not _is_problem(pattern)]
    found = [pattern for pattern in problems if _is_finding(pattern, totals)]
    dismissed = len(problems) - len(found)
    findings: list[tuple[tuple[float, ...], Pattern]] = [
        ((_contrast(pattern, totals).excess, len(pattern), _weight(pattern)), pattern)
        for pattern in found
    ]
    first_problems = _first_steps(found)
    for pattern in behaviours:
        contrast = _contrast(pattern, totals)
        if not _stands_out(contrast, _LEVEL / len(behaviours)):
            continue
        symptoms = _share_after(pattern, first_problems)
        if symptoms < _OVERLAP:
            # A behaviour explains less than a problem in the same runs would.
            importance = contrast.excess * (1 - symptoms) / 3
            findings.append(((importance, 0, _weight(pattern)), pattern))
    findings.sort(key=lambda finding: finding[0], reverse=True)
    kept: list[Pattern] = []
    for _, pattern in findings:
        if _is_problem(pattern) or not any(_covers(other, pattern) for other in kept):
            kept.append(pattern)
    groups = [_group(pattern) for pattern in kept]
    explained = {run for pattern in kept for run in pattern}
    unexplained = [run for run in runs if run.verdict == "failing" and run not in explained]
    if unexplained:
        groups.append(_unexplained(unexplained, _shares_by_agent(runs)))
    return groups, dismissed


def _patterns(runs: Sequence[Summary]) -> list[Pattern]:
    """Returns, for each title, the first signal of each run that has one."""
    patterns: dict[str, Pattern] = defaultdict(dict)
    for run in runs:
        for signal in sorted(run.signals, key=lambda signal: signal.step):
            if signal.strength != "hint":
                patterns[signal.title].setdefault(run, signal)
    return [each for each in patterns.values() if any(run.verdict != "passing" for run in each)]


def _is_problem(pattern: Pattern) -> bool:
    return next(iter(pattern.values())).strength == "problem"


def _weight(pattern: Pattern) -> float:
    return max(signal.weight for signal in pattern.values())


def _is_finding(problem: Pattern, totals: Totals) -> bool:
    """Runs with no score count too, because often only a few of many runs have been scored."""
    if not any(run.verdict == "passing" for run in problem):
        return True
    contrasts = _contrast(problem, totals), _contrast(problem, totals, "unscored")
    return any(_stands_out(contrast, _FAULT_LEVEL) for contrast in contrasts)


def _first_steps(patterns: Sequence[Pattern]) -> dict[Summary, int]:
    """Returns the first step of each run at which it shows one of these patterns."""
    first: dict[Summary, int] = {}
    for pattern in patterns:
        for run, signal in pattern.items():
            first[run] = min(signal.step, first.get(run, signal.step))
    return first


def _share_after(pattern: Pattern, steps: dict[Summary, int]) -> float:
    """Returns the share of a pattern's failing runs that show it only after their given step."""
    failing = [run for run in pattern if run.verdict == "failing"]
    return sum(run in steps and steps[run] < pattern[run].step for run in failing) / len(failing)


def _contrast(pattern: Pattern, totals: Totals, verdict: Verdict = "failing") -> _Contrast:
    """Compares the runs that have this verdict with the passing ones.

    It applies the one-sided Cochran-Mantel-Haenszel test, with each agent as a stratum.
    """
    hits = Counter((run.agent, run.verdict) for run in pattern)
    expected = 0.0
    surplus = 0.0
    variance = 0.0
    for agent in {run.agent for run in pattern}:
        compared = totals[agent, verdict]
        passing = totals[agent, "passing"]
        if not (compared and passing):
            continue
        size = compared + passing
        shown = hits[agent, verdict] + hits[agent, "passing"]
        expected += compared * hits[agent, "passing"] / passing
        surplus += hits[agent, verdict] - shown * compared / size
        variance += compared * passing * shown * (size - shown) / (size**2 * (size - 1))
    p_value = NormalDist().cdf((0.5 - surplus) / sqrt(variance)) if variance else 1.0
    return _Contrast(sum(run.verdict == verdict for run in pattern), expected, p_value)


def _stands_out(contrast: _Contrast, level: float) -> bool:
    return contrast.p_value <= level and contrast.observed >= _MIN_RATIO * contrast.expected


def _covers(one: Pattern, other: Pattern) -> bool:
    failing = [run for run in other if run.verdict == "failing"]
    return sum(run in one for run in failing) >= _OVERLAP * len(failing)


def _group(pattern: Pattern) -> Group:
    def clarity(run: Summary) -> tuple[bool, float]:
        """The clearest example is a failing run in which the pattern outweighs all else."""
        others = (each.weight for each in run.signals if each.title != pattern[run].title)
        return run.verdict == "failing", pattern[run].weight - max(others, default=0)

    verdicts = Counter(run.verdict for run in pattern)
    listed = sorted((run for run in pattern if run.verdict != "passing"), key=clarity, reverse=True)
    signal = pattern[listed[0]]
    return Group(
        title=signal.title,
        kind=signal.kind,
        failing=verdicts["failing"],
        passing=verdicts["passing"],
        unscored=verdicts["unscored"],
        runs=tuple(Example(run.run, pattern[run].step, pattern[run].reason) for run in listed),
        next=shlex.join(["runback", "triage", listed[0].run]),
    )


def _shares_by_agent(runs: Sequence[Summary]) -> dict[object, dict[str, float]]:
    passing: dict[object, list[Summary]] = {run.agent: [] for run in runs}
    for run in runs:
        if run.verdict == "passing":
            passing[run.agent].append(run)
    return {agent: shares_among(some) for agent, some in passing.items()}


def _unexplained(runs: list[Summary], shares: dict[object, dict[str, float]]) -> Group:
    """Gives each run its likeliest suspect, so that there is still a place to start."""
    examples = []
    for run in runs:
        ranked = rank(run, shares[run.agent])
        if ranked:
            examples.append(Example(run.run, ranked[0].step, f"only a suspect: {ranked[0].reason}"))
        else:
            examples.append(Example(run.run, None, "the run has no steps"))
    examples.sort(key=lambda example: example.step is None)
    command = shlex.join(["runback", "triage", examples[0].run])
    title = "Unexplained: failed runs in which triage found no pattern"
    return Group(title, UNEXPLAINED, len(runs), 0, 0, tuple(examples), command)
