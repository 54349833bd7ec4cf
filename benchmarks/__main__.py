"""Runback beside its peers, and against each of its targets: python -m benchmarks"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks import load as loads
from benchmarks.systems import SYSTEMS, Figures
from benchmarks.timing import print_table

WHOLE, SHORT, LONG = "whole conversation", 200, 1000
PEERS = ("LangGraph", "LangGraph, DeltaChannel", "DBOS, WAL", "vcrpy")
QUADRATIC = ("LangGraph", "vcrpy")
"""At 1,000 turns each of these takes minutes, and gigabytes of disk."""

_IMPORT = """
import resource, time
start = time.perf_counter()
{}
took, pages = time.perf_counter() - start, int(open("/proc/self/statm").read().split()[1])
print([took * 1000, pages * resource.getpagesize() / 1e6])
"""


class Target(NamedTuple):
    what: str
    ratio: float
    bound: float
    is_a_floor: bool = False

    @property
    def row(self) -> tuple[object, ...]:
        is_met = self.ratio >= self.bound if self.is_a_floor else self.ratio <= self.bound
        wanted = f"at {'least' if self.is_a_floor else 'most'} {self.bound:g}"
        return self.what, self.ratio, wanted, "met" if is_met else "**missed**"


def apart(*words: object) -> Any:
    return json.loads(subprocess.check_output([sys.executable, *map(str, words)]))


def journals(given: argparse.Namespace) -> Iterator[Target]:
    cases = [(name, WHOLE, turns) for turns in (SHORT, LONG) for name in SYSTEMS]
    cases = [case for case in cases if given.all or case[2] == SHORT or case[0] not in QUADRATIC]
    cases += [("Runback", shape, LONG) for shape in loads.SHAPES if shape != WHOLE]
    samples = defaultdict(list)
    for _ in range(given.repeat):
        for case in cases:
            samples[case].append(apart("-m", "benchmarks.systems", *case, given.load))
    of: dict[Any, Figures] = {
        case: {key: median(run[key] for run in runs) for key in runs[0]}
        for case, runs in samples.items()
    }
    print_table(
        (
            "system",
            "turns",
            "ms a step",
            "disk, MB",
            "back to the end, ms",
            "fork at the middle, ms",
        ),
        (
            (name if shape == WHOLE else f"{name}, {shape}", turns, got["step"], *_rest(got))
            for (name, shape, turns), got in of.items()
        ),
    )

    def best(key: str, turns: int = SHORT) -> float:
        return min(of[c][key] for c in of if c[0] in PEERS and c[2] == turns and key in of[c])

    short, long = of["Runback", WHOLE, SHORT], of["Runback", WHOLE, LONG]
    yield Target("a step: best peer / Runback", best("step") / short["step"], 3, True)
    bare = of["bare SQLite commit", WHOLE, SHORT]["step"]
    yield Target("a step / the bare commit", short["step"] / bare, 2)
    yield Target("a step at 1,000 turns / at 200", long["step"] / short["step"], 1.5)
    disk = max(of["Runback", shape, LONG]["disk"] for shape in loads.SHAPES)
    unique = loads.given(given.load, LONG).unique_bytes
    yield Target("disk / unique content, worst shape", disk / unique, 0.45)
    yield Target("disk: best peer / Runback", best("disk", LONG) / disk, 5, True)
    recovery = of["DBOS, WAL", WHOLE, SHORT]["back"]
    yield Target("DBOS's recovery / a checked replay", recovery / short["back"], 10, True)
    yield Target("a fork: best peer / Runback", best("fork") / short["fork"], 2, True)


def _rest(figures: Figures) -> tuple[float | None, ...]:
    return figures.get("disk", 0) / 1e6 or None, figures.get("back"), figures.get("fork")


def imports(given: argparse.Namespace) -> Iterator[Target]:
    modules = [f"import {name}" for name in ("runback", "dbos", "langgraph.graph", "vcr")]
    modules.insert(1, in_use := "from runback import agent, effect, step")
    runs = [
        [apart("-c", _IMPORT.format(name)) for name in modules] for _ in range(given.repeat * 3)
    ]
    of = {
        name: [median(run[place][column] for run in runs) for column in (0, 1)]
        for place, name in enumerate(modules)
    }
    print_table(("statement", "ms", "resident, MB"), ((name, *got) for name, got in of.items()))
    peer = of["import dbos"][0]
    yield Target("`import dbos` / `import runback`", peer / of["import runback"][0], 5, True)
    yield Target("the same, with the decorators loaded", peer / of[in_use][0], 5, True)
    yield Target("resident MB, with the decorators loaded", of[in_use][1], 40)


def sdk(given: argparse.Namespace) -> Iterator[Target]:
    ways = "plain", "recorded"
    runs = [
        [apart("-m", "benchmarks.sdk", way, SHORT, given.load) for way in ways]
        for _ in range(given.repeat)
    ]
    plain, recorded = map(median, zip(*runs, strict=True))
    print_table(
        ("OpenAI SDK, ms a call", "unrecorded", "recorded"), [("200 turns", plain, recorded)]
    )
    yield Target("an SDK call: recorded / unrecorded", recorded / plain, 1.15)


def snapshots(given: argparse.Namespace) -> Iterator[Target]:
    from benchmarks import workspace

    rows = []
    for per_folder in (10, 50):
        with tempfile.TemporaryDirectory() as folder:
            cases = workspace.measure(Path(folder), given.files, per_folder, 41)
        rows += [(case, per_folder, ms["runback"], ms["git"]) for case, ms in cases.items()]
    print_table((f"{given.files:,} files", "files a folder", "Runback, ms", "git, ms"), rows)
    worst = max(ours / git for case, _, ours, git in rows if case == "one file changed")
    yield Target("a snapshot, one file changed / git, worse layout", worst, 1)


def lists(given: argparse.Namespace) -> Iterator[Target]:
    from benchmarks import listing

    found = listing.measure((1000, 100_000))
    print_table(
        ("ms, with", "1,000 runs", "100,000 runs"), ((view, *ms) for view, ms in found.items())
    )
    yield Target("100,000 runs / 1,000, worst view", max(b / a for a, b in found.values()), 2)


def cohorts(given: argparse.Namespace) -> Iterator[Target]:
    from benchmarks import cohort

    found = cohort.measure(200, os.cpu_count() or 1)
    print_table(("200 forks", "cold, s", "warm, s"), ((name, *s) for name, s in found.items()))
    yield Target("200 forks: cold / warm", found["clock"][0] / found["clock"][1], 5, True)


def growth(given: argparse.Namespace) -> Iterator[Target]:
    """Each job at its usual size, and at ten times that."""
    from benchmarks import traces, workspace

    usual, large = (apart("-m", "benchmarks.long_runs", turns) for turns in (LONG, LONG * 10))
    jobs = {
        ("turns", "1,000", "10,000"): {name: (usual[name], large[name]) for name in usual},
        ("files", "5,000", "50,000"): workspace.growth((5000, 50_000)),
        ("a trace file", "20 MB", "200 MB"): traces.measure((20, 200)),
    }
    for headings, found in jobs.items():
        print_table((*headings, "growth"), ((n, a, b, b / a) for n, (a, b) in found.items()))
        worst = max(b / a for a, b in found.values())
        yield Target(f"{headings[0]}, ten times the size: worst growth", worst, 10)
    held = large["held by recording, MB"] / large["the conversation, MB"]
    yield Target("memory held at 10,000 turns / the conversation", held, 3)


_PARTS = journals, imports, sdk, snapshots, lists, cohorts, growth
PARTS = {part.__name__: part for part in _PARTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--load", default="", help="a JSON file with opening, model and tool")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--files", type=int, default=5000)
    parser.add_argument("--all", action="store_true", help=f"{QUADRATIC} at 1,000 turns too")
    given = parser.parse_args()
    os.environ.update(NO_PROXY="*", LANGSMITH_TRACING="false", OTEL_SDK_DISABLED="true")
    targets = [target.row for name in given.only for target in PARTS[name](given)]
    print_table(("target", "measured", "wanted", "result"), targets)


main()
