"""A cohort of different runs, each forked once: warm starts against cold ones."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks import agents
from benchmarks.targets import Options, Target
from benchmarks.timing import print_table
from runback.core.log.recording import Recording
from runback.experiments.executors import Executor, SingleForkExecutor, open_executor
from runback.experiments.runner import ExperimentRunner, ForkOptions
from runback.runtime.base.specs import new_id

RUNS = 200
_COLD_RUNS_PER_JOB = 2
"""Cold starts share nothing, so a few of them show what all would take."""


class Seconds(NamedTuple):
    clock: float
    processor: float
    """This includes every process that was started."""


def _now() -> Seconds:
    times = os.times()
    return Seconds(times.elapsed, sum(times[:4]))


def _fork_all(executor: Executor, store: str, recordings: list[Recording]) -> None:
    runner = ExperimentRunner(ForkOptions(store), executor, None)

    def fork(parent: Recording) -> None:
        made = runner.fork(parent, agents.other_orders(parent), new_id())
        assert made.status == "ok", made

    list(runner.map(fork, recordings))


def measure(framework: str, runs: int, repeat: int) -> tuple[Seconds, Seconds]:
    """Returns what the cohort takes cold and warm. The warm time includes all of its start-up."""
    jobs = os.cpu_count() or 1
    with agents.recorded(framework, runs) as (store, recordings):
        sample = recordings[: _COLD_RUNS_PER_JOB * jobs * repeat]
        cold_executor = SingleForkExecutor(None, subprocess.DEVNULL, {})
        cold_executor.width = jobs
        start = _now()
        _fork_all(cold_executor, store, sample)
        middle = _now()
        with open_executor("local", jobs, None, {}, store=store) as executor:
            _fork_all(executor, store, recordings)
        end = _now()
    scale = runs / len(sample)
    cold = Seconds(*((b - a) * scale for a, b in zip(start, middle, strict=True)))
    return cold, Seconds(*(b - a for a, b in zip(middle, end, strict=True)))


def targets(options: Options) -> Iterator[Target]:
    found = {name: measure(name, RUNS, options.repeat) for name in agents.SOURCES}
    print_table(
        (f"{RUNS} runs", "cold, s", "warm, s", "cold, processor s", "warm, processor s"),
        (
            (name, cold.clock, warm.clock, cold.processor, warm.processor)
            for name, (cold, warm) in found.items()
        ),
    )
    for name, (cold, warm) in found.items():
        what = f"a cohort of {RUNS} different runs, {name}: cold / warm"
        yield Target(what, cold.clock / warm.clock, at_least=10)
