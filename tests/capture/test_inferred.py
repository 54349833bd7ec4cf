"""Tool steps that are read from the conversation, with the real SDKs and a stand-in model."""

import asyncio
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import openai
import pytest

import runback
from runback.capture.functions import search
from tests.support import inline
from tests.support.proxied import foreign, upstreams
from tests.support.scripted import model_that

BOTH = '{"refunds": true} {"paid": 20}'
NO = {"refunds": False}


@pytest.fixture(autouse=True)
def _stand_in(server, monkeypatch):
    server.answer = model_that(inline.refunds_if_allowed)
    monkeypatch.setattr(inline, "ran", [])
    # There is no function to find, and looking through this whole process for one is slow.
    monkeypatch.setattr(search, "find_candidates", lambda *_: [])


@pytest.fixture
def results():
    return dict(inline.RESULTS)


@pytest.fixture
def agent(server, results):
    return runback.agent(lambda: inline.chat(server.url, results, False))


def tools(run):
    return [(step.name, step.input, step.output) for step in run.steps if step.kind != "model"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("loop", inline.LOOPS)
def test_an_inline_call_is_a_step_whose_result_a_fork_can_change(journal, server, loop, stream):
    agent = runback.agent(lambda: loop(server.url, inline.RESULTS, stream))
    assert agent() == BOTH
    run = journal.show("last")
    assert tools(run) == [
        ("read_terms", {}, {"refunds": True}),
        ("pay_back", {"order": 7}, {"paid": 20}),
    ]
    assert [step.facts.get("inferred") for step in run.steps] == [None, True, None, True, None]
    replay = journal.replay(run, agent=agent)
    assert (replay.verdict, replay.matched) == ("match", 5)

    refused = journal.fork(run, at="read_terms", result=NO, agent=agent)
    assert journal.show(refused.id).outcome["value"] == '{"refunds": false}'

    # The changed text has to be put into each later request, of this fork and of its forks.
    fork = journal.fork(run, at="read_terms", result={"refunds": "all"}, agent=agent)
    assert journal.show(fork.id).outcome["value"] == '{"refunds": "all"} {"paid": 20}'
    again = journal.fork(fork.id, at="pay_back", result={"paid": 0}, agent=agent)
    assert journal.show(again.id).outcome["value"] == '{"refunds": "all"} {"paid": 0}'
    for each in (fork, again):
        assert journal.replay(each.id, agent=agent).verdict == "match"


def test_a_replay_does_not_hide_that_the_code_now_says_something_else(journal, agent, results):
    agent()
    results["pay_back"] = '{"paid": 21}'
    found = journal.replay("last", agent=agent).first_mismatch
    assert (found.step, found.path, found.got) == (5, "body.messages[4].content", '{"paid": 21}')


def test_a_fork_records_what_the_code_says_now_and_keeps_an_earlier_change(journal, agent, results):
    agent()
    first = journal.fork("last", at="read_terms", result="plain text", agent=agent)
    results["pay_back"] = "nothing paid"
    second = journal.fork(first.id, at=1, resample=True, agent=agent)
    assert [output for *_, output in tools(journal.show(second.id))] == [
        "plain text",
        "nothing paid",
    ]
    assert journal.show(second.id).outcome["value"] == "plain text nothing paid"
    assert journal.replay(second.id, agent=agent).verdict == "match"


def test_a_new_call_in_a_fork_is_not_withheld_even_if_it_is_an_effect(journal, agent, results):
    Path("runback.toml").write_text("[tools.pay_back]\neffect = true")
    results["read_terms"] = json.dumps(NO)
    agent()
    fork = journal.fork("last", at="read_terms", result={"refunds": True}, agent=agent)
    assert (fork.status, fork.withheld, fork.outcome.after["value"]) == ("ok", (), BOTH)
    assert [action.reversal.means for action in journal.review(fork.id).actions] == ["nothing"] * 2


def test_only_the_chosen_one_of_equal_calls_without_ids_is_changed(journal, server):
    def polls(prompt):
        told = [message.text for message in prompt.messages if message.role == "tool"]
        again = {"tool_calls": [{"name": "read_terms", "arguments": {}}]}
        return again if len(told) < 3 else " ".join(told)

    server.answer = model_that(polls)
    agent = runback.agent(lambda: inline.gemini(server.url, {"read_terms": '{"a": 1}'}, False))
    agent()
    fork = journal.fork("last", at="read_terms#2", result="soon", agent=agent)
    assert fork.outcome.after["value"] == '{"a": 1} {"result": "soon"} {"a": 1}'


def test_another_function_can_answer_for_it_in_a_fork(journal, agent):
    agent()
    fork = journal.fork("last", at=1, tool={"pay_back": lambda order: [order]}, agent=agent)
    assert fork.outcome.after["value"] == '{"refunds": true} [7]'
    assert journal.replay(fork.id, agent=agent).verdict == "match"


def test_it_is_marked_and_a_rollback_says_that_it_still_stands(journal, agent, cli):
    Path("runback.toml").write_text("[tools.read_terms]\neffect = false")
    agent.with_options(id="run")()
    assert cli("show", "run").stdout.count("  inferred  ") == 2
    assert [step["inferred"] for step in journal.describe("run")["steps"]][:2] == [False, True]
    assert [(each.name, each.inferred) for each in journal.review("run").actions] == [
        ("pay_back", True)
    ]
    assert journal.rollback("run", to=3, agent=agent).status == "refused"
    report = journal.rollback("run", to=3, agent=agent, partial=True)
    assert [(each.name, each.status) for each in report.effects] == [("pay_back", "irreversible")]

    # Calling it again could pay twice, so the answer that asks for it waits for a person.
    inline.ran.clear()
    assert journal.resume("run", agent=agent).status == "waiting"
    assert "may repeat step 4" in journal.inbox()[-1].reason
    assert inline.ran == [("read_terms", {})]


@pytest.mark.slow
def test_diff_cohort_and_blame_see_it(journal, agent, results):
    agent.with_options(id="paid")()

    def check(run):
        return "paid" in run["outcome"]["value"]

    assert journal.cohort(at="read_terms", result=NO, check=check, agent=agent).regressed == 1
    results["read_terms"] = json.dumps(NO)
    agent.with_options(id="unpaid")()
    assert journal.diff("paid", "unpaid").first.name == "read_terms"
    blame = journal.blame("unpaid", against="paid", check=check, agent=agent)
    assert blame.step == 2


def dispatching(url, carry_out):
    """A loop in which a step that has another name than the tool may do the work."""
    client, messages = openai.OpenAI(base_url=url, api_key="k"), [inline.ASK]
    while True:
        said = client.chat.completions.create(model="m", messages=messages).choices[0].message
        if not said.tool_calls:
            return said.content
        messages.append(said.model_dump(exclude_none=True))
        for call in said.tool_calls:
            result = carry_out(f"run {call.function.name}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


@pytest.mark.parametrize("kind", ["tool", "agent", "human"])
def test_a_step_under_another_name_stays_the_only_one(journal, server, kind):
    def dispatch(command):
        return "fine"

    step = runback.agent(dispatch) if kind == "agent" else runback.step(kind=kind)(dispatch)
    runback.agent(lambda: dispatching(server.url, step))()
    assert [name for name, *_ in tools(journal.show("last"))] == ["dispatch"] * 2


def test_a_step_with_a_prefix_accounts_for_its_own_call_only(journal, server):
    calls = [{"name": name, "arguments": {}} for name in ("shop__stock_of", "read_terms")]
    server.answer = model_that(lambda p: "Done." if p.messages[1:] else {"tool_calls": calls})

    @runback.step
    def stock_of():
        return "3"

    runback.agent(lambda: dispatching(server.url, lambda c: stock_of() if "shop" in c else "ok"))()
    assert tools(journal.show("last")) == [("stock_of", {}, "3"), ("read_terms", {}, "ok")]


def test_conversations_in_parallel_tasks_each_get_their_steps(journal, server):
    async def converse(client, name):
        messages = [{"role": "user", "content": name}]
        while True:
            asked = {"model": "m", "messages": messages}
            answer = await client.post(f"{server.url}/chat/completions", json=asked)
            said = answer.json()["choices"][0]["message"]
            if "tool_calls" not in said:
                return said["content"]
            result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": name}
            messages += [said, result]

    @runback.agent
    async def agent():
        async with httpx.AsyncClient() as client:
            return await asyncio.gather(*(converse(client, name) for name in ("Ann", "Bob", "Cy")))

    asyncio.run(agent())
    outputs = sorted(output for *_, output in tools(journal.show("last")))
    assert outputs == ["Ann", "Ann", "Bob", "Bob", "Cy", "Cy"]
    replay = journal.replay("last", agent=agent)
    assert (replay.verdict, replay.matched) == ("match", 15)


def test_a_stream_that_was_read_to_its_last_event_is_not_asked_for_again(journal, server):
    interruptions = [KeyboardInterrupt]

    class Interrupted(dict):
        def __missing__(self, name):
            if interruptions:
                raise interruptions.pop()
            return inline.RESULTS[name]

    agent = runback.agent(lambda: inline.chat(server.url, Interrupted(), True))
    with pytest.raises(KeyboardInterrupt):
        agent()
    assert journal.show("last", 1).facts["ending"] == "abandoned"
    assert journal.resume("last", agent=agent).outcome["value"] == BOTH
    assert len(server.received) == 3


PROXIED = """
    import json, os, urllib.request

    messages, tools = [{"role": "user", "content": "hi"}], [{"name": "pay_back"}]
    while True:
        body = json.dumps({"model": "m", "max_tokens": 9, "messages": messages, "tools": tools})
        url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
        [said] = json.load(urllib.request.urlopen(url, body.encode()))["content"]
        if said["type"] == "text":
            break
        print("ran", said["name"])
        result = {"type": "tool_result", "tool_use_id": said["id"], "content": "fine"}
        messages.append({"role": "assistant", "content": [said]})
        messages.append({"role": "user", "content": [result]})
    print(said["text"])
"""


def test_through_the_proxy_calls_are_steps_and_wait_for_approval(
    journal, server, write, cli, monkeypatch
):
    for name, url in upstreams(server).items():
        monkeypatch.setenv(name, url)
    write("runback.toml", "[tools.pay_back]\napproval = true")
    done = cli("record", "--id", "run", "--", *foreign(write("agent.py", PROXIED)), code=75)
    assert done.stdout == "ran read_terms\n"
    journal.approve("run", "pay_back", by="ops")
    assert journal.resume("run", yes=True).outcome["stdout"].endswith("ran pay_back\nfine fine\n")
    fork = journal.fork("run", at="read_terms", result="changed", yes=True)
    assert fork.outcome.after["stdout"].endswith("changed fine\n")
    assert journal.replay(fork.id, yes=True).verdict == "match"


def test_a_checkpoint_may_lie_between_a_call_and_the_request_with_its_result(journal, server):
    interruptions = [KeyboardInterrupt]

    @runback.agent
    def agent():
        saved = runback.restore()
        messages = saved.state if saved else [inline.ASK]
        while True:
            asked = {"model": "m", "messages": messages}
            answer = httpx.post(f"{server.url}/chat/completions", json=asked)
            said = answer.json()["choices"][0]["message"]
            if len(messages) == 3 and interruptions:
                raise interruptions.pop()
            if "tool_calls" not in said:
                return said["content"]
            result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "ok"}
            messages += [said, result]
            runback.checkpoint("turn", messages)

    with pytest.raises(KeyboardInterrupt):
        agent()
    run = journal.resume("last", agent=agent, from_checkpoint=True)
    assert (run.outcome["value"], len(server.received)) == ("ok ok", 3)
    assert [step.name for step in run.steps if step.kind == "tool"] == ["read_terms", "pay_back"]
    assert journal.replay(run, agent=agent).verdict == "match"


LEDGER = """
    import json, os, signal, sqlite3
    import httpx

    messages = [{"role": "user", "content": "hi"}]
    while True:
        url, asked = os.environ["STAND_IN"], {"model": "m", "messages": messages}
        said = httpx.post(f"{url}/chat/completions", json=asked).json()["choices"][0]["message"]
        if len(messages) == 5 and os.environ.get("DIE"):
            os.kill(os.getpid(), signal.SIGKILL)
        if "tool_calls" not in said:
            break
        [call] = said["tool_calls"]
        if call["function"]["name"] == "pay_back":
            with sqlite3.connect("ledger.db") as ledger:
                ledger.execute("insert into paid values (?)", [call["function"]["arguments"]])
        messages += [said, {"role": "tool", "tool_call_id": call["id"], "content": "fine"}]
    print(said["content"])
"""


@pytest.mark.slow
def test_inline_code_pays_once_through_a_kill_a_resume_a_replay_and_a_fork(
    journal, server, write, cli, monkeypatch
):
    monkeypatch.setenv("STAND_IN", server.url)
    with closing(sqlite3.connect("ledger.db")) as ledger:
        ledger.execute("create table paid (what)")
        script = write("agent.py", LEDGER)
        cli("record", "--id", "run", "--", "python", script, env={"DIE": "1"}, code=137)
        assert cli("resume", "run").stdout == "fine fine\n"
        assert journal.replay("run").verdict == "match"
        fork = journal.fork("run", at="read_terms", result="changed")
        assert fork.outcome.after["stdout"] == "changed fine\n"
        assert ledger.execute("select * from paid").fetchall() == [('{"order": 7}',)]
