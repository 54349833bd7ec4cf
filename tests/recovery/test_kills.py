"""The booking agent under real `kill -9`, judged by the service's own log."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import runback
from tests.support import booking
from tests.support.booking import EXAMPLES, KINDS

KILLED = -signal.SIGKILL
AGENT = EXAMPLES / "booking.py"


@pytest.fixture
def order(service):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, booking.__file__], **pipes) as forker:

        def order(action, run, boundary=0):
            print(json.dumps([action, run, boundary]), file=forker.stdin, flush=True)
            return int(forker.stdout.readline())

        yield order


def settle_as_a_person(journal, service, run):
    [wait] = journal.show(run).outcome["waits"]
    assert (wait["name"], wait["needs"]) == ("send_email", "settle")
    was_sent = ("email", journal.show(run, wait["step"]).facts["key"], None) in service.log
    journal.settle(run, wait["step"], {"kind": "email"} if was_sent else runback.NOT_DONE)


def finish(order, journal, service, run):
    while (code := order("run", run)) == 75:
        settle_as_a_person(journal, service, run)
    assert code == 0
    assert [kind for kind, _, _ in service.made()] == KINDS
    assert journal.show(run).outcome["value"] == 3


def boundaries(order, service, action, prepare=lambda run: None, name="run"):
    """Yields a run for each boundary, killed there."""
    for boundary in itertools.count(1):
        service.log.clear()
        prepare(run := f"{name}-{boundary}")
        if (code := order(action, run, boundary)) != KILLED:
            assert code in (0, 75)
            assert boundary > 4
            return
        yield run


@pytest.mark.slow
def test_killed_at_every_boundary_of_recording(order, journal, service):
    runs = 0
    for run in boundaries(order, service, "run"):
        finish(order, journal, service, run)
        runs += 1
    assert runs > 40


# The agent dies first when the service has acted, and the outcome is not on disk.
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_killed_at_every_boundary_of_resuming(order, journal, service, kind):
    first = next(
        int(run.split("-")[1])
        for run in boundaries(order, service, "run", name="probe")
        if kind in [logged for logged, _, _ in service.log]
    )
    for run in boundaries(order, service, "run", lambda run: order("run", run, first)):
        finish(order, journal, service, run)


@pytest.mark.slow
def test_killed_at_every_boundary_of_rolling_back(order, journal, service):
    for run in boundaries(order, service, "rollback", lambda run: order("run", run)):
        finished = [s for s in journal.show(run).steps if (s.kind, s.status) == ("undo", "ok")]
        assert order("rollback", run) == 0
        assert service.cancelled() == ["payment", "hotel", "flight"]
        for undo in finished:
            assert [key for _, key, _ in service.log].count(undo.facts["key"]) == 1
        assert journal.show(run).status == "partly_rolled_back"
        assert [s.name for s in journal.show(run).steps if s.undone_by and s.kind != "http"] == [
            *("book_flight", "book_hotel", "pay"),
        ]


MORTAL = f"""
    import os, runpy, sys
    sys.path.insert(0, {str(EXAMPLES.parent)!r})
    from tests.support.booking import die_at
    die_at(int(os.environ.get("DIE_AT", 0)))
    runpy.run_path({str(AGENT)!r}, run_name="__main__")
"""


@pytest.mark.parametrize("boundary", range(3, 44, 1 if os.environ.get("EVERY_BOUNDARY") else 13))
@pytest.mark.slow
def test_killed_under_the_command_line(cli, write, journal, service, boundary):
    write("mortal.py", MORTAL)
    die = {"DIE_AT": str(boundary)}
    cli("record", "--id", "trip", "python", "mortal.py", env=die, code=137)
    assert journal.describe("trip")["next"][0] == "runback resume trip"
    while journal.resume("trip", stdout=subprocess.DEVNULL).status == "waiting":
        settle_as_a_person(journal, service, "trip")
    assert [kind for kind, _, _ in service.made()] == KINDS
    assert cli("replay", "trip").stdout == "3\n"

    back = "rollback", "trip", "--to", "quoted", "--yes", "--partial"
    cut = cli(*back, env={"DIE_AT": str(2 + boundary % 24)}, code=1)
    assert "was interrupted" in cut.stderr
    assert "irreversible" in cli("resume", "trip", code=1).stdout
    assert service.cancelled() == ["payment", "hotel", "flight"]


def start(*words, **options):
    command = [sys.executable, "-m", "runback", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


@pytest.fixture
def gate(server, service):
    """Holds the answer to the hotel booking, which the service has made by then."""

    class Gate:
        reached, opened = threading.Event(), threading.Event()

    def answer(request):
        reply = service(request)
        if request.path == "/hotel":
            Gate.reached.set()
            Gate.opened.wait(60)
        return reply

    server.answer = answer
    yield Gate
    Gate.opened.set()


@pytest.mark.slow
def test_eight_processes_resume_one_run_and_each_effect_happens_once(journal, service, gate):
    with start("record", "--id", "trip", sys.executable, AGENT) as first:
        assert gate.reached.wait(60)
        first.kill()
    assert journal.show("trip").status == "interrupted"
    gate.opened.set()
    rivals = [start("resume", "trip") for _ in range(8)]
    for rival in rivals:
        printed, notes = rival.communicate(timeout=120)
        assert (rival.returncode, printed) == (0, b"3\n") or b"is in use by" in notes
    assert [kind for kind, _, _ in service.log] == KINDS
    assert (journal.show("trip").status, len(journal.describe("trip")["resumed"])) == ("ok", 1)


IN_PROCESS = f"""
    import sys
    sys.path.insert(0, {str(EXAMPLES)!r})
    import asyncio, booking

    async def main():
        booking.trip.with_options(id="trip")("Lisbon")

    asyncio.run(main())
"""


@pytest.fixture
def blocked(write, gate, monkeypatch):
    """An agent whose event loop is blocked in the hotel booking, under a short lease."""
    monkeypatch.setenv("RUNBACK_LEASE_SECONDS", "1")
    command = [sys.executable, write("main.py", IN_PROCESS)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert gate.reached.wait(60)
        yield process
        process.kill()


@pytest.mark.slow
def test_a_blocked_event_loop_keeps_its_lease(cli, service, gate, blocked):
    time.sleep(1.5)
    assert f"in use by process {blocked.pid}" in cli("resume", "trip", code=2).stderr
    gate.opened.set()
    assert blocked.wait(60) == 0
    assert [kind for kind, _, _ in service.log] == KINDS


@pytest.mark.slow
def test_a_frozen_writer_is_superseded_and_cannot_start_another_step(
    cli, journal, service, gate, blocked
):
    blocked.send_signal(signal.SIGSTOP)
    while journal.show("trip").status == "running":
        time.sleep(0.05)
    cli("resume", "trip")
    assert journal.show("trip", "book_hotel").facts["settled"] == "function"
    gate.opened.set()
    blocked.send_signal(signal.SIGCONT)
    assert "taken over" in blocked.communicate(timeout=60)[1]
    assert [kind for kind, _, _ in service.log] == KINDS
    assert journal.show("trip").status == "ok"


@pytest.mark.slow
def test_a_run_is_paused_at_its_next_step_and_resumed_later(cli, journal, service, gate):
    with start("record", "--id", "trip", sys.executable, AGENT) as process:
        assert gate.reached.wait(60)
        cli("pause", "trip")
        gate.opened.set()
        assert (process.wait(60), b"Traceback" in process.stderr.read()) == (75, False)
    assert (journal.show("trip").status, len(service.log)) == ("paused", 2)
    assert "paused" in cli("pause", "trip", code=2).stderr
    assert cli("resume", "trip").stdout == "3\n"
    assert cli("record", "--id", "trip", "python", AGENT).stdout == "3\n"
    assert [kind for kind, _, _ in service.log] == KINDS
