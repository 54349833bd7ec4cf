import itertools
import math
import random
from collections import Counter
from functools import partial

import pytest

from runback.experiments.blame_search import Tally, is_like, search


class Oracle:
    """`chance(changed)` is how likely a fork is to pass, or None if it cannot be judged."""

    def __init__(self, size, chance, seed=0, limit=120):
        self.size, self.chance, self.left = size, chance, limit
        self.random, self.positions = random.Random(seed), set()
        self.finding = search(size, self.ask)

    def ask(self, question, count):
        count = min(count, self.left)
        self.left -= count
        changed = set(question.alone)
        if question.start is not None:
            changed.update(range(question.start, self.size))
            self.positions.add(question)
        if (chance := self.chance(changed)) is None:
            return Tally(unverifiable=count)
        passed = sum(self.random.random() < chance for _ in range(count))
        return Tally(passed, count - passed)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 16, 33, 1000])
def test_a_deterministic_fault_is_found_within_the_bound(size):
    for fault in {*range(0, size, 1 + size // 40), size - 1}:
        oracle = Oracle(size, lambda changed, fault=fault: fault in changed)
        assert oracle.finding == ("found", (fault,), True, ())
        assert len(oracle.positions) <= math.log2(size) + 2


def test_intermittent_faults_are_found_and_another_step_is_hardly_ever_named():
    def repeated(fault, changed):
        return 0.5 * (fault in changed)

    def recovered_from(fault, changed):
        return 1 if fault in changed else 0.5 * (19 in changed)

    def among_slips(fault, changed):
        return (fault in changed) * 0.96 ** (20 - min(changed))

    results = Counter()
    for chance, seed in itertools.product((repeated, recovered_from, among_slips), range(20)):
        found = Oracle(20, partial(chance, fault := seed % 19), seed).finding
        is_right = (found.verdict, found.causes) == ("found", (fault,))
        results["right" if is_right else "wrong" if found.causes else "open"] += 1
    assert results["right"] >= 0.9 * results.total()
    assert results["wrong"] <= 0.05 * results.total()


def test_noise_costs_more_samples_and_certainty_does_not():
    sure, noisy = (Oracle(20, lambda changed, p=p: p * (7 in changed)) for p in (1, 0.5))
    assert sure.left >= 100 > noisy.left


@pytest.mark.parametrize("faults", [(3, 12), (0, 1), (18, 19), (2, 9, 15)])
def test_causes_that_all_have_to_go_are_all_named(faults):
    finding = Oracle(20, lambda changed: changed.issuperset(faults)).finding
    assert finding == ("several", faults, True, ())


def test_of_two_ways_to_mend_a_run_the_later_is_named():
    assert Oracle(20, lambda changed: bool(changed & {3, 12})).finding.causes == (12,)


def test_a_run_that_never_passes_is_reliably_wrong_only_on_enough_evidence():
    assert Oracle(20, lambda changed: 0).finding.verdict == "reliably_wrong"
    assert Oracle(20, lambda changed: 0, limit=10).finding.verdict == "inconclusive"
    assert Oracle(20, lambda changed: None).finding.verdict == "inconclusive"


def test_no_step_is_named_when_the_samples_run_out():
    needed = 120 - Oracle(20, lambda changed: 7 in changed).left
    for limit in range(1, needed - 3):
        finding = Oracle(20, lambda changed: 7 in changed, limit=limit).finding
        assert (finding.verdict, finding.causes) == ("inconclusive", ())
        assert 7 in finding.suspects


def test_a_position_that_cannot_be_judged_is_gone_around_or_leaves_suspects():
    def blind_at(position):
        return lambda changed: None if min(changed) == position else 7 in changed

    assert Oracle(20, blind_at(10)).finding.causes == (7,)
    finding = Oracle(20, blind_at(8)).finding
    assert (finding.verdict, sorted(finding.suspects)) == ("inconclusive", [7, 8])


@pytest.mark.parametrize(
    ("tally", "expected"),
    [(Tally(3, 0), True), (Tally(0, 3), False), (Tally(0, 0, 3), None), (Tally(), None)],
)
def test_new_forks_are_told_apart_by_how_often_they_pass(tally, expected):
    assert is_like(Tally(7, 0), Tally(0, 4), lambda count: tally) is expected
