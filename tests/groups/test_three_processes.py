"""Three agents under real `kill -9` and SIGSTOP, judged by the service's own log."""

import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

import runback
from tests.support import team


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(*words):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen([sys.executable, *words], **pipes))
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def service(server, monkeypatch):
    monkeypatch.setenv("TEAM_SERVICE", server.url)
    server.answer = team.Service(held="order")
    yield server.answer
    server.answer.opened.set()


@pytest.mark.slow
def test_a_killed_coordinator_is_finished_and_a_frozen_member_cannot_act(
    any_store, journal, service, start, cli
):
    shipper, buyer = start(team.__file__, "shipper"), start(team.__file__, "buyer")
    assert start(team.__file__, "planner", buyer.stdout.readline().strip()).wait(60) == 0
    service.wait_until_asked(3)
    shipper.send_signal(signal.SIGSTOP)
    done = service.took_place("do")
    assert len(done) == 7

    coordinator = start("-m", "runback", "rollback", "planner", "--to", "announced", "--yes")
    assert service.reached.wait(90), coordinator.stderr.read()
    with pytest.raises(runback.Error, match=f"being rolled back by process {coordinator.pid}"):
        journal.rollback("buyer")
    coordinator.kill()
    coordinator.wait()
    assert journal.describe("planner")["next"] == ["runback rollback planner"]
    with pytest.raises(runback.Error, match="rollback"):
        journal.resume("shipper")

    printed = cli("rollback", "shipper", "--yes").stdout
    assert "shipper to before step 5: it took step 3 of run buyer" in printed
    service.send({"what": "go", "from": None})
    shipper.send_signal(signal.SIGCONT)
    assert "taken over" in shipper.communicate(timeout=60)[1]

    assert service.took_place("do") == done
    undone = service.took_place("undo")
    assert sorted(undone[:2]) == ["confirm", "label"]
    assert undone[2:] == ["order", "reserve", "draft"]
    # Only the undo that was in flight is asked for again, and under the same key.
    assert [what for verb, what, _ in service.log if verb == "undo"] == [*undone[:3], *undone[2:]]
    assert {run.status for run in journal.runs()} == {"rolled_back"}
    assert journal.check().ok
