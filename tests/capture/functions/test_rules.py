"""Rules in runback.toml apply to a found tool by its name."""

import subprocess
import sys

import pytest

import runback
from runback.capture.functions import watches
from tests.support.tool_loop import loop, script


def ran(*what):
    """Counts a call where Runback does not take it for the agent's memory."""
    sys.calls_in_test.append(what)
    return f"paid {what}"


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    monkeypatch.setattr(sys, "calls_in_test", [], raising=False)
    return sys.calls_in_test


@pytest.mark.slow
def test_an_approval_rule_holds_a_found_tool_and_an_edit_reaches_it(
    journal, server, write, calls, monkeypatch
):
    monkeypatch.setattr(watches, "_PROCESS_POOLS", ())

    def wire_funds(cents):
        return ran(cents)

    write("runback.toml", "[tools.wire_funds]\napproval = 'cents > 100'\n")
    script(server, ("wire_funds", {"cents": 5}), ("wire_funds", {"cents": 900}))
    agent = runback.agent(lambda: loop(server, lambda name, given: wire_funds(**given)))
    with pytest.raises(runback.Waiting):
        agent()
    [pending] = journal.inbox()
    assert (calls, journal.show("last").steps[-1].kind) == ([(5,)], "tool")
    journal.approve("last", pending.step, by="Ada", args={"cents": 400})
    assert journal.resume("last", agent=agent).status == "ok"
    assert calls == [(5,), (400,)]
    assert journal.replay("last", agent=agent).verdict == "match"


class _Unused:
    def send_gift(self, cents):
        raise NotImplementedError


def send_voucher(cents):
    return ran(cents)


@pytest.mark.parametrize(
    ("tool", "dispatch"),
    [
        ("send_gift", lambda name, given: ran(given["cents"])),
        ("send_voucher", lambda name, given: send_voucher(given["cents"] / 100)),
    ],
    ids=["beside an unused method of that name", "with a converted value"],
)
def test_an_approval_is_not_skipped(tool, dispatch, journal, server, write, calls, monkeypatch):
    monkeypatch.setattr(watches, "_PROCESS_POOLS", ())
    write("runback.toml", f"[tools.{tool}]\napproval = 'cents > 5000'\n")
    script(server, (tool, {"cents": 9000}))
    with pytest.raises(runback.Waiting):
        runback.agent(lambda: loop(server, dispatch))()
    assert calls == []


def test_a_tool_that_may_be_sent_to_a_process_pool_is_held_at_the_models_answer(
    journal, server, write
):
    from concurrent.futures import ProcessPoolExecutor

    write("runback.toml", "[tools.send_voucher]\napproval = true\n")
    script(server, ("send_voucher", {"cents": 9000}))
    with ProcessPoolExecutor(1) as pool, pytest.raises(runback.Waiting):
        runback.agent(lambda: loop(server, lambda _, a: pool.submit(send_voucher, **a).result()))()
    assert journal.show("last").steps[-1].kind == "permission"


def test_an_undo_rule_applies_to_a_found_tool(journal, server, write, calls, monkeypatch):
    def hold_seat(seat):
        return ran(seat)

    write("seat_undo.py", "import sys\ndef free(call): sys.calls_in_test.append(call.input)\n")
    write("runback.toml", "[tools.hold_seat]\nundo = 'seat_undo:free'\n")
    script(server, ("hold_seat", {"seat": "4A"}))
    agent = runback.agent(lambda: loop(server, lambda name, given: hold_seat(**given)))
    agent()
    assert journal.rollback("last", to=1, agent=agent).status == "done"
    assert calls == [("4A",), {"seat": "4A"}]


def test_a_found_read_starts_no_process_in_a_fork_that_the_kernel_does_not_contain(
    journal, server, write, tmp_path
):
    def touch_file(path):
        return subprocess.run(["touch", path]).returncode

    write("runback.toml", "[tools.touch_file]\neffect = false\n")
    script(server, ("touch_file", {"path": "touched"}))
    agent = runback.agent(lambda: loop(server, lambda name, given: touch_file(**given)))
    agent()
    (tmp_path / "touched").unlink()
    fork = journal.fork("last", agent=agent, at="touch_file", refresh="touch_file")
    assert [gap.kind for gap in fork.gaps] == ["uncontained"]
    assert not (tmp_path / "touched").exists()
