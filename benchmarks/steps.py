"""Recording and replaying a conversation, beside the peers: time for a step, and disk."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from benchmarks import load as loads
from benchmarks.systems import SYSTEMS, Figures
from benchmarks.targets import Options, Target, apart
from benchmarks.timing import print_table

SHORT, LONG = 200, 1000
_PEERS = ("LangGraph", "LangGraph, DeltaChannel", "DBOS, WAL")
_SLOW_PEERS = ("vcrpy",)
_QUADRATIC = ("LangGraph", "vcrpy")
"""At 1,000 turns each of these takes minutes, and gigabytes of disk."""


class Case(NamedTuple):
    system: str
    shape: str
    turns: int


def _cases(options: Options) -> list[Case]:
    systems = [name for name in SYSTEMS if options.all or name not in _SLOW_PEERS]
    cases = [Case(name, loads.WHOLE, SHORT) for name in systems]
    cases += [Case("Runback", shape, LONG) for shape in loads.SHAPES]
    if options.all:
        others = [name for name in systems if name not in ("Runback", *_QUADRATIC)]
        cases += [Case(name, loads.WHOLE, LONG) for name in others]
    return cases


def measure(options: Options) -> dict[Case, Figures]:
    """Returns the medians of each case. The cases take turns, so that they share any noise."""
    samples = defaultdict(list)
    for _ in range(options.repeat):
        for case in _cases(options):
            samples[case].append(apart("-m", "benchmarks.systems", *case, options.load))
    return {
        case: {name: median(run[name] for run in runs) for name in runs[0]}
        for case, runs in samples.items()
    }


def _row(case: Case, figures: Figures) -> tuple[object, ...]:
    name = case.system if case.shape == loads.WHOLE else f"{case.system}, {case.shape}"
    sizes = [figures[part] / 1e6 if part in figures else None for part in ("disk", "index")]
    return name, case.turns, figures["step"], *sizes, figures.get("back")


def targets(options: Options) -> Iterator[Target]:
    found = measure(options)
    print_table(
        ("system", "turns", "ms a step", "disk, MB", "search index, MB", "back to the end, ms"),
        (_row(case, figures) for case, figures in found.items()),
    )
    short, long = (found[Case("Runback", loads.WHOLE, turns)] for turns in (SHORT, LONG))
    best = min(found[Case(peer, loads.WHOLE, SHORT)]["step"] for peer in _PEERS)
    yield Target("a recorded step: best peer / Runback", best / short["step"], at_least=4)
    yield Target("a step at 1,000 turns / at 200", long["step"] / short["step"], at_most=1.3)

    unique = loads.given(options.load, LONG).unique_bytes
    shapes = [found[Case("Runback", shape, LONG)] for shape in loads.SHAPES]
    worst = max(shapes, key=lambda figures: figures["disk"])
    empty, index = worst["empty"] / unique, worst["index"] / unique
    what = f"disk / unique content, worst shape (empty tables {empty:.2f}; index {index:.2f} more)"
    yield Target(what, worst["disk"] / unique, at_most=0.35)

    recovery = found[Case("DBOS, WAL", loads.WHOLE, SHORT)]["back"]
    yield Target("DBOS's recovery / a checked replay", recovery / short["back"], at_least=10)
