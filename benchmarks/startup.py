"""What importing Runback takes, beside its peers."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from benchmarks.targets import Options, Target, apart
from benchmarks.timing import print_table

_IMPORT = """
import resource, time
start = time.perf_counter()
{}
took, pages = time.perf_counter() - start, int(open("/proc/self/statm").read().split()[1])
print([took * 1000, pages * resource.getpagesize() / 1e6])
"""
_DECORATORS = "from runback import agent, effect, step"
_STATEMENTS = ("import runback", _DECORATORS, "import dbos", "import langgraph.graph", "import vcr")


def targets(options: Options) -> Iterator[Target]:
    samples: dict[str, list[list[float]]] = {statement: [] for statement in _STATEMENTS}
    for _ in range(options.repeat):
        for statement in _STATEMENTS:
            samples[statement].append(apart("-c", _IMPORT.format(statement)))
    found = {name: list(map(median, zip(*runs, strict=True))) for name, runs in samples.items()}
    print_table(("statement", "ms", "resident, MB"), ((name, *got) for name, got in found.items()))
    ratio = found["import dbos"][0] / found[_DECORATORS][0]
    yield Target("`import dbos` / importing the decorators", ratio, at_least=10)
