"""Decides whether a change goes beyond the model's own noise, and where to draw more samples.

Each pair of a fork and its control scores 1 if the fork strayed further from the recording, -1 if
the control did, and 0 otherwise. For a harmless change, 1 and -1 are equally likely in every run.
The evidence against that is a likelihood ratio, averaged over three kinds of regression: one that
breaks a single run, one that breaks a quarter of them, and one that makes all a little worse.

For a harmless change this ratio is a martingale that starts at 1. By Ville's inequality it ever
reaches `1 / LEVEL` with a probability of at most `LEVEL`, however often it is looked at and
whichever runs are sampled next.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

LEVEL = 0.025
"""The most often that a harmless change fails: one side of a 95% interval."""
MAX_SAMPLES = 20
_SUSPICIOUS = 3.0
"""With this much evidence, a change does not pass."""
_SAMPLES_IF_SUSPICIOUS = 6
_SAMPLES_IF_TIED = 4
_STRONG = 0.9
_WEAK = 0.3
"""The mean score of the pairs that are not tied, in a broken run and in a slightly worse one."""
_MAX_LOG = 700.0


class Tally(NamedTuple):
    """The samples of one run."""

    drawn: int = 0
    pairs: int = 0
    """The samples in which both forks could be judged."""
    differing: int = 0
    """The pairs whose fork under the new code differs from the recording."""
    worse: int = 0
    better: int = 0

    @property
    def is_suspect(self) -> bool:
        """Whether the run keeps differing, and its control has not shown that to be usual."""
        keeps_differing = 3 * self.differing > 2 * self.pairs
        return keeps_differing and (self.worse > self.better or self.pairs < _SAMPLES_IF_TIED)


def evidence(tallies: Mapping[str, Tally]) -> float:
    """Returns how much likelier the pairs are under a regression than under a harmless change."""
    if not tallies:
        return 1.0
    regressions = ((1 / len(tallies), _STRONG), (0.25, _STRONG), (1.0, _WEAK))
    ratios = []
    for share, strength in regressions:
        logarithm = 0.0
        for tally in tallies.values():
            if_affected = (1 + strength) ** tally.worse * (1 - strength) ** tally.better
            logarithm += math.log(1 - share + share * if_affected)
        ratios.append(math.exp(min(logarithm, _MAX_LOG)))
    return sum(ratios) / len(ratios)


def verdict_of(tallies: Mapping[str, Tally]) -> str:
    """Returns `pass`, `fail` or `inconclusive` for the samples so far."""
    found = evidence(tallies)
    if found >= 1 / LEVEL:
        return "fail"
    if found >= _SUSPICIOUS or any(tally.is_suspect for tally in tallies.values()):
        return "inconclusive"
    return "pass"


def runs_to_sample(tallies: Mapping[str, Tally]) -> list[str]:
    """Returns the runs in which one more sample could help to decide."""
    if verdict_of(tallies) != "inconclusive":
        return []
    suspects = [
        run for run, each in tallies.items() if each.is_suspect and each.drawn < MAX_SAMPLES
    ]
    if suspects or evidence(tallies) < _SUSPICIOUS:
        return suspects
    return [
        run for run, each in tallies.items() if each.pairs and each.drawn < _SAMPLES_IF_SUSPICIOUS
    ]
