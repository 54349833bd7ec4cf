import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

import runback
from runback.core.errors import Error
from runback.core.replay.changes import Change
from runback.isolation import fence
from runback.launch.parked import points
from runback.launch.warm import Warm
from runback.store import open_store
from runback.store.reader import load
from tests.support import parking
from tests.support.parking import result
from tests.support.processes import children, is_running, until
from tests.support.scripted import calls_then_reports

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems start cold")

HEAD = """
import os, sys, time, runback

@runback.step
def read(number):
    return number
"""
COUNTS = """
total = 0
for number in range(1, 31):
    total += read(number)
    print("after", number, file=sys.stderr)
print(total)
"""


@pytest.fixture
def warm(monkeypatch):
    monkeypatch.setattr(points, "_FORKS_BEFORE_PARKING", 0)
    with Warm() as running:
        yield running


@pytest.fixture
def log():
    with parking.logged() as lines:
        yield lines


@pytest.fixture
def record(write, journal, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))

    def record(source, **options):
        write("agent.py", HEAD + source)
        return load(open_store(), journal.record([sys.executable, "agent.py"], **options).id)

    return record


def printed(warm, recording, change):
    return parking.fork(warm, recording, change)["end"][1]["stdout"].split()


def test_samples_repeat_the_shared_steps_three_times_however_many_there_are(record, journal, capfd):
    run = record(COUNTS)
    capfd.readouterr()
    made = journal.fork(run.id, at=20, result=120, samples=6, jobs=3)
    assert made.samples["outcome"]["changed"]["count"] == 6
    assert made.samples["outcome"]["control"]["count"] == 0
    lines = capfd.readouterr().err.splitlines()
    # The first fork starts cold, and the second warm. The rest are copies of one process.
    assert (lines.count("after 19"), lines.count("after 20")) == (3, 12)


@pytest.mark.slow
def test_points_move_forward_and_back_and_stay_within_their_bound(record, warm, log, monkeypatch):
    monkeypatch.setattr(points, "_MAX_POINTS", 4)
    run = record(COUNTS)
    parking.scout(warm, run)
    positions = [12, 13, 25, 26, 27, 3, 25]
    for at in positions:
        assert printed(warm, run, result(at, 0)) == [str(465 - at)]
    assert log.starts == positions
    assert log.parked.count(1) == 1
    until(lambda: len(descendants_that_run("runback_warm")) == 4 + 1)


def descendants_that_run(program):
    found = list(children())
    for pid in found:
        found += children(pid)
    running = filter(is_running, found)
    return [pid for pid in running if program in Path(f"/proc/{pid}/cmdline").read_text()]


OBSTACLES = """
import fcntl, mmap, signal, socket, sqlite3, tempfile, threading
from concurrent.futures import ThreadPoolExecutor

def database():
    connection = sqlite3.connect("data.db")
    connection.execute("CREATE TABLE IF NOT EXISTS t (x)")
    return connection

def locked():
    file = open(__file__)
    fcntl.flock(file, fcntl.LOCK_SH)
    return file

def single_worker():
    pool = ThreadPoolExecutor(1)
    return pool, pool.submit(int).result()

CASES = {
    "is running": lambda: threading.Thread(target=threading.Event().wait, daemon=True).start(),
    "single thread": single_worker,
    "socket": socket.socketpair,
    "pipe": os.pipe,
    "as a database": database,
    "is locked": locked,
    "shared memory": lambda: mmap.mmap(-1, 10),
    "temporary file": tempfile.mkdtemp,
    "process id": lambda: open("pid", "w").write(str(os.getpid())) and None,
    "has made": lambda: (os.mkdir("made"), os.chdir("made")),
    "alarm": lambda: signal.alarm(600),
    "belongs to one fork": lambda: runback.score("quality", 1),
}

@runback.agent
def agent(case):
    first = read(1), read(2)
    held = CASES[case]()
    return [*first, read(3), read(4)]

if __name__ == "__main__":
    for case in reversed(CASES):
        agent.with_options(id=case, store=os.environ["RUNBACK_STORE"])(case)
        os.chdir(os.path.dirname(os.path.abspath(sys.argv[1])))
    os.rmdir("made")
"""


@pytest.mark.slow
def test_where_a_copy_would_be_unsafe_an_earlier_step_is_used(write, journal, warm):
    script = write("agent.py", HEAD + OBSTACLES)
    subprocess.run([sys.executable, script, script], check=True)
    runs = [load(open_store(), run.id) for run in journal.runs()]
    assert len(runs) == 12
    parking.scout(warm, runs[0])
    for run in runs:
        with parking.logged() as log:
            made = parking.fork(warm, run, result(4, 0))
        assert made["end"][1]["value"] == [1, 2, 3, 0]
        assert run.id in log.obstacles
        assert log.starts == [2]


@pytest.mark.slow
def test_forks_that_cannot_share_a_process_still_start_warm(record, warm, log):
    run = record("print(read(1), read(2))")
    parking.scout(warm, run)
    assert printed(warm, run, Change(at=2, result=b"0", allow_effects=True)) == ["1", "0"]
    assert "may change real files" in log.obstacles
    assert not log.parked


@pytest.mark.slow
def test_an_agent_that_drifts_on_the_way_is_reported_as_in_a_cold_fork(record, write, warm, log):
    run = record("print(read(1), read(2), read(3), read(4))")
    write("agent.py", HEAD + "print(read(1), read(2), read(0), read(4))")
    parking.scout(warm, run)
    made = parking.fork(warm, run, result(4, 0))
    assert made["report"]["diagnostics"]["mismatch"]["step"] == 3
    assert made == parking.cold(run, result(4, 0))
    assert "left the recording" in log.obstacles


DRAWS = """
import random
own = random.Random()
def make(): global late; late = random.Random()
def draw(): print(random.random(), own.random(), late.random())
"""


@pytest.mark.slow
def test_copies_do_not_share_entropy(write, record, warm, log):
    write("site-packages/dice.py", DRAWS)
    run = record("import dice\ndice.make()\nread(1), read(2)\ndice.draw()")
    parking.scout(warm, run)
    one, other = (printed(warm, run, result(2, 0)) for _ in range(2))
    assert log.starts == [2, 2]
    assert len({*one, *other}) == 6


WAITS = """
import asyncio

@runback.step
async def ask(number):
    await asyncio.sleep(0.01)
    return await asyncio.to_thread(int, number)

async def main():
    began = time.time()
    await asyncio.to_thread(int)
    async with asyncio.timeout(1):
        answer = await ask(await ask(await ask(1)))
    print(answer, time.time() - began < 1)

asyncio.run(main())
"""


@pytest.mark.slow
def test_event_loops_work_side_by_side_and_do_not_count_the_time_parked(record, warm, log):
    run = record(WAITS)
    parking.scout(warm, run)
    assert printed(warm, run, result(2, 0)) == ["0", "True"]
    time.sleep(1.1)
    with ThreadPoolExecutor(3) as threads:
        answers = threads.map(lambda number: printed(warm, run, result(2, number)), range(3))
    assert list(answers) == [[str(number), "True"] for number in range(3)]
    assert log.starts == [2] * 4


ESCAPES = """
import ctypes, tempfile
open("notes", "w").write("shared")
read(1), read(2)
open("notes", "a").write(" own")
with tempfile.TemporaryDirectory() as own:
    above = own.rpartition("/private/")[0] + "/../x"
    made = [ctypes.CDLL(None).mkdir(path.encode(), 0o700) for path in ("real", above, own + "/x")]
print(open("notes").read(), *made)
"""


@pytest.mark.slow
@pytest.mark.skipif(not fence.is_available(), reason="the kernel has no Landlock")
def test_a_copy_can_write_neither_real_files_nor_those_of_other_forks(record, write, warm, log):
    run = record("read(1), read(2)")
    write("agent.py", HEAD + ESCAPES)
    parking.scout(warm, run)
    for _ in range(2):
        assert printed(warm, run, result(2, 0)) == ["shared", "own", "-1", "-1", "0"]
    assert log.starts == [2, 2]
    assert not (Path("notes").exists() or Path("real").exists())


@pytest.mark.slow
def test_a_copy_times_out_alone_and_a_dead_point_is_done_without(record, log, monkeypatch):
    monkeypatch.setattr(points, "_FORKS_BEFORE_PARKING", 0)
    run = record("read(1)\nwhile read(2) == 'hang': time.sleep(60)\nprint(os.getppid())")
    with Warm() as warm:
        parking.scout(warm, run)
        (point,) = printed(warm, run, result(2, 0))
        monkeypatch.setattr(warm, "_seconds", 0.2)
        with pytest.raises(Error, match=r"took over 0\.2 seconds"):
            parking.fork(warm, run, result(2, "hang"))
        monkeypatch.setattr(warm, "_seconds", None)
        assert printed(warm, run, result(2, 0)) == [point]
        os.kill(int(point), signal.SIGKILL)
        assert printed(warm, run, result(2, 0)) != [point]
        assert printed(warm, run, result(2, 0)) != [point]
    assert log.starts == [2] * 4


CALLER = """
import sys, runback
runback.Journal().fork(sys.argv[1], at=3, result=0, samples=5, jobs=1)
"""
STAYS = """
def stay(place):
    above = [os.getpid()]
    while b"runback_warm" in open(f"/proc/{above[-1]}/cmdline", "rb").read():
        above.append(int(open(f"/proc/{above[-1]}/stat").read().rpartition(")")[2].split()[1]))
    if place == os.environ.get("STAY") and len(above) > 3:
        print(above[:-1], file=sys.stderr)
        signal.pause()

import signal
read(1), stay("on its way"), read(2), read(3), stay("in a fork")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "place"), [("kill", "on its way"), ("kill", "in a fork"), ("ctrl-c", "on its way")]
)
def test_no_process_stays_parked_after_the_caller(record, tmp_path, how, place):
    run = record(STAYS)
    (temporary := tmp_path / "temporary").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", CALLER, run.id],
        env=os.environ | {"TMPDIR": str(temporary), "STAY": place},
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as caller:
        pids = json.loads(caller.stderr.readline())
        if how == "kill":
            caller.kill()
        else:
            os.killpg(caller.pid, signal.SIGINT)
        until(lambda: not any(map(is_running, [caller.pid, *pids])) and not os.listdir(temporary))


@pytest.mark.slow
def test_a_store_in_postgresql_is_reached_through_each_forks_relay(
    postgres, warm, log, monkeypatch
):
    monkeypatch.setenv("RUNBACK_STORE", postgres)
    Path("agent.py").write_text(HEAD + "print(read(1), len(read('x' * 300_000)), read(3))")
    run = load(open_store(), runback.Journal().record([sys.executable, "agent.py"]).id)
    parking.scout(warm, run)
    assert [printed(warm, run, result(3, n))[2] for n in range(2)] == ["0", "1"]
    assert log.starts == [3, 3]


@pytest.mark.slow
def test_a_langgraph_agent_is_preloaded_and_parked(journal, warm, log, server, monkeypatch):
    if find_spec("langchain_openai") is None:
        pytest.skip("LangChain is not installed")
    server.answer = calls_then_reports("find_order", {"order_id": "A-17"})
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    script = Path(__file__).parents[2] / "examples" / "langgraph_agent.py"
    run = load(open_store(), journal.record([sys.executable, str(script)]).id)
    model, tool = (next(s.number for s in run.records if s.kind == k) for k in ("model", "tool"))
    cold, parked = (parking.fork(warm, run, result(tool, "lost")) for _ in range(2))
    assert "lost" in cold["end"][1]["stdout"]
    assert (parked["report"], parked["end"]) == (cold["report"], cold["end"])
    assert [step[:7] for step in parked["steps"]] == [step[:7] for step in cold["steps"]]
    assert model <= log.starts[0] < tool
    assert not any("cannot be preloaded" in line for line in log.lines)


@pytest.mark.slow
def test_debug_logging_does_not_stop_a_hooked_library_from_being_preloaded(
    record, warm, log, monkeypatch
):
    monkeypatch.setenv("RUNBACK_LOG", "debug")
    run = record("import urllib.request\nprint(read(1), read(2))")
    parking.scout(warm, run)
    assert printed(warm, run, result(2, 5)) == ["1", "5"]
    assert not any("cannot be preloaded" in line for line in log.lines)
