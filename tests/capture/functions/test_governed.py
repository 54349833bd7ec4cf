"""Approval rules hold for found tools as they do for marked ones."""

import queue
import sys
import threading

import pytest

import runback
from runback.capture.functions import watches
from tests.support.tool_loop import loop, script


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    """Kept where Runback does not take it for the agent's memory."""
    monkeypatch.setattr(watches, "_PROCESS_POOLS", ())
    monkeypatch.setattr(sys, "seen_in_test", [], raising=False)
    return sys.seen_in_test


@pytest.mark.slow
def test_a_found_tool_gets_its_own_copy_and_its_edit_fits_its_annotations(
    journal, server, write, seen
):
    def remit(order, fee: float):
        sys.seen_in_test[0]["cents"] = 999999
        return f"{order['cents']} and {fee}"

    def dispatch(name, given):
        seen[:] = [given["order"]]
        return remit(**given)

    write("runback.toml", "[tools.remit]\napproval = true")
    script(server, ("remit", {"order": {"cents": 20000}, "fee": 1}))
    agent = runback.agent(lambda: loop(server, dispatch))
    with pytest.raises(runback.Waiting):
        agent()
    with pytest.raises(runback.Error, match="fee is a number, and the edit is null"):
        journal.approve("last", "remit", by="Ada", args={"fee": None})
    journal.approve("last", "remit", by="Ada", args={"fee": 0.5})
    assert journal.resume("last", agent=agent).step("remit").output == "20000 and 0.5"
    assert journal.replay("last", agent=agent).verdict == "match"


def test_a_found_tool_is_denied_in_a_thread_that_is_older_than_the_run(server, write, seen):
    def disburse(cents):
        sys.seen_in_test.append(cents)
        return "paid"

    jobs, results = queue.Queue(), queue.Queue()

    def work():
        try:
            results.put(disburse(**jobs.get()))
        except runback.Denied as denial:
            results.put(f"Error: {denial.message}")

    def dispatch(name, given):
        jobs.put(given)
        return results.get()

    write("runback.toml", "[tools.disburse]\napproval = true")
    script(server, ("disburse", {"cents": 900}))
    threading.Thread(target=work, daemon=True).start()
    runback.agent(lambda: loop(server, dispatch))()
    assert seen == []
