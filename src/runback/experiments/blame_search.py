"""Searches for the step that decides a failure, using forks that pass or fail at random.

A fork gets fresh results from some position on. A fork at or before the deciding position replaces
the bad result, and passes at some rate. A later fork keeps the bad result, and passes less often (a
model may still recover) and eventually never.

Plain bisection trusts every result, so one unlucky fork would mislead it for good. Here bisection
is followed only while no two results contradict each other. A position is named only when it holds
nearly all of the posterior probability over such pass-rate curves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import accumulate, pairwise
from math import exp, log
from typing import NamedTuple

_CONFIDENCE = 0.99
_BATCH = 3
"""Repeated samples are asked for together, so that they can run side by side."""
_HOPELESS = 15
"""With this many failures and no pass, the rate is about a fifth at most."""
_NEVER = 0.003
_PLAIN = {0.98: 0.3, 0.75: 0.15, 0.5: 0.15, 0.25: 0.1, 0.1: 0.05}
"""The prior for each rate up to the deciding position, where nothing passes after it."""
_RECOVERING = ((0.98, 0.5), (0.98, 0.25), (0.98, 0.1), (0.75, 0.25), (0.75, 0.1), (0.5, 0.1))
"""Pairs of rates: up to the deciding position, and just after it. They split what is left."""
_NO_GAIN = 1e-3


class Tally(NamedTuple):
    passed: int = 0
    failed: int = 0
    unverifiable: int = 0

    @property
    def judged(self) -> int:
        return self.passed + self.failed

    @property
    def is_blocked(self) -> bool:
        """Whether more forks here would most likely be wasted."""
        return self.unverifiable >= _BATCH * (1 + self.judged)

    def plus(self, other: Tally) -> Tally:
        return Tally(*map(int.__add__, self, other))


class Question(NamedTuple):
    """Asks whether the run passes with other results at `alone`, and from `start` on."""

    start: int | None
    alone: tuple[int, ...] = ()


class Finding(NamedTuple):
    verdict: str
    """`found`, `several`, `reliably_wrong` or `inconclusive`."""
    causes: tuple[int, ...] = ()
    """The positions of the causes. With the verdict `several`, there may be more."""
    is_confirmed: bool = False
    """Whether changing the causes and nothing else is enough."""
    suspects: tuple[int, ...] = ()
    """The likely positions of a cause that was not isolated, the likeliest first."""


Sampler = Callable[[int], Tally]
"""Runs up to that many more forks, and gives the tally of those. It is empty if none are left."""


def search(size: int, ask: Callable[[Question, int], Tally]) -> Finding:
    """Searches the positions below `size`. `ask` acts as a `Sampler` for any question."""
    curve = _Curve(0, size, (), ask)
    if not curve.find_a_pass():
        is_hopeless = curve.tallies.get(0, Tally()).failed >= _HOPELESS
        return Finding("reliably_wrong" if is_hopeless else "inconclusive")
    while True:
        known = curve.alone
        suspects, is_sure = curve.locate()
        if not is_sure:
            return Finding("several" if known else "inconclusive", known, suspects=suspects)
        cause = suspects[0]
        causes = (*known, cause)
        good = curve.tallies[cause]
        bad = curve.tallies.get(cause + 1, Tally())
        is_enough = is_like(good, bad, partial(ask, Question(None, causes)))
        if is_enough:
            return Finding("several" if known else "found", causes, is_confirmed=True)
        if is_enough is None or cause + 1 == size:
            return Finding("several" if known else "inconclusive", known, suspects=(cause,))
        # The forks that changed this cause and every later position are already known to pass.
        curve = _Curve(cause + 1, size, causes, ask)
        curve.tallies[cause + 1] = good


def is_like(good: Tally, bad: Tally, sample: Sampler) -> bool | None:
    """Whether new forks pass as the `good` ones did, and not as the `bad` ones, by Wald's
    sequential test. None if that stays open."""
    # The search chose these forks because they passed, so their rate is taken lower than it looks.
    high = good.passed / (good.judged + 2)
    low = min((bad.passed + 0.1) / (bad.judged + 2), high / 2)
    seen = Tally()
    bound = log(_CONFIDENCE / (1 - _CONFIDENCE))
    while not seen.is_blocked:
        more = sample(_BATCH)
        if not any(more):
            break
        seen = seen.plus(more)
        evidence = _fit(seen, high) - _fit(seen, low)
        # A "no" overrules all that the search saw, so it needs more evidence than a "yes".
        if not -1.5 * bound < evidence < bound:
            return evidence > 0
    return None


class _Curve:
    """The observed pass rate at each position from `first` to just below `size`."""

    def __init__(
        self, first: int, size: int, alone: tuple[int, ...], ask: Callable[[Question, int], Tally]
    ) -> None:
        self.first = first
        self.size = size
        self.alone = alone
        self._ask = ask
        self.tallies: dict[int, Tally] = {}

    def sample(self, position: int, count: int) -> bool:
        more = self._ask(Question(position, self.alone), count)
        if any(more):
            self.tallies[position] = self._at(position).plus(more)
        return any(more)

    def find_a_pass(self) -> bool:
        """Forks until one passes. A long run has many ways to fail, so later starts get a try."""
        later = [(self.size * quarter // 4, _BATCH) for quarter in (2, 3, 1)]
        plan = [(0, 1), (0, 2), (0, _BATCH), *later, *[(0, _BATCH)] * _HOPELESS]
        for position, count in plan:
            tally = self._at(position)
            if tally.is_blocked or tally.failed >= _HOPELESS:
                continue
            if not self.sample(position, count) or self._at(position).passed:
                return bool(self._at(position).passed)
        return False

    def locate(self) -> tuple[tuple[int, ...], bool]:
        """Returns the likeliest positions, and whether the first is certain enough."""
        while True:
            bracket = self._bracket()
            middle = self._open_between(*bracket) if bracket else None
            if bracket and middle is not None:
                if self.sample(middle, 1):
                    continue
                return tuple(range(*bracket)), False
            cuts = self._cuts()
            shares, gains = _weigh(cuts, self.size, self.tallies)
            spans = [range(*ends) for ends in pairwise([*cuts, self.size])]
            ranked = sorted(zip(shares, spans, strict=True), key=lambda e: -e[0] / len(e[1]))
            share, best = ranked[0]
            if share >= _CONFIDENCE and len(best) == 1 and self._at(best[0]).passed:
                return (best[0],), True
            # While no result contradicts the bisection, only positions already tried are repeated.
            allowed = [cut for cut in cuts if not bracket or cut in self.tallies]
            choices = [cut for cut in allowed if not self._at(cut).is_blocked]
            position = max(choices, key=gains.__getitem__, default=None)
            if position is None or gains[position] < _NO_GAIN:
                return _likeliest(ranked), False
            if not self.sample(position, _BATCH if position in self.tallies else 1):
                return _likeliest(ranked), False

    def _at(self, position: int) -> Tally:
        return self.tallies.get(position, Tally())

    def _bracket(self) -> tuple[int, int] | None:
        """Returns the last pass and the first failure, if all passes precede all failures."""
        low = max(position for position, tally in self.tallies.items() if tally.passed)
        failures = (position for position, tally in self.tallies.items() if tally.failed)
        high = min(failures, default=self.size)
        return (low, high) if low < high else None

    def _open_between(self, low: int, high: int) -> int | None:
        inside = (each for each in range(low + 1, high) if not self._at(each).is_blocked)
        return min(inside, key=lambda each: abs(2 * each - low - high), default=None)

    def _cuts(self) -> list[int]:
        """Returns the positions to weigh: those that were tried, and one between each pair."""
        tried = sorted({self.first, *self.tallies})
        return sorted({*tried, *((a + b) // 2 for a, b in pairwise([*tried, self.size]))})


def _likeliest(ranked: Iterable[tuple[float, range]]) -> tuple[int, ...]:
    found: list[int] = []
    covered = 0.0
    for share, span in ranked:
        if covered < 0.95:
            found += span
        covered += share
    return tuple(found)


def _weigh(
    cuts: list[int], size: int, tallies: Mapping[int, Tally]
) -> tuple[list[float], dict[int, float]]:
    """The probability that the deciding position lies in the span from each cut to the next, and
    how much one more fork at each cut would tell about that.

    The positions of a span fit the results equally well, so the cost does not grow with the run.
    """
    count = len(cuts)
    widths = [b - a for a, b in pairwise([*cuts, size])]
    rates = {_NEVER, *_PLAIN, *(rate for pair in _RECOVERING for rate in pair)}
    seen = [tallies.get(cut, Tally()) for cut in cuts]
    fits = {r: [0.0, *accumulate(_fit(tally, r) for tally in seen)] for r in rates}
    each_pair = (1 - sum(_PLAIN.values())) / len(_RECOVERING)

    # A curve passes at `high` up to the cut `last`, at `low` up to the cut `end`, and then never.
    curves = []
    for last in range(count):
        shapes = [(last, high, _NEVER, prior) for high, prior in _PLAIN.items()]
        shapes += [
            (end, high, low, each_pair * widths[end] / (size - cuts[last]))
            for end in range(last, count)
            for high, low in _RECOVERING
        ]
        for end, high, low, prior in shapes:
            fit = fits[high][last + 1] + fits[low][end + 1] - fits[low][last + 1]
            fit += log(prior * widths[last]) - fits[_NEVER][end + 1]
            curves.append((fit, last, end, high, low))

    top = max(curves)[0]
    weights = [exp(curve[0] - top) for curve in curves]
    total = sum(weights)
    shares = [0.0] * count
    steps = [[0.0] * (count + 1) for _ in cuts]
    for weight, (_, last, end, high, low) in zip(weights, curves, strict=True):
        share = weight / total
        shares[last] += share
        steps[last][0] += share * high
        steps[last][last + 1] += share * (low - high)
        steps[last][end + 1] += share * (_NEVER - low)
    passes = [list(accumulate(row)) for row in steps]

    def gain(index: int) -> float:
        joint = [(row[index], share) for row, share in zip(passes, shares, strict=True) if share]
        left = sum(share * _entropy(both / share) for both, share in joint)
        return _entropy(sum(both for both, _ in joint)) - left

    return shares, {cut: gain(index) for index, cut in enumerate(cuts)}


def _fit(tally: Tally, rate: float) -> float:
    """Returns the log-likelihood of the tally at this pass rate."""
    return tally.passed * log(rate) + tally.failed * log(1 - rate)


def _entropy(rate: float) -> float:
    return -rate * log(rate) - (1 - rate) * log(1 - rate) if 0 < rate < 1 else 0.0
