"""What one more fork of a run costs, once an experiment has parked the agent.

A fork is timed as an experiment makes it: with its process, its commits, and its report.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from statistics import median

import runback
from benchmarks import agents
from benchmarks import load as loads
from benchmarks.steps import LONG, SHORT
from benchmarks.systems import STOP
from benchmarks.targets import Options, Target, apart
from benchmarks.timing import print_table, timed
from runback.core.codec import serialise
from runback.core.log.recording import Recording
from runback.core.replay.changes import Change
from runback.experiments.executors import Executor, SingleForkExecutor, open_executor
from runback.experiments.runner import ExperimentRunner, ForkOptions
from runback.store import open_store
from runback.store.reader import load

_FIRST_FORKS = 3
"""The first fork starts cold, the second starts the warm process, and the third parks the agent."""
_FORKS_PER_SAMPLE = 7

_CONVERSATION = """
import json, runback

opening, answers, results = json.load(open("load.json"))
model = runback.step(kind="model", name="model")(lambda messages, turn: answers[turn])
tool = runback.step(name="tool")(lambda call, turn: results[turn])
messages = list(opening)
for turn in range(len(answers)):
    messages.append(model(messages, turn))
    messages.append(tool(messages[-1]["tool_calls"][0]["function"], turn))
    if messages[-1]["content"] == "stop":
        break
"""


def _times(
    executor: Executor, store: str, parent: Recording, change: Change, count: int
) -> list[float]:
    runner = ExperimentRunner(ForkOptions(store), executor, None)

    def fork() -> None:
        trial = runner.trial(parent, change)
        assert trial.fork and trial.fork.status == "ok", trial

    return [timed(fork) for _ in range(count)]


def cold_and_parked(
    store: str, parent: Recording, change: Change, repeat: int
) -> tuple[float, float]:
    """Returns the median milliseconds of a cold fork, and of one more from a parked process."""
    cold = _times(SingleForkExecutor(None, subprocess.DEVNULL, {}), store, parent, change, repeat)
    with open_executor("local", 1, None, {}, store=store) as executor:
        count = _FIRST_FORKS + _FORKS_PER_SAMPLE * repeat
        parked = _times(executor, store, parent, change, count)[_FIRST_FORKS:]
    return median(cold), median(parked)


def at_the_middle(turns: int, options: Options) -> tuple[float, float]:
    workload = loads.given(options.load, turns)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("agent.py").write_text(_CONVERSATION)
        Path("load.json").write_text(json.dumps(workload))
        store = str(Path(folder, "store"))
        run = runback.Journal(store).record([sys.executable, "agent.py"])
        change = Change(at=workload.steps // 4 * 2, result=serialise(STOP))
        return cold_and_parked(store, load(open_store(store), run.id), change, options.repeat)


def of_langgraph_agent(options: Options) -> tuple[float, float]:
    with agents.recorded("LangGraph", 1) as (store, (parent,)):
        return cold_and_parked(store, parent, agents.other_orders(parent), options.repeat)


def _loading_of_state(turns: int, options: Options) -> float:
    """Returns the milliseconds of LangGraph's own fork, with the better of its two channels."""
    systems = ["LangGraph, DeltaChannel"]
    if turns == SHORT:
        # At 1,000 turns, recording with the plain channel takes minutes.
        systems.append("LangGraph")
    cases = (("-m", "benchmarks.systems", name, loads.WHOLE, turns) for name in systems)
    return min(apart(*case, options.load)["fork"] for case in cases)


def targets(options: Options) -> Iterator[Target]:
    rows = {
        turns: (*at_the_middle(turns, options), _loading_of_state(turns, options))
        for turns in (SHORT, LONG)
    }
    cold, parked = of_langgraph_agent(options)
    print_table(
        ("a fork, ms", "cold", "one more", "LangGraph's loading of state"),
        [
            *((f"at the middle of {turns:,} turns", *row) for turns, row in rows.items()),
            ("of a LangGraph agent", cold, parked, None),
        ],
    )
    for turns, (_, ours, theirs) in rows.items():
        what = f"one more fork at the middle of {turns:,} turns: LangGraph / Runback"
        yield Target(what, theirs / ours, at_least=1)
    yield Target("one more fork of a LangGraph agent / a cold start", parked / cold, at_most=0.05)
