import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import runback
from runback.cli import main
from runback.store import open_store
from tests.support.stores import sql


@pytest.fixture
def refused(capsys):
    def refused(*words):
        with pytest.raises(SystemExit) as left:
            main(words)
        printed = capsys.readouterr()
        assert (left.value.code, printed.out) == (2, "")
        assert printed.err.startswith("Error: ")
        assert len(printed.err.splitlines()) <= 2
        return printed.err

    return refused


@pytest.fixture
def recorded():
    agent = runback.agent(lambda: runback.step(name="refund")(lambda: 1)())
    agent.with_options(id="run-1")()
    agent.with_options(id="run-2")()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("show nope", "no run 'nope'"),
        ("show %", "no run '%'"),
        ("diff run-1 run-", "ambiguous"),
        ("show last 2", "no step '2'"),
        ("show last 0", "no step '0'"),
        ("show last refnd", "Did you mean refund?"),
        ("show last refund#2", "1 of that name"),
        ("show last --conversation", "called no model"),
        ("fork last --at 1 --result {bad", "not valid JSON"),
        ("fork last --at 1 --result @missing.json", "cannot be read"),
        ("fork last --at 1 --tool refund", "NAME=module:function"),
        ("fork last --at 1", "needs a change"),
        ("fork last --result 1", "--at"),
        ("runs --status fine", "not a status"),
        ("runs --tag gold", "K=V"),
        ("runs --store mysql://me:pw@127.0.0.1:1/db", "mysql://"),
        ("record", "no command"),
        ("record -- no-such-program", "not found"),
        ("record -- PYTHON missing.py", "no file missing.py"),
        ("record -- PYTHON -uI -c pass", "-I option"),
        ("record --id run-1 -- PYTHON -c pass", "already a run"),
        ("replay last -- no-such-program", "not found"),
        ("demo --model m", "go together"),
        ("rekord", "No such command"),
    ],
)
def test_a_mistake_gets_one_clear_message(refused, recorded, words, message):
    assert message in refused(*words.replace("PYTHON", sys.executable).split())


def test_an_empty_store_says_how_to_record(refused):
    assert "runback record" in refused("replay", "last")


PAY = ["record", "--", sys.executable, "-c", "open('paid', 'w')"]


@pytest.mark.parametrize("words", [["runs"], ["show", "last"], PAY])
def test_a_newer_or_damaged_store_is_left_alone(refused, recorded, journal, words):
    sql(journal, "UPDATE format SET version = 99")
    open_store().database.close()
    assert "newer version" in refused(*words)
    file = Path(journal.url, "journal.db")
    file.write_bytes(b"not a database" * 100)
    assert "is damaged" in refused(*words)
    assert file.read_bytes() == b"not a database" * 100
    assert not Path("paid").exists()


def test_a_store_that_is_a_file_is_refused(refused, write):
    assert "is a file" in refused("--store", str(write("notes.txt", "mine")), *PAY)


def _give_up_overriding_permissions():
    """Root obeys file permissions once it has dropped these two capabilities."""
    import ctypes

    for capability in (1, 2) if os.geteuid() == 0 else ():
        ctypes.CDLL(None).prctl(24, capability, 0, 0, 0)


def test_a_read_only_store_can_be_read_but_starts_no_agent(cli, journal):
    cli("record", "python", "-c", "print(1)")
    for path in (*Path(journal.url).iterdir(), Path(journal.url)):
        path.chmod(0o555)
    as_user = {"preexec_fn": _give_up_overriding_permissions}
    assert "read-only" in cli(*PAY, code=2, **as_user).stderr
    assert not Path("paid").exists()
    assert "match" in cli("replay", "last", **as_user).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "to_group", "status"),
    [
        (signal.SIGINT, True, "cancelled"),
        (signal.SIGINT, False, "cancelled"),
        (signal.SIGTERM, False, "unknown"),
        (signal.SIGKILL, True, "unknown"),
    ],
)
def test_a_signal_leaves_a_readable_run(cli, write, number, to_group, status):
    write(
        "slow.py",
        """
        import runback, time
        runback.step(name="look")(lambda: 1)()
        runback.effect(name="pay")(lambda: (open("started", "w"), time.sleep(60)))()
        """,
    )
    process = subprocess.Popen(
        [sys.executable, "-m", "runback", "record", sys.executable, "slow.py"],
        start_new_session=True,
    )
    while not Path("started").exists() and process.poll() is None:
        time.sleep(0.02)
    assert json.loads(cli("runs", "--json").stdout)[0]["status"] == "running"
    (os.killpg if to_group else os.kill)(process.pid, number)
    assert process.wait(60) in (128 + number, -signal.SIGKILL)
    run = json.loads(cli("show", "last", "--json").stdout)
    assert (run["status"], [step["status"] for step in run["steps"]]) == (
        "interrupted",
        ["ok", status],
    )
    assert "unverifiable" in cli("replay", "last", code=3).stderr


@pytest.mark.slow
def test_a_replay_that_ignores_every_stop_still_ends(cli, write):
    write("a.py", "import runback\nrunback.step(name='a')(lambda: 1)()")
    write(
        "stubborn.py",
        """
        import runback
        while True:
            try:
                runback.step(name="b")(lambda: 1)()
            except BaseException:
                pass
        """,
    )
    cli("record", "python", "a.py")
    assert "is extra" in cli("replay", "last", "--", "python", "stubborn.py", code=1).stderr


@pytest.mark.slow
def test_drift_in_a_worker_ends_a_replay_that_waits_for_it(cli, write):
    write(
        "waits.py",
        """
        import queue, sys, threading, runback
        look, done = runback.step(name="look")(lambda word: 1), queue.Queue()
        threading.Thread(target=lambda: done.put(look(sys.argv[1]))).start()
        done.get()
        """,
    )
    cli("record", "python", "waits.py", "a")
    assert (
        "changed at word" in cli("replay", "last", "--", "python", "waits.py", "b", code=1).stderr
    )
