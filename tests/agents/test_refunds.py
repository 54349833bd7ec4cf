"""Six agents that know nothing of Runback pay a refund, with no decorators and no settings."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.scripted import model_that
from tests.support.unmodified import (
    NEEDS_FRAMEWORKS,
    PYTHON,
    SCRIPTS,
    kill_at_model_call,
    rows,
    tool_call,
    tool_results,
    tool_steps,
)

PROGRAMS = Path(__file__).parent / "programs"
EXAMPLE = Path(__file__).parents[2] / "examples" / "plain_loop.py"
QUESTION = "Refund order A-17."


def framework(name, *command):
    return pytest.param(command, id=name, marks=NEEDS_FRAMEWORKS)


AGENTS = [
    pytest.param((sys.executable, EXAMPLE), id="openai"),
    pytest.param((sys.executable, PROGRAMS / "anthropic_loop.py"), id="anthropic"),
    framework("agno", PYTHON, PROGRAMS / "agno_agent.py"),
    framework("llama-index", PYTHON, PROGRAMS / "llama_index_agent.py"),
    framework("adk", PYTHON, PROGRAMS / "adk_agent.py"),
    framework("llm", SCRIPTS / "llm", "-m", "gpt-4o-mini", "--functions", PROGRAMS / "shop.py"),
]
CALLS = [("get_policy", {"order_id": "A-17"}), ("refund", {"order_id": "A-17", "cents": 1200})]


def decide(prompt):
    """The stand-in pays what the policy allows, and reports what was paid."""
    results = tool_results(prompt)
    if not results:
        return tool_call("get_policy", order_id="A-17")
    field, cents = re.search(r"(refund_cents|paid_cents)\W+(\d+)", results[-1]).groups()
    if field == "refund_cents":
        return tool_call("refund", order_id="A-17", cents=int(cents))
    return f"Paid {cents} cents."


def calls(run):
    return [(step["name"], step["input"]) for step in tool_steps(run)]


def assert_paid_once():
    assert rows("ledger.db", "refunds") == [("A-17", 1200)]
    assert Path("receipts.txt").read_text() == "A-17 1200\n"


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_records_replays_and_forks_and_pays_once(agent, report, server):
    server.answer = model_that(decide)
    report("record", "--", *agent, QUESTION)
    run = report("show", "last")
    assert "Paid 1200 cents." in run["outcome"]["stdout"]
    assert_paid_once()
    assert calls(run) == CALLS
    assert not any(step["inferred"] for step in tool_steps(run))

    connections = len(server.connections)
    replay = report("replay", "last")
    assert (replay["verdict"], replay["matched"]) == ("match", len(run["steps"]))
    assert len(server.connections) == connections
    assert_paid_once()

    fork = report("fork", "last", "--at", "get_policy", "--result", '{"refund_cents": 300}')
    assert (fork["status"], fork["next_decision"]["changed"]) == ("ok", True)
    assert calls(report("show", fork["id"]))[-1] == ("refund", {"order_id": "A-17", "cents": 300})
    assert "Paid 300 cents." in fork["outcome"]["after"]["stdout"]
    contained = json.dumps(fork["contained"])
    assert "ledger.db" in contained
    assert "receipts.txt" in contained
    assert_paid_once()


@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_killed_after_the_refund_resumes_and_pays_once(agent, report, server):
    server.answer = model_that(decide)
    kill_at_model_call(
        server, lambda request: b"paid_cents" in request.body, "record", "--", *agent, QUESTION
    )
    assert_paid_once()

    asked = len(server.received)
    resumed = report("resume", "last")
    assert resumed["status"] == "ok"
    assert "Paid 1200 cents." in resumed["outcome"]["stdout"]
    assert len(server.received) == asked + 1
    assert_paid_once()
    assert calls(report("show", "last")) == CALLS
