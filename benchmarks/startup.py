"""What importing Runback takes beside its peers, and starting a command beside Python."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from statistics import median

import runback
from benchmarks.targets import Options, Target, apart
from benchmarks.timing import print_table, timed

_IMPORT = """
import resource, time
start = time.perf_counter()
{}
took, pages = time.perf_counter() - start, int(open("/proc/self/statm").read().split()[1])
print([took * 1000, pages * resource.getpagesize() / 1e6])
"""
_DECORATORS = "from runback import agent, effect, step"
_DECORATING = f"{_DECORATORS}; agent(step(print)); effect(print)"
_STATEMENTS = (
    *("import runback", _DECORATORS, _DECORATING),
    *("import dbos", "import langgraph.graph", "import vcr"),
)
_COMMANDS = ("runs", "runs --json", "show last", "diff run0 run1", "inbox")
_PYTHON = "python -c pass"
_RUNS = 10


def _commands(repeat: int) -> dict[str, float]:
    """Returns the milliseconds that each command takes on a small store."""
    look_up = runback.step(name="look_up")(lambda order: {"order": order, "status": "sent"})
    desk = runback.agent(lambda question: [look_up(order) for order in range(5)])
    run = partial(subprocess.run, check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as store:
        for number in range(_RUNS):
            desk.with_options(id=f"run{number}", store=store)("Where are my orders?")
        commands = {_PYTHON: [sys.executable, "-c", "pass"]}
        for words in _COMMANDS:
            start = [sys.executable, "-m", "runback", "--store", store]
            commands[f"runback {words}"] = [*start, *words.split()]
        # The first round indexes the runs, and is left out.
        rounds = [
            {name: timed(run, command) for name, command in commands.items()}
            for _ in range(1 + 3 * repeat)
        ]
    return {name: median(each[name] for each in rounds[1:]) for name in commands}


def targets(options: Options) -> Iterator[Target]:
    samples: dict[str, list[list[float]]] = {statement: [] for statement in _STATEMENTS}
    for _ in range(options.repeat):
        for statement in _STATEMENTS:
            samples[statement].append(apart("-c", _IMPORT.format(statement)))
    found = {name: list(map(median, zip(*runs, strict=True))) for name, runs in samples.items()}
    print_table(("statement", "ms", "resident, MB"), ((name, *got) for name, got in found.items()))
    ratio = found["import dbos"][0] / found[_DECORATORS][0]
    yield Target("`import dbos` / importing the decorators", ratio, at_least=10)
    times = _commands(options.repeat)
    print_table(("command", "ms"), times.items())
    ratio = times["runback runs"] / times[_PYTHON]
    yield Target(f"`runback runs` on a small store / `{_PYTHON}`", ratio, at_most=8)
