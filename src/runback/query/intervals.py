"""Computes 95% confidence intervals for pass rates, and for differences between them."""

from __future__ import annotations

from math import comb, hypot, sqrt

import msgspec

_Z = 1.959964
_LEVEL = 0.05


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
    """Returns the first of two independent rates minus the other, with Newcombe's interval.

    That interval is too narrow for a handful of samples, so a verdict also needs Fisher's test.
    """
    if not (one.of and other.of):
        return Shift(None, -1.0, 1.0, "inconclusive")
    estimate = one.share - other.share
    low = estimate - hypot(one.share - one.low, other.high - other.share)
    high = estimate + hypot(one.high - one.share, other.share - other.low)
    hits = one.count + other.count
    ways = [comb(one.of, n) * comb(other.of, hits - n) for n in range(hits + 1)]
    tail = min(sum(ways[: one.count + 1]), sum(ways[one.count :])) / sum(ways)
    return _shift(estimate, low, high, 2 * tail)


def paired_shift(better: int, worse: int, of: int) -> Shift:
    """Like `shift` for paired samples, with the Agresti-Min interval and McNemar's exact test."""
    if not of:
        return Shift(None, -1.0, 1.0, "inconclusive")
    size = of + 2
    centre = (better - worse) / size
    margin = _Z * sqrt(better + worse + 1 - (better - worse) ** 2 / size) / size
    discordant = better + worse
    tail = sum(comb(discordant, n) for n in range(min(better, worse) + 1)) / 2**discordant
    estimate = (better - worse) / of
    return _shift(
        estimate, min(centre - margin, estimate), max(centre + margin, estimate), 2 * tail
    )


def _shift(estimate: float, low: float, high: float, p_value: float) -> Shift:
    if p_value < _LEVEL and low > 0:
        verdict = "higher"
    elif p_value < _LEVEL and high < 0:
        verdict = "lower"
    else:
        verdict = "inconclusive"
    return Shift(round(estimate, 4), round(max(low, -1), 4), round(min(high, 1), 4), verdict)
