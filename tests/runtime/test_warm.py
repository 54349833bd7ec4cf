import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from runback.core.replay.changes import Change
from runback.launch import launcher
from runback.launch.scratch_workspace import scratch_copy
from runback.launch.warm import Warm, pool
from runback.runtime.base.specs import ForkSpec, ReplaySpec, new_id
from runback.store import open_store
from runback.store.reader import load
from tests.support.processes import children, is_running, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems start cold")

QUIET = subprocess.DEVNULL
HEAVY = "import os\nLOADED_BY = os.getpid()\n"
WHO = "import os, heavy\nprint(os.getpid(), heavy.LOADED_BY)\n"


@pytest.fixture(autouse=True)
def library(write, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    write("site-packages/heavy.py", HEAVY)
    return lambda name, source: write(f"site-packages/{name}.py", source)


@pytest.fixture
def record(journal):
    def record(*words, **options):
        command = words if words[0].startswith("./") else [sys.executable, *words]
        return load(open_store(), journal.record(command, stdout=QUIET, **options).id)

    return record


@pytest.fixture
def warm():
    with Warm() as running:
        yield running


def again(runner, recording, **options):
    kind = ForkSpec if "change" in options else ReplaySpec
    spec = kind(store=os.environ["RUNBACK_STORE"], source=recording.id, **options)
    return runner.run_again(spec, recording, QUIET)


def printed(runner, recording, **options):
    return again(runner, recording, **options).outcome["stdout"].split()


def test_forks_of_several_runs_share_one_import(write, record, warm):
    write("own.py", "calls = []")
    step = "@runback.step\ndef read(): return 0\nown.calls.append(read())\n"
    write("agent.py", f"import sys, own, runback\n{step}{WHO}print(own.calls, sys.argv[1])")
    runs = [record("agent.py", word) for word in "ab"]

    def fork(number):
        run, change = new_id(), Change(at=1, result=b"%d" % number)
        words = printed(warm, runs[number % 2], run=run, change=change)
        assert words[2:] == [f"[{number}]", "ab"[number % 2]]
        assert load(open_store(), run).closing.status == "ok"
        return words

    fork(0)
    with ThreadPoolExecutor(3) as threads:
        forks = list(threads.map(fork, range(1, 7)))
    assert len({words[0] for words in forks}) == 6
    assert len({words[1] for words in forks}) == 1


def test_a_caller_with_a_thousand_open_files_still_gets_warm_starts(write, record, warm):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limits[1] < 2048:
        pytest.skip("this system allows too few open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    write("agent.py", WHO)
    run = record("agent.py")
    with ExitStack() as files:
        files.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1024):
            files.enter_context(open(os.devnull))
        agent, loader = [printed(warm, run) for _ in range(2)][1]
    assert agent != loader


LOOK = """
import atexit, os, signal, sys
had = "heavy" in sys.modules
import heavy
print(heavy.LOADED_BY == os.getpid())
print(had, sys.argv, sys.orig_argv, sys.path, sys.flags, os.getcwd(), sorted(os.environ.items()))
print(sorted(globals()), globals().get("__file__"), __package__, hash("a"))
print(signal.getsignal(2), signal.getsignal(15), len(os.listdir("/proc/self/fd")))
atexit.register(print, "bye")
raise KeyError(1)
"""


@pytest.mark.parametrize(
    "words", [["-u", "-W", "error", "look.py"], ["-m", "look"], ["-c", LOOK], ["./look.py"]]
)
def test_a_fork_cannot_be_told_from_a_cold_start(write, record, warm, words, capfd):
    write("look.py", f"#!{sys.executable} -s\n{LOOK}").chmod(0o755)
    run = record(*words, "-x", "two words")
    capfd.readouterr()
    cold, cold_errors = again(warm, run), capfd.readouterr().err
    forked, forked_errors = again(warm, run), capfd.readouterr().err
    assert cold.outcome["stdout"].startswith("True")
    cold.outcome["stdout"] = cold.outcome["stdout"].replace("True", "False", 1)
    # That line is the one by which this agent tells, so the fork no longer prints it.
    assert (cold.diagnostics.lost_line, forked.diagnostics.lost_line.expected) == (None, "True")
    forked.diagnostics.lost_line = None
    assert (forked, forked_errors) == (cold, cold_errors)


def test_an_agent_function_is_reached(write, journal, warm):
    source = "@runback.agent\ndef who(): return os.getpid() == heavy.LOADED_BY\n"
    write("agent.py", f"import os, heavy, runback\n{source}if __name__ == '__main__': who()")
    subprocess.run([sys.executable, "agent.py"], check=True)
    run = load(open_store(), journal.runs()[0].id)
    assert [again(warm, run).outcome["value"] for _ in range(2)] == [True, False]


def test_each_run_works_in_its_own_scratch_copy(write, record, warm, tmp_path, monkeypatch):
    write("work/agent.py", f"{WHO}open('log', 'a').write('x')\nprint(open('log').read(), __file__)")
    monkeypatch.chdir("work")
    run = record("agent.py", workspace=".")
    for _ in range(3):
        with scratch_copy(open_store(), run, os.getcwd()) as moved:
            pid, loader, *rest = printed(warm, run, path_mapping=moved)
        assert rest == ["x", str(tmp_path / "work/agent.py")]
    assert pid != loader
    assert Path("log").read_text() == "x"


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "import threading, time; threading.Thread(target=int).start(); time.sleep(0.1)",
        "import _thread, time; _thread.start_new_thread(int, ()); time.sleep(0.1)",
        "print('banner')",
        "os.environ['ODD'] = '1'",
        "import sys; sys.argv[1:]",
        "import uuid; TOKEN = uuid.uuid4()",
        "import random, rich.style; JITTER = random.random()",
        "import own",
        "open('own.py').read()",
    ],
)
def test_an_import_that_cannot_be_shared_is_left_to_each_run(write, library, record, warm, source):
    library("odd", HEAVY + source)
    write("own.py", "")
    write("agent.py", f"{WHO}import odd\nprint(odd.LOADED_BY)")
    run = record("agent.py")
    again(warm, run)
    pid, heavy, *_, odd = printed(warm, run)
    assert heavy != pid == odd


def test_a_library_that_has_no_bytecode_yet_is_preloaded(write, record, warm, monkeypatch):
    write("agent.py", WHO)
    run = record("agent.py")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE")
    pid, loader = [printed(warm, run) for _ in range(2)][1]
    assert pid != loader


@pytest.mark.slow
def test_what_python_does_as_it_exits_is_kept(write, record, warm):
    write("farewell.py", "class Farewell:\n    def __del__(self): print('bye')\nkept = Farewell()")
    steps = "import runback, sys\nvalue = runback.step(lambda: 0)()\n"
    unclosed = "if value == 1: log = open('log', 'w'); log.write('flushed')\n"
    write("agent.py", f"{steps}{unclosed}if value == 2: import farewell\nsys.exit(value + 256)")
    run = record("agent.py")

    def fork(value, **options):
        change = Change(at=1, result=b"%d" % value, **options)
        return again(warm, run, run=new_id(), change=change).outcome

    fork(0)
    assert fork(2) == {"exit_code": 2, "stdout": "bye\n"}
    assert fork(3) == {"exit_code": 3, "stdout": ""}
    fork(1, allow_effects=True)
    assert Path("log").read_text() == "flushed"


def test_warming_reaches_nothing(write, library, record, warm, server):
    port = int(server.url.rpartition(":")[2].partition("/")[0])
    library("odd", "")
    write("agent.py", f"{WHO}import odd, runback\nrunback.step(lambda: 0)()")
    run, change = record("agent.py"), Change(at=1, result=b"1")
    again(warm, run, run=new_id(), change=change)
    library("odd", f"import socket\nsocket.create_connection(('127.0.0.1', {port}))")
    report = again(warm, run, run=new_id(), change=change)
    assert "refused" in report.diagnostics.gaps[0].reason
    assert not server.received


@pytest.mark.parametrize("first", ["plain", "edit"])
@pytest.mark.parametrize("edit", ["os.environ['MODE'] = 'new'", "sys.path.insert(0, 'other')"])
def test_edits_before_an_import_take_effect(write, library, record, warm, first, edit):
    library("moded", "import os\nMODE = os.environ.get('MODE', 'old')")
    write("other/moded.py", "MODE = 'new'")
    source = f"if sys.argv[1] == 'edit': {edit}\nimport moded\nprint(moded.MODE)"
    write("agent.py", f"import os, sys\n{source}")
    run = record("agent.py", "plain")
    for word in (first, "edit", "plain"):
        command = (sys.executable, "agent.py", word)
        assert printed(warm, run, command=command) == ["new" if word == "edit" else "old"]


def test_a_library_that_is_imported_again_is_still_recorded(write, record, warm, server):
    edit = "if sys.argv[1:]: sys.path.reverse()"
    write("agent.py", f"import sys\n{edit}\nimport requests\nrequests.get('{server.url}')")
    run = record("agent.py")
    again(warm, run)
    findings = again(warm, run, command=(sys.executable, "agent.py", "edit")).diagnostics
    assert not (findings.gaps or findings.mismatch)


def test_libraries_draw_anew_and_leave_under_the_guard(write, library, record, warm):
    source = "KEY, own = os.urandom(8), random.Random()\natexit.register(print, 'bye')\n"
    draw = "def draw(): print(KEY.hex(), own.random(), random.random())"
    library("dice", f"import atexit, os, random\n{source}{draw}")
    write("agent.py", f"import dice\n{WHO}dice.draw()")
    run = record("agent.py")
    _, one, other = (printed(warm, run) for _ in range(3))
    assert set(one) & set(other) == {one[1], "bye"}


DRAWS = """
import os, random, sys
if sys.argv[1] == "swapped": import heavy
if sys.argv[1] != "unseeded": random.seed(1)
import httpx, heavy, rich.style
print(heavy.LOADED_BY != os.getpid(), hash(random.getstate()[1]), rich.style._id_generator)
"""


@pytest.mark.slow
def test_what_httpx_draws_at_import_is_drawn_again_by_each_fork(write, record, warm):
    write("agent.py", DRAWS)
    run = record("agent.py", "seeded")
    cold, seeded, swapped, one, other = (
        printed(warm, run, command=(sys.executable, "agent.py", word))
        for word in ("seeded", "seeded", "swapped", "unseeded", "unseeded")
    )
    assert (seeded, swapped) == (["True", *cold[1:]], cold)
    assert set(one) & set(other) == {"True"}


@pytest.mark.slow
def test_a_warm_process_that_died_is_done_without(write, record, warm):
    write("agent.py", WHO)
    run = record("agent.py")
    again(warm, run)
    os.kill(int(printed(warm, run)[1]), signal.SIGKILL)
    pid, loader = printed(warm, run)
    assert pid == loader


@pytest.mark.slow
def test_warm_processes_are_bounded_and_end_with_the_context(write, record, monkeypatch):
    monkeypatch.setattr(pool, "_MAX_PROCESSES", 1)
    write("agent.py", WHO + "print(hash('a'))")
    before, loaders = children(), []
    with Warm() as warm:
        for seed in "12":
            monkeypatch.setenv("PYTHONHASHSEED", seed)
            run = record("agent.py")
            cold, forked = printed(warm, run), printed(warm, run)
            assert cold[2] == forked[2]
            loaders.append(forked[1])
        assert list(map(is_running, loaders)) == [False, True]
    assert children() <= before


def test_stores_have_their_own_hash_seeds():
    assert len({launcher._seed_of(store) for store in ("/a", "/a", "/b", "/c")}) == 3


CALLER = """
import os, subprocess, sys, threading, time
from runback.runtime.base.specs import ReplaySpec
from runback.launch.warm import Warm
from runback.store import open_store
from runback.store.reader import load

run = load(open_store(), sys.argv[1])
spec = ReplaySpec(store=os.environ["RUNBACK_STORE"], source=run.id)
with Warm() as warm:
    warm.run_again(spec, run, subprocess.DEVNULL)
    threading.Thread(target=warm.run_again, args=(spec, run, subprocess.DEVNULL)).start()
    time.sleep(60)
"""


@pytest.mark.parametrize("how", ["kill", "ctrl-c"])
def test_nothing_outlives_the_caller(write, record, tmp_path, how):
    stay = "print([os.getpid(), heavy.LOADED_BY], file=sys.stderr); time.sleep(60)"
    write("agent.py", f"import os, sys, time, heavy\nif os.getpid() != heavy.LOADED_BY: {stay}")
    (temporary := tmp_path / "temporary").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", CALLER, record("agent.py").id],
        env=os.environ | {"TMPDIR": str(temporary)},
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as caller:
        pids = json.loads(caller.stderr.readline())
        caller.kill() if how == "kill" else os.killpg(caller.pid, signal.SIGINT)
        until(lambda: not any(map(is_running, pids)) and not os.listdir(temporary))


def test_a_library_that_was_loaded_ahead_writes_to_the_private_copy(write, record, warm, library):
    library("heavy", HEAVY + "from os import mkdir\n")
    write("agent.py", f"{WHO}heavy.mkdir('made')")
    recording = record("agent.py")
    Path("made").rmdir()
    reports = [again(warm, recording) for _ in range(3)]
    assert len(set(reports[-1].outcome["stdout"].split())) == 2
    assert [write.change for write in reports[-1].diagnostics.contained] == ["created"]
    assert not Path("made").exists()
