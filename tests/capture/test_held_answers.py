"""Rules for a tool that no function is known to carry out are enforced on the model's answer."""

import gzip
import json
from pathlib import Path

import httpx
import pytest

import runback
from runback.capture.functions import discovery, search
from tests.support import inline
from tests.support.clients import CLIENTS
from tests.support.scripted import model_that
from tests.support.server import Reply

TERMS = ("read_terms", {})
PAID = ("pay_back", {"order": 7})


@pytest.fixture(autouse=True)
def _stand_in(server, monkeypatch):
    server.answer = model_that(inline.refunds_if_allowed)
    monkeypatch.setattr(inline, "ran", [])
    # There is no function to find, and looking through this whole process for one is slow.
    monkeypatch.setattr(search, "find_candidates", lambda *_: [])
    Path("runback.toml").write_text('[tools.pay_back]\napproval = "order > 5"')


def waiting(function):
    agent = runback.agent(function)
    with pytest.raises(runback.Waiting):
        agent.with_options(id="run")()
    assert PAID not in inline.ran
    inline.ran.clear()
    return agent


def deny():
    Path("runback.toml").write_text('[authority]\nscopes = []\n[tools.pay_back]\nscope = "pay"')


def steps(run):
    return [(step.kind, step.decision) for step in run.steps if step.name == "pay_back"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("loop", inline.LOOPS)
def test_the_call_is_carried_out_only_once_approved_and_as_approved(journal, server, loop, stream):
    agent = waiting(lambda: loop(server.url, inline.RESULTS, stream))
    assert [(each.name, each.input) for each in journal.inbox()] == [PAID]
    order = 6 if stream else 7
    journal.approve("run", "pay_back", by="ops", args={"order": order})
    run = journal.resume("run", agent=agent)
    assert (run.status, len(server.received)) == ("ok", 3)
    assert inline.ran == [TERMS, ("pay_back", {"order": order})]
    assert steps(run) == [("permission", "approved"), ("tool", "allowed")]
    assert journal.review(run).actions[-1].authority.allowed_by == "ops"
    assert journal.replay(run, agent=agent).verdict == "match"


@pytest.mark.parametrize("loop", inline.LOOPS)
def test_after_a_rejection_the_agent_gets_an_answer_without_the_call(journal, server, loop):
    agent = waiting(lambda: loop(server.url, inline.RESULTS, True))
    journal.reject("run", "pay_back", by="ops", reason="too late")
    assert journal.resume("run", agent=agent).outcome["value"] == "ops rejected pay_back: too late"
    Path("runback.toml").unlink()
    assert journal.replay("run", agent=agent).verdict == "match"
    assert inline.ran == [TERMS, TERMS]


@pytest.mark.parametrize("client", CLIENTS.values(), ids=CLIENTS)
def test_a_denied_call_is_taken_out_of_a_compressed_answer_and_the_others_stay(server, client):
    deny()
    calls = [{"name": name, "arguments": arguments} for name, arguments in (PAID, TERMS)]
    plain = model_that(lambda prompt: {"tool_calls": calls})
    headers = {"content-encoding": "gzip"}
    server.answer = lambda request: Reply(gzip.compress(plain(request).body), headers=headers)
    body = json.dumps({"model": "m", "messages": [inline.ASK]}).encode()
    seen = runback.agent(lambda: client("POST", f"{server.url}/chat/completions", data=body).body)()
    said = json.loads(seen)["choices"][0]["message"]
    assert said["content"] == "pay_back needs the scope pay, which is not granted."
    assert [call["function"]["name"] for call in said["tool_calls"]] == ["read_terms"]


def streamed(server, seen, tools):
    server.answer = model_that(
        lambda p: {"tool_calls": [{"name": "pay_back", "arguments": PAID[1]}]}
    )
    body = {"model": "m", "messages": [inline.ASK], "stream": True, "tools": tools}
    with httpx.stream("POST", f"{server.url}/chat/completions", json=body) as response:
        for line in response.iter_lines():
            seen.append(line)


def test_no_part_of_a_held_stream_reaches_the_agent(server):
    seen = []
    waiting(lambda: streamed(server, seen, [{"function": {"name": "pay_back"}}]))
    assert seen == []


def test_a_streamed_call_of_a_tool_that_was_not_offered_stops_the_run(server):
    seen = []
    with pytest.raises(runback.Error, match="cannot be enforced"):
        runback.agent(lambda: streamed(server, seen, []))()
    assert seen == []


def test_a_step_that_follows_after_all_uses_the_approval_once(journal, server):
    class Late(dict):
        """It marks the tool only when the model has asked for it."""

        def __missing__(self, name):
            pay_back = runback.effect(name="pay_back")(lambda order: "paid")
            return pay_back(7) + pay_back(7)

    agent = waiting(lambda: inline.chat(server.url, Late(read_terms="fine"), False))
    journal.approve("run", "pay_back", by="ops")
    try:
        run = journal.resume("run", agent=agent)
    finally:
        runback.runtime.pipeline.definitions.decorated_names.pop("pay_back", None)
    assert steps(run) == [("permission", "approved"), ("tool", "allowed"), ("tool", "undecided")]


def test_an_approval_does_not_outlast_a_rollback_or_let_a_fork_act(journal, server):
    Path("runback.toml").write_text('[tools.pay_back]\napproval = true\nundo = "builtins:id"')
    agent = waiting(lambda: inline.chat(server.url, inline.RESULTS, False))
    journal.approve("run", "pay_back", by="ops")
    journal.resume("run", agent=agent)
    inline.ran.clear()
    fork = journal.fork("run", at=3, resample=True, allow_effects=True, agent=agent)
    assert ([each["name"] for each in fork.withheld], inline.ran) == (["pay_back"], [TERMS])

    assert journal.rollback("run", to="pay_back", agent=agent).status == "done"
    inline.ran.clear()
    assert (journal.resume("run", agent=agent).status, inline.ran) == ("waiting", [TERMS])
    journal.approve("run", "pay_back", by="ops")
    assert journal.resume("run", agent=agent).status == "ok"
    assert journal.replay("run", agent=agent).verdict == "match"


def test_a_rule_that_is_added_later_holds_in_a_fork_and_not_in_a_replay(journal, server):
    Path("runback.toml").unlink()
    agent = runback.agent(lambda: inline.chat(server.url, inline.RESULTS, True))
    agent.with_options(id="run")()
    deny()
    assert journal.replay("run", agent=agent).verdict == "match"
    fork = journal.fork("run", at=1, policy="runback.toml", agent=agent)
    assert steps(journal.show(fork.id)) == [("permission", "denied")]
    assert journal.replay(fork.id, agent=agent).verdict == "match"


@pytest.mark.parametrize(("told", "stops"), [("paid", True), ("Error: no such order", False)])
def test_a_call_that_gets_past_the_function_that_was_expected_stops_the_run(
    journal, server, monkeypatch, told, stops
):
    def expect(calls):
        for call in calls:
            call.is_function_certain = True

    monkeypatch.setattr(discovery, "expect", expect)
    results = {"read_terms": "fine", "pay_back": told}
    agent = runback.agent(lambda: inline.chat(server.url, results, False))
    if stops:
        with pytest.raises(runback.Error, match="ran pay_back without the check"):
            agent()
    else:
        agent()
    assert len(server.received) == (2 if stops else 3)
    assert journal.show("last", "pay_back").output == told
