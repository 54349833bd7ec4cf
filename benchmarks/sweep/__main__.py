"""Sweeps pairs of buggy and fixed agents: python -m benchmarks.sweep [PAIR...]"""

from __future__ import annotations

import argparse
import pkgutil
import random
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from benchmarks.sweep import pairs
from benchmarks.sweep.trial import Trial, try_pair
from benchmarks.timing import print_table

NAMES = [module.name for module in pkgutil.iter_modules(pairs.__path__)]
RANDOM_ROUNDS = 1000


class Search(NamedTuple):
    """How soon the bug shows, in the sweep's order and with faults drawn at random."""

    forks: int
    first: int | None
    random_first: float | None
    """The median number of draws until the bug shows, with no limit."""
    random_share: float
    """How often the bug shows within as many draws as the sweep made forks."""


def compare_with_random(trial: Trial) -> Search:
    """Draws from the sweep's own forks, with replacement, and reuses what each of them showed."""
    sweep = trial.buggy
    showing = {
        case["fork"]
        for finding in sweep["findings"]
        if finding["kind"] == trial.kind
        for case in (finding, *finding["also"])
    }
    if not showing:
        return Search(sweep["forks"], None, None, 0)
    cases = [case for case in (*sweep["covered"], *sweep["not_covered"]) if case["fork"]]
    cases.sort(key=lambda case: (case["fault"].endswith(":persistent"), case["step"]))
    shows = [case["fork"] in showing for case in cases]
    generator = random.Random(0)
    needed = []
    for _ in range(RANDOM_ROUNDS):
        draws = 1
        while not generator.choice(shows):
            draws += 1
        needed.append(draws)
    share = sum(draws <= sweep["forks"] for draws in needed) / RANDOM_ROUNDS
    return Search(sweep["forks"], shows.index(True) + 1, statistics.median(needed), share)


def report(trials: list[Trial]) -> None:
    searches = [compare_with_random(trial) for trial in trials]
    rows = []
    for trial, search in zip(trials, searches, strict=True):
        bug = "found" if trial.is_found else "MISSED"
        twin = "ACCUSED" if trial.is_twin_accused else "not accused"
        counts = len(trial.fixed["not_covered"]), search.forks, search.first, search.random_first
        cells = ["-" if count is None else f"{count:g}" for count in counts]
        rows.append((trial.name, trial.kind, bug, twin, *cells, f"{search.random_share:.0%}"))
    headings = "pair", "kind", "bug", "twin", "twin's cases not covered", "forks", "until found"
    print_table((*headings, "at random", "found at random"), rows)

    print(f"Bugs found: {sum(trial.is_found for trial in trials)} of {len(trials)}")
    print(f"Twins accused: {sum(trial.is_twin_accused for trial in trials)}")
    print(f"Twins' cases not covered: {sum(len(trial.fixed['not_covered']) for trial in trials)}")
    print(f"Forks of the buggy agents: {sum(search.forks for search in searches)}")
    print(f"Bugs found at random, on average: {sum(each.random_share for each in searches):.1f}")
    found = [search for search in searches if search.first]
    if found:
        in_order = statistics.median(search.first for search in found)
        at_random = statistics.median(search.random_first for search in found)
        print(f"Median forks until a bug shows: {in_order:g}, and at random {at_random:g}")
    print("No sweep reached a service or changed a file.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="PAIR")
    names = parser.parse_args().names
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no pair {min(unknown)}. The pairs are: {', '.join(NAMES)}")
    with ProcessPoolExecutor(2, max_tasks_per_child=1) as pool:
        report(list(pool.map(try_pair, names)))


if __name__ == "__main__":
    main()
