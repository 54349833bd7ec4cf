"""What a few samples do and do not show. Every interval is for 95%."""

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
    """Wilson's interval, which stays sound at 0, at 1 and for few samples."""
    centre = (count + _Z**2 / 2) / (of + _Z**2)
    spread = count * (of - count) / of if of else 0.0
    margin = _Z * sqrt(spread + _Z**2 / 4) / (of + _Z**2)
    return Rate(count, of, round(max(centre - margin, 0), 4), round(min(centre + margin, 1), 4))


def shift(one: Rate, other: Rate) -> Shift:
    """How far the first of two independent arms lies above the other, by Newcombe's interval. That
    is too bold for a handful of samples, so Fisher's exact test has to agree."""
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
    """For pairs, by the interval of Agresti and Min, and McNemar's exact test."""
    if not of:
        return Shift(None, -1.0, 1.0, "inconclusive")
    centre, size = (better - worse) / (of + 2), of + 2
    margin = _Z * sqrt(better + worse + 1 - (better - worse) ** 2 / size) / size
    unlike = better + worse
    tail = sum(comb(unlike, n) for n in range(min(better, worse) + 1)) / 2**unlike
    estimate = (better - worse) / of
    return _shift(
        estimate, min(centre - margin, estimate), max(centre + margin, estimate), 2 * tail
    )


def _shift(estimate: float, low: float, high: float, chance: float) -> Shift:
    is_clear = chance < _LEVEL and (low > 0 or high < 0)
    verdict = "inconclusive" if not is_clear else "higher" if low > 0 else "lower"
    return Shift(round(estimate, 4), round(max(low, -1), 4), round(min(high, 1), 4), verdict)
