"""A plain tool is a step even if an unrelated function is decorated under its name."""

import sys

import pytest

import runback
from tests.support.tool_loop import loop, script, tool_steps


def wire_funds(cents):
    sys.wired_in_test.append(cents)
    return f"wired {cents}"


def unrelated():
    """Defines a rival of the same name, so that the tool is not the only candidate."""

    def wire_funds(cents):
        return "never called"

    return wire_funds


@pytest.fixture(autouse=True)
def wired(monkeypatch, server):
    monkeypatch.setattr(sys, "wired_in_test", [], raising=False)
    script(server, ("wire_funds", {"cents": 5}))
    return sys.wired_in_test


@pytest.fixture
def decorated():
    @runback.effect(name="wire_funds")
    def other(cents):
        sys.wired_in_test.append(-cents)
        return "the other function"

    return other


def test_the_plain_function_is_discovered_and_not_repeated(journal, server, wired, decorated):
    agent = runback.agent(lambda: loop(server, lambda name, given: wire_funds(**given)))
    assert agent() == "wired 5"
    assert [step.output for step in tool_steps(journal)] == ["wired 5"]
    assert journal.replay("last", agent=agent).verdict == "match"
    assert wired == [5]


def test_the_plain_function_waits_for_approval(server, write, wired, decorated):
    write("runback.toml", "[tools.wire_funds]\napproval = true")
    agent = runback.agent(lambda: loop(server, lambda name, given: wire_funds(**given)))
    with pytest.raises(runback.Waiting):
        agent()
    assert wired == []


def test_inline_code_is_inferred(journal, server, decorated):
    runback.agent(lambda: loop(server, lambda name, given: "done in place"))()
    assert [step.output for step in tool_steps(journal)] == ["done in place"]


def test_a_refused_call_is_no_step(journal, server, decorated):
    runback.agent(lambda: loop(server, lambda name, given: "Error: not today"))()
    assert tool_steps(journal) == []


def test_the_decorated_function_is_still_one_step(journal, server, wired, decorated):
    runback.agent(lambda: loop(server, lambda name, given: decorated(**given)))()
    assert [step.output for step in tool_steps(journal)] == ["the other function"]
    assert wired == [-5]
