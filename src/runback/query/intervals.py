"""Computes 95% confidence intervals for pass rates, and for differences between them.

The usual intervals for a difference are too narrow when few samples differ, so each is widened to
hold the interval of the exact test. The verdict is read from the result, and cannot contradict it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from math import ceil, copysign, exp, hypot, lgamma, log, sqrt

import msgspec

_Z = 1.959964
_LEVEL = 0.05
_NEGLIGIBLE = 1e-10
_LARGEST_LOG_ODDS = 32.0
_BISECTIONS = 28


class Rate(msgspec.Struct, frozen=True):
    count: int
    of: int
    low: float
    high: float

    @property
    def share(self) -> float:
        return self.count / self.of if self.of else 0.0


class Shift(msgspec.Struct, frozen=True):
    """A difference between two rates."""

    estimate: float | None
    low: float
    high: float
    verdict: str
    """`higher`, `lower` or `inconclusive`."""


def rate(count: int, of: int) -> Rate:
    """Returns Wilson's interval, which stays sound at 0, at 1 and for few samples."""
    centre = (count + _Z**2 / 2) / (of + _Z**2)
    spread = count * (of - count) / of if of else 0.0
    margin = _Z * sqrt(spread + _Z**2 / 4) / (of + _Z**2)
    return Rate(count, of, round(max(centre - margin, 0), 4), round(min(centre + margin, 1), 4))


def shift(one: Rate, other: Rate) -> Shift:
    """Returns the first of two independent rates minus the other.

    The interval is Newcombe's, widened to the one that Fisher's exact test gives.
    """
    if not (one.of and other.of):
        return Shift(None, -1.0, 1.0, "inconclusive")
    estimate = one.share - other.share
    low = estimate - hypot(one.share - one.low, other.high - other.share)
    high = estimate + hypot(one.high - one.share, other.share - other.low)
    hits = one.count + other.count
    counts = range(max(hits - other.of, 0), min(hits, one.of) + 1)
    ways = {n: _log_comb(one.of, n) + _log_comb(other.of, hits - n) for n in counts}
    exact = [n / one.of - (hits - n) / other.of for n in _exact_limits(ways, one.count)]
    return _shift(estimate, low, high, *exact)


def paired_shift(better: int, worse: int, of: int) -> Shift:
    """Like `shift` for paired samples, with the Agresti-Min interval and McNemar's exact test."""
    if not of:
        return Shift(None, -1.0, 1.0, "inconclusive")
    size = of + 2
    centre = (better - worse) / size
    discordant = better + worse
    margin = _Z * sqrt(discordant + 1 - (better - worse) ** 2 / size) / size
    ways = {n: _log_comb(discordant, n) for n in range(discordant + 1)}
    exact = [(2 * n - discordant) / of for n in _exact_limits(ways, better)]
    return _shift((better - worse) / of, centre - margin, centre + margin, *exact)


def paired_p_value(better: int, worse: int) -> float:
    """Returns how often chance alone splits the pairs that differ at least this unevenly."""
    discordant = better + worse
    tail = 0.0
    for count in range(min(better, worse), -1, -1):
        term = exp(_log_comb(discordant, count) - discordant * log(2))
        tail += term
        if term <= tail * _NEGLIGIBLE:
            break
    return min(2 * tail, 1.0)


def more_pairs_at_same_rates(better: int, worse: int, of: int) -> int | None:
    """Estimates how many more pairs would give a verdict. With a tie, no number would."""
    if better == worse:
        return None
    seen = discordant = better + worse
    fewer = min(better, worse)
    while paired_p_value(discordant - fewer, fewer) >= _LEVEL:
        discordant += max(discordant // 100, 1)
        fewer = ceil(min(better, worse) * discordant / seen)
    return ceil(of * (discordant - seen) / seen)


def fewest_more_pairs(better: int, worse: int) -> int:
    """Returns how many more pairs would give a verdict, if all of them favoured the leader."""
    fewer, more = sorted((better, worse))
    return next(n for n in itertools.count() if paired_p_value(more + n, fewer) < _LEVEL)


def _log_comb(total: int, chosen: int) -> float:
    return lgamma(total + 1) - lgamma(chosen + 1) - lgamma(total - chosen + 1)


def _exact_limits(ways: Mapping[int, float], observed: int) -> tuple[float, float]:
    """Returns the lowest and highest expected count that an exact test does not reject.

    `ways` holds the logarithm of the number of ways in which each count can arise.
    """
    mirrored = {-count: weight for count, weight in ways.items()}
    return _lower_limit(ways, observed), -_lower_limit(mirrored, -observed)


def _lower_limit(ways: Mapping[int, float], observed: int) -> float:
    """Bisects for the log odds ratio at which the observed count is just too high for chance."""
    if observed == min(ways):
        return observed
    low, high = -_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        tail = sum(chance for count, chance in _chances(ways, middle) if count >= observed)
        if tail < _LEVEL / 2 - _NEGLIGIBLE:
            low = middle
        else:
            high = middle
    return sum(count * chance for count, chance in _chances(ways, low))


def _chances(ways: Mapping[int, float], log_odds: float) -> Iterator[tuple[int, float]]:
    logs = [weight + log_odds * count for count, weight in ways.items()]
    largest = max(logs)
    weights = [exp(each - largest) for each in logs]
    total = sum(weights)
    return zip(ways, [weight / total for weight in weights], strict=True)


def _shift(estimate: float, *limits: float) -> Shift:
    low = _rounded(max(min(estimate, *limits), -1))
    high = _rounded(min(max(estimate, *limits), 1))
    if low > 0:
        verdict = "higher"
    elif high < 0:
        verdict = "lower"
    else:
        verdict = "inconclusive"
    return Shift(_rounded(estimate), low, high, verdict)


def _rounded(value: float) -> float:
    """Keeps the sign of a small value, because the verdict depends on it."""
    if abs(value) < _NEGLIGIBLE:
        return 0.0
    return round(value, 4) or copysign(0.0001, value)
