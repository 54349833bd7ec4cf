import random
from math import comb

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from runback.experiments.cohort_verdict import of_pairs
from runback.query import formatting
from runback.query.intervals import paired_shift, rate, shift


def test_rates_have_wilsons_published_intervals():
    found = [(r.low, r.high) for r in (rate(81, 263), rate(0, 20), rate(1, 29), rate(0, 0))]
    assert found == [(0.2553, 0.3662), (0, 0.1611), (0.0061, 0.1718), (0, 1)]


def test_a_shift_holds_newcombes_published_interval_and_little_more():
    found = shift(rate(56, 70), rate(48, 80))
    assert 0.03 < found.low <= 0.0524 and 0.3339 <= found.high < 0.35
    assert (found.verdict, shift(rate(48, 80), rate(56, 70)).verdict) == ("higher", "lower")


@pytest.mark.parametrize("size", [3, 10, 40, 100])
@pytest.mark.parametrize("chance", [0.1, 0.5])
def test_arms_that_are_alike_are_seldom_told_apart(size, chance):
    seeded, alarms = random.Random(size), [0, 0]
    for _ in range(200):
        pairs = [(seeded.random() < chance, seeded.random() < chance) for _ in range(size)]
        paired = paired_shift(pairs.count((True, False)), pairs.count((False, True)), size)
        apart = shift(*(rate(sum(arm), size) for arm in zip(*pairs, strict=True)))
        alarms[0] += paired.verdict == "higher"
        alarms[1] += apart.verdict == "higher"
    assert max(alarms) <= 0.05 * 200


def test_pairs_that_lean_one_way_are_told_apart():
    verdicts = [paired_shift(*counts, 50).verdict for counts in ((12, 1), (1, 12), (7, 5))]
    assert verdicts == ["higher", "lower", "inconclusive"]


def exact_verdict(ways, observed):
    if 40 * sum(ways[observed:]) < sum(ways):
        return "higher"
    return "lower" if 40 * sum(ways[: observed + 1]) < sum(ways) else "inconclusive"


def require_agreement(found, verdict):
    assert found.verdict == verdict
    assert (found.low > 0, found.high < 0) == (verdict == "higher", verdict == "lower")
    assert found.low <= found.estimate <= found.high
    assert (float(formatting.points(found.low)) > 0) == (verdict == "higher")


@given(st.integers(0, 80), st.integers(0, 80), st.sampled_from([1, 10, 1000, 100_000]))
@example(8, 2, 0)
@example(5, 0, 0)
@example(6, 0, 100_000)
def test_a_paired_interval_agrees_with_mcnemars_exact_test(better, worse, same):
    ways = [comb(better + worse, n) for n in range(better + worse + 1)]
    found = paired_shift(better, worse, better + worse + same)
    require_agreement(found, exact_verdict(ways, better))


@given(st.integers(0, 40), st.integers(0, 40), st.integers(0, 40), st.integers(0, 40))
@example(3, 0, 0, 3)
def test_an_independent_interval_agrees_with_fishers_exact_test(a, b, c, d):
    if a + b and c + d:
        ways = [comb(a + b, n) * comb(c + d, a + c - n) for n in range(a + c + 1)]
        require_agreement(shift(rate(a, a + b), rate(c, c + d)), exact_verdict(ways, a))


@given(st.integers(0, 12), st.integers(0, 12), st.integers(0, 30))
def test_the_runs_that_could_decide_do_decide(more, fewer, same):
    more, fewer = max(more, fewer), min(more, fewer)
    pairs = more + fewer + same
    found = of_pairs(more, fewer, pairs)
    if found.verdict != "inconclusive":
        assert (found.more_runs, found.fewest_more_runs) == (None, None)
        return
    added = found.fewest_more_runs
    assert of_pairs(more + added, fewer, pairs + added).verdict == "improvement"
    assert of_pairs(more + added - 1, fewer, pairs + added).verdict == "inconclusive"
    assert (found.more_runs is None) == (more == fewer)
    assert found.more_runs is None or found.more_runs >= added
