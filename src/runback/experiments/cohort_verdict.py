"""Says what a cohort's forks show against their controls, and what it would take to know more."""

from __future__ import annotations

from typing import NamedTuple

from runback.query import formatting, intervals
from runback.query.intervals import Shift

_VERDICTS = {"higher": "improvement", "lower": "regression"}
_NO_PAIRS = "No run has a verdict both with the change and without it."


class Verdict(NamedTuple):
    """The fields of `Cohort` that have these names."""

    difference: Shift
    verdict: str
    reason: str
    more_runs: int | None = None
    fewest_more_runs: int | None = None


def of_pairs(better: int, worse: int, pairs: int) -> Verdict:
    """Takes how many forks did better and worse than their controls, out of how many."""
    difference = intervals.paired_shift(better, worse, pairs)
    runs = formatting.count(pairs, "run")
    counts = (
        f"The change did better than its control in {better:,} of {runs}, and worse in {worse:,}."
    )
    if difference.verdict in _VERDICTS:
        reason = f"{counts} Chance alone gives such a split less than 5% of the time."
        return Verdict(difference, _VERDICTS[difference.verdict], reason)
    fewest = intervals.fewest_more_pairs(better, worse)
    more = intervals.more_pairs_at_same_rates(better, worse, pairs)
    at_best = f"{formatting.count(fewest, 'more run')} could decide"
    if not pairs:
        reason = _NO_PAIRS
    elif more is None:
        reason = f"{counts} That shows no difference. {at_best}, but only if all went the same way."
    else:
        chance = intervals.paired_p_value(better, worse)
        reason = (
            f"{counts} Chance alone gives such a split {chance:.1%} of the time, and a verdict "
            f"needs under 5%. At these rates, about {formatting.count(more, 'more run')} could "
            f"decide ({fewest:,} at the fewest)."
        )
    return Verdict(difference, "inconclusive", reason, more, fewest)
