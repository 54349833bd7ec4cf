"""Times the forks of an agent that imports the OpenAI SDK: warm starts against cold ones."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import runback
from benchmarks.targets import Options, Target
from benchmarks.timing import print_table
from runback.core.log.recording import Recording
from runback.core.replay.changes import Change
from runback.demo import stand_in
from runback.launch import launcher
from runback.launch.supervision import Output
from runback.launch.warm import Warm
from runback.runtime.base.specs import ForkSpec, RunReport, new_id
from runback.store import open_store
from runback.store.reader import load

AGENT = """
import json, sys
import openai, runback

@runback.step
def look_up(name, arguments):
    return {"orders": ["O-1"]}

client = openai.OpenAI()
messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": sys.argv[1]}]
for _ in range(3):
    answer = client.chat.completions.create(model="stand-in", messages=messages)
    messages.append(answer.choices[0].message.model_dump(exclude_none=True))
    for call in answer.choices[0].message.tool_calls:
        result = json.dumps(look_up(call.function.name, call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
"""
RECORDINGS = 4
ROUNDS = 4
CHANGE = Change(at=4, result=b'{"orders":["O-2"]}')
"""Another answer to the second tool call, so that the last model call is asked live."""


def fork_all(
    run_again: Callable[[ForkSpec, Recording, Output], RunReport],
    store: str,
    recordings: list[Recording],
    jobs: int,
) -> None:
    def fork(parent: Recording) -> None:
        spec = ForkSpec(store=store, run=new_id(), source=parent.id, change=CHANGE)
        report = run_again(spec, parent, subprocess.DEVNULL)
        assert report.outcome["exit_code"] == 0 and report.diagnostics.applied, report

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(fork, recordings))


def fork_warm(store: str, recordings: list[Recording], jobs: int) -> None:
    with Warm() as pool:
        fork_all(pool.run_again, store, recordings, jobs)


def timed(work: Callable[..., None], *args: object) -> tuple[float, float]:
    """Seconds on the clock, and of processor time with that of every process started."""
    before = os.times()
    work(*args)
    after = os.times()
    return after.elapsed - before.elapsed, sum(after[:4]) - sum(before[:4])


def measure(forks: int, jobs: int) -> dict[str, tuple[float, float]]:
    """Cold and warm seconds, on the clock and of processor time."""
    os.environ.update(OPENAI_BASE_URL=stand_in.start(), OPENAI_API_KEY="none", NO_PROXY="*")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("agent.py").write_text(AGENT)
        store = os.path.join(folder, "store")
        commands = ([sys.executable, "agent.py", f"I am C-{n}."] for n in range(RECORDINGS))
        runs = [load(open_store(store), runback.Journal(store).record(c).id) for c in commands]
        parents = [runs[n % RECORDINGS] for n in range(forks)]

        # Cold starts share nothing, so their cohort can be spread between the warm ones.
        cold, warm = [], []
        for turn in range(ROUNDS):
            warm.append(timed(fork_warm, store, parents, jobs))
            share = parents[turn::ROUNDS]
            cold.append(timed(fork_all, launcher.run_again, store, share, jobs))

    return {
        name: (sum(times[at] for times in cold), statistics.median(times[at] for times in warm))
        for at, name in enumerate(("clock", "processor"))
    }


def targets(options: Options) -> Iterator[Target]:
    found = measure(200, os.cpu_count() or 1)
    print_table(("200 forks", "cold, s", "warm, s"), ((name, *s) for name, s in found.items()))
    cold, warm = found["clock"]
    yield Target("a cohort of 200 runs, OpenAI SDK: cold / warm", cold / warm, at_least=10)
