"""The sequential test, on simulated pairs."""

import random
from collections import Counter

import pytest

from runback.experiments.gate.evidence import Tally, runs_to_sample, verdict_of

SLIP = 54 / 168


def verdicts(rates, control=SLIP, trials=200):
    """`rates` says how often each run differs under the change."""
    chance, found = random.Random(0), Counter()
    for _ in range(trials):
        tallies = dict.fromkeys(range(len(rates)), Tally())
        runs = list(tallies)
        while runs:
            for run in runs:
                new, old = chance.random() < rates[run], chance.random() < control
                sample = 1, 1, new, new > old, new < old
                tallies[run] = Tally(*map(sum, zip(tallies[run], sample, strict=True)))
            runs = runs_to_sample(tallies)
        found[verdict_of(tallies)] += 1 / trials
    return found


@pytest.mark.parametrize("runs", [1, 5, 40])
def test_a_harmless_change_seldom_fails(runs):
    found = verdicts([SLIP] * runs)
    assert found["fail"] <= 0.025
    assert found["pass"] >= 0.9


def test_a_regression_in_a_quarter_of_the_runs_is_caught():
    assert verdicts([1] * 10 + [SLIP] * 30)["fail"] >= 0.99


def test_one_broken_run_among_steady_ones_is_caught():
    assert verdicts([1] + [0] * 39, control=0, trials=1) == {"fail": 1}
