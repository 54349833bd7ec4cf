"""A fork from a parked process is the same run as a cold fork, whatever the agent has done."""

import json
import sys

import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from runback.core.replay.changes import Change
from runback.core.replay.faults.kinds import Fault
from runback.launch.parked import points
from runback.launch.warm import Warm
from runback.store import open_store
from runback.store.reader import load
from tests.support import parking

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems start cold")

AGENT = """
import asyncio, json, os, random, sqlite3, sys, tempfile, time, uuid
from concurrent.futures import ThreadPoolExecutor
import dice, runback

state, pool, loop = [], ThreadPoolExecutor(2), asyncio.new_event_loop()
log, lines = open("log", "w"), open("lines", "rb", buffering=0)
memory = sqlite3.connect(":memory:")
memory.execute("CREATE TABLE seen (value)")
random.seed(7)

@runback.step
def read(seen):
    return len(seen)

@runback.step
async def read_later(seen):
    await asyncio.to_thread(time.sleep, 0.001)
    return len(seen)

@runback.effect(simulate=lambda seen: "simulated")
def act(seen):
    return "done"

@runback.agent
def helper(count):
    return [read([*state, number]) for number in range(count)]

async def on_loop():
    async with asyncio.timeout(60):
        return [await read_later(state), await asyncio.to_thread(len, state)]

def with_temporary_file():
    with tempfile.NamedTemporaryFile("w") as file:
        print(read(state), file=file, flush=True)
        return open(file.name).read()

def rewrite():
    with open("state.json", "w") as file:
        json.dump(state, file)

MOVES = {
    "read": lambda: read(state),
    "act": lambda: act(state),
    "helper": lambda: helper(2),
    "loop": lambda: loop.run_until_complete(on_loop()),
    "pool step": lambda: pool.submit(read, state).result(),
    "pool job": lambda: pool.submit(len, state).result(),
    "temporary": with_temporary_file,
    "print": lambda: print(state),
    "log": lambda: os.write(log.fileno(), repr(state).encode()),
    "buffered log": lambda: print(state, file=log),
    "rewrite": rewrite,
    "lines": lambda: lines.read(2).decode(),
    "insert": lambda: memory.execute("INSERT INTO seen VALUES (?)", [repr(state)]).lastrowid,
    "own draws": lambda: [random.random(), uuid.uuid4().hex, time.time()],
    "library's draw": dice.draw,
}
for move in sys.argv[1:]:
    try:
        state.append(MOVES[move]())
    except Exception as error:
        state.append(type(error).__name__)
    del state[:-4]
log.close()
print(state, open("log").read(), memory.execute("SELECT * FROM seen").fetchall())
print(os.path.exists("state.json") and open("state.json").read(), runback.current().tags)
"""

STEPS = ["read", "act", "helper", "loop", "pool step", "temporary"]
OTHERS = [
    *("pool job", "print", "log", "buffered log", "rewrite", "lines", "insert"),
    *("own draws", "library's draw"),
]
turns = st.tuples(st.lists(st.sampled_from(OTHERS), max_size=3), st.sampled_from(STEPS))
programs = st.lists(turns, min_size=3, max_size=8).map(
    lambda turns: [move for others, step in turns for move in (*others, step)]
)
forks = st.tuples(st.integers(0, 30), st.sampled_from(["result", "refresh", "fault"]))
EVERYTHING = ["read", *OTHERS, "loop", "helper", *OTHERS, "pool step", "act", "temporary", *OTHERS]


def change_at(recording, place, kind):
    steps = [step for step in recording.records if step.kind != "agent"]
    at = steps[place % len(steps)].number
    if kind == "result":
        return parking.result(at, place + 100)
    if kind == "refresh":
        return Change(at=at, refresh=("*",))
    effects = tuple(step.number for step in steps if step.effect)
    return Change(at=at, fault=Fault("timeout", step=at, effects=effects))


@pytest.fixture
def warm(write, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    monkeypatch.setattr(points, "_FORKS_BEFORE_PARKING", 0)
    monkeypatch.setattr(points, "_STRIDE", 2)
    write("site-packages/dice.py", "import random\ndef draw(): return random.random()")
    write("lines", "".join(f"{number:02}" for number in range(100)))
    write("agent.py", AGENT)
    with Warm() as running:
        yield running


@pytest.mark.slow
@settings(
    max_examples=2,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(programs, st.lists(forks, min_size=2, max_size=2))
@example(EVERYTHING, [(5, "result"), (3, "refresh"), (1, "result"), (5, "fault")])
def test_parked_and_cold_forks_give_the_same_runs(journal, warm, program, wanted):
    command = [sys.executable, "agent.py", *program]
    recording = load(open_store(), journal.record(command).id)
    assert recording.outcome["exit_code"] == 0
    if program == EVERYTHING:
        parking.scout(warm, recording)
    with parking.logged() as log:
        for place, kind in wanted:
            change = change_at(recording, place, kind)
            expected = parking.cold(recording, change)
            # The second copy would notice whatever the first has done to the parked process.
            for _ in range(2):
                assert parking.fork(warm, recording, change) == expected, json.dumps(program)
    if program == EVERYTHING:
        assert log.starts == [7, 7, 5, 5, 2, 2, 7, 7]
