import random

import pytest

from runback.query.intervals import paired_shift, rate, shift


def test_rates_have_wilsons_published_intervals():
    found = [(r.low, r.high) for r in (rate(81, 263), rate(0, 20), rate(1, 29), rate(0, 0))]
    assert found == [(0.2553, 0.3662), (0, 0.1611), (0.0061, 0.1718), (0, 1)]


def test_a_shift_has_newcombes_published_interval():
    found = shift(rate(56, 70), rate(48, 80))
    assert (found.low, found.high) == pytest.approx((0.0524, 0.3339), abs=2e-4)
    assert (found.verdict, shift(rate(48, 80), rate(56, 70)).verdict) == ("higher", "lower")


@pytest.mark.parametrize("size", [3, 10, 40, 200])
@pytest.mark.parametrize("chance", [0.1, 0.5])
def test_arms_that_are_alike_are_seldom_told_apart(size, chance):
    seeded, alarms = random.Random(size), [0, 0]
    for _ in range(600):
        pairs = [(seeded.random() < chance, seeded.random() < chance) for _ in range(size)]
        paired = paired_shift(pairs.count((True, False)), pairs.count((False, True)), size)
        apart = shift(*(rate(sum(arm), size) for arm in zip(*pairs, strict=True)))
        alarms[0] += paired.verdict == "higher"
        alarms[1] += apart.verdict == "higher"
    assert max(alarms) <= 0.05 * 600


def test_pairs_that_lean_one_way_are_told_apart():
    verdicts = [paired_shift(*counts, 50).verdict for counts in ((12, 1), (1, 12), (7, 5))]
    assert verdicts == ["higher", "lower", "inconclusive"]
