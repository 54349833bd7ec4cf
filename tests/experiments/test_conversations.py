"""Fresh reruns, and imported conversations as tests of the user's own agent."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import runback
from tests.support.desk import Desk
from tests.support.repository import commit
from tests.support.server import completion

AGENT = (sys.executable, "support_chat.py")
REFUNDS = 'count("refund", {"order": "A1", "cents": 200}) == 1'


def asks_for(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": f"call_{name}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


CHAT = [
    {"role": "user", "content": "Where is order A1?"},
    asks_for("get_order", order="A1"),
    {"role": "tool", "tool_call_id": "call_get_order", "content": '{"cents": 200}'},
    {"role": "assistant", "content": "It is lost."},
    {"role": "user", "content": "Then refund it,\nplease."},
    asks_for("refund", order="A1", cents=200),
    {"role": "tool", "tool_call_id": "call_refund", "content": '{"refunded": 200}'},
    {"role": "assistant", "content": "Refunded."},
]


@pytest.fixture
def model(server, journal, monkeypatch):
    """Imports the chat. The stand-in model refunds `factor` times what the order cost."""
    Path("chat.json").write_text(json.dumps(CHAT))
    journal.import_("chat.json")
    shutil.copy(Path(__file__).parents[1] / "agents" / "programs" / "support_chat.py", ".")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "stand-in")

    def answer(request):
        messages = request.json["messages"]
        if messages[-1]["role"] == "tool":
            return completion("Done.")
        if "refund" not in messages[-1]["content"]:
            return completion(asks_for("get_order", order="A1"))
        cents = json.loads(messages[3]["content"])["cents"] * server.factor
        return completion(asks_for("refund", order="A1", cents=cents))

    server.factor = 1
    server.answer = answer
    return server


def test_a_fresh_rerun_asks_and_reads_again_and_performs_no_effect(server, journal):
    desk = Desk(server)
    desk.record()
    same = journal.fork("desk", fresh=True)
    assert (same.effects.changed, same.confounded, same.changed[0]["steps"]) == (
        False,
        False,
        [1, 2],
    )
    desk.percent = lambda order: 50
    other = journal.fork("desk", fresh=True)
    assert [effect["input"] for effect in other.effects.after] == [{"cents": 50}]
    assert (desk.ran, len(server.received)) == (["policy", "policy"], 2)
    cohort = journal.cohort(fresh=True, check='called("pay", {"cents": 100})')
    assert (cohort.regressed, cohort.control["regressed"]) == (1, 0)
    for refused in ({"resample": True}, {"fresh": True, "allow_effects": True}):
        with pytest.raises(runback.Error, match="`fresh=True`"):
            journal.fork("desk", **refused)


@pytest.mark.slow
def test_the_agent_gets_the_turns_and_results_and_its_fork_can_be_replayed(model, journal):
    fork = journal.fork("last", command=AGENT, check=REFUNDS)
    assert fork.to_json()["conversation"] == {
        **dict.fromkeys(("turns", "turns_supplied", "results", "results_supplied"), 2),
        **dict.fromkeys(("left_at", "reason")),
    }
    assert (fork.status, fork.check["after"], fork.effects.changed) == ("ok", "pass", False)
    assert not fork.outcome.changed
    told = [message["content"] for message in model.received[-1].json["messages"][3::2]]
    assert told == ['{"cents": 200}', "Then refund it, please.", '{"refunded": 200}']
    assert journal.replay(fork.id, command=AGENT).verdict == "match"
    assert not Path("refunded").exists()


@pytest.mark.slow
def test_a_call_that_the_trace_cannot_answer_is_withheld_and_reported(model, journal):
    model.factor = 2
    fork = journal.fork("last", command=(*AGENT, "{input}"), check=REFUNDS)
    assert [effect["input"]["cents"] for effect in fork.withheld] == [400]
    assert fork.conversation.left_at == fork.withheld[0]["step"]
    assert fork.conversation.reason == "refund has no result in the trace for these arguments"
    assert (fork.check["before"], fork.check["after"], fork.effects.changed) == (
        "pass",
        "fail",
        True,
    )
    assert not Path("refunded").exists()


@pytest.mark.slow
def test_ask_and_input_get_the_turns_and_an_agent_that_reads_none_is_not_judged(
    model, journal, write
):
    write(
        "asking.py",
        """
        import runback

        @runback.effect
        def refund(order, cents, note=None) -> dict:
            raise AssertionError("A fork performed an effect.")

        print(runback.ask("Hello?"), repr(input()), refund("A1", 200)["refunded"])
        input()
        """,
    )
    imported = journal.runs()[0]
    fork = journal.fork(imported, command=(sys.executable, "asking.py"))
    assert fork.outcome.after["stdout"] == "Where is order A1? 'Then refund it,\\nplease.' 200\n"
    assert "EOFError" in fork.outcome.after["error"]
    assert "did not call get_order as in step 2" in fork.conversation.reason
    deaf = journal.fork(imported, command=(sys.executable, "-c", "pass"), check=REFUNDS)
    assert deaf.check["after"] == "unverifiable"
    assert "never read the user's first turn" in deaf.check["reason"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"command": (sys.executable, "-c", "print('{input}')")}, "only a part of an argument"),
        ({"command": AGENT, "at": 3}, "from the start"),
        ({"command": AGENT, "allow_effects": True, "code": True}, "cannot take `allow_effects"),
        ({"fresh": True}, "give `command=`"),
    ],
)
def test_what_an_imported_conversation_cannot_take_is_refused(model, journal, given, words):
    with pytest.raises(runback.Error, match=words):
        journal.fork("last", **given)
    assert not model.received


@pytest.mark.slow
def test_a_gate_gives_the_conversation_to_both_versions_of_the_agent(model, journal, write):
    """The agent is the small program below, so that the many forks start quickly."""
    source = """
        import os, urllib.request, json, runback

        @runback.step
        def get_order(order) -> dict: ...

        @runback.effect
        def refund(order, cents): ...

        messages = [{"role": "user", "content": input()}]
        request = urllib.request.Request(
            os.environ["OPENAI_BASE_URL"] + "/chat/completions",
            json.dumps({"model": "small", "messages": messages}).encode(),
            {"content-type": "application/json"},
        )
        urllib.request.urlopen(request).read()
        cents = get_order("A1")["cents"]
        input()
    """
    refunding = source + '    refund("A1", cents)\n'
    given = {"base": "HEAD", "command": (sys.executable, "agent.py"), "jobs": 1}
    write("agent.py", source)
    commit("agent.py")
    assert "add `command=`" in journal.gate(base="HEAD").rows[0].reason

    # The trace refunds, which the check forbids. The base had fixed that.
    check = '!called("refund")'
    fixed = journal.gate(check=check, **given)
    assert (fixed.verdict, fixed.improved, fixed.checked_with) == ("pass", 1, check)
    write("agent.py", refunding)
    broken = journal.gate(check=check, **given)
    assert (broken.verdict, [each.kind for each in broken.effects]) == ("fail", ["check"])

    commit("agent.py")
    same = journal.gate(check='called("refund")', **given)
    assert (same.verdict, same.equivalent) == ("pass", 1)
    assert same.weakness.missed == ("doubled", "changed")
    assert journal.experiment(same.id).weakness == same.weakness
