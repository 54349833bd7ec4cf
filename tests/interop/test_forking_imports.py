import json

import pytest

import runback
from runback.interop.traces import Chat, TraceStep
from tests.support import trajectories as story
from tests.support.scripted import model_that
from tests.support.server import Reply
from tests.support.trajectories import imported, save, stored


def call(name, **arguments):
    return {"tool_calls": [{"name": name, "arguments": arguments}]}


def clerk(prompt):
    """Does as the recording did, with the amount that the order has. Told to, it refunds half."""
    last, results = prompt.messages[-1], [m.text for m in prompt.messages if m.role == "tool"]
    if not results:
        return call("find_order", order="7")
    cents = json.loads(results[0])["cents"] // (2 if "half" in prompt.messages[0].text else 1)
    if last.role == "user":
        return call("refund", order="7", cents=cents) if last.text == "Yes." else "Very well."
    return "Shall I?" if len(results) == 1 else "All done."


@pytest.fixture
def model(server, monkeypatch):
    server.answer = model_that(clerk)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    for name in ("RUNBACK_MODEL", "RUNBACK_MODEL_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return server


@pytest.fixture
def run(journal):
    return imported(journal, story.tau())


def own_steps(journal, fork):
    steps = journal.show(fork.id).steps[fork.at - 1 :]
    return [(step.name, step.origin if step.status == "ok" else step.status) for step in steps]


def test_tools_and_the_user_are_answered_from_the_recording(journal, run, model):
    fork = journal.fork(run, at=1, model="other")
    assert (fork.status, fork.outcome.after["value"], fork.withheld) == ("ok", "All done.", ())
    assert (fork.next_decision.changed, fork.effects.changed) == (False, False)
    assert own_steps(journal, fork)[1::2] == [
        (name, "recorded") for name in ("find_order", "user", "refund")
    ]
    first, *_, last = (request.json for request in model.received)
    assert (first["model"], first["messages"]) == ("other", story.openai()[:2])
    assert [m["content"] for m in last["messages"][3:]] == [
        *(story.ORDER, "Shall I?", "Yes.", None, "ok")
    ]
    assert last["messages"][3]["tool_call_id"] == last["messages"][2]["tool_calls"][0]["id"]


def test_a_trace_without_schemas_offers_the_tools_that_it_called(journal, run, model):
    fork = journal.fork(run, at=5, resample=True)
    find, refund = (tool["function"] for tool in model.received[0].json["tools"])
    assert (find["name"], refund["name"]) == ("find_order", "refund")
    assert refund["parameters"]["properties"]["cents"] == {"type": "number"}
    assert "no tool schemas" in fork.gaps[0].reason

    model.received.clear()
    fork = journal.fork(imported(journal, story.anthropic()), at=5, resample=True)
    sent = model.received[0].json
    assert (sent["model"], len(sent["tools"]), fork.gaps) == ("shop-1", 1, ())


def test_it_stops_at_the_first_call_that_the_recording_cannot_answer(cli, run, model, write):
    file = write("half.txt", "Refund half.")
    done = cli("fork", "last", "--at", "model#3", "--instructions", file, "--json")
    fork, half = json.loads(done.stdout), {"order": "7", "cents": 450}
    assert (fork["status"], fork["next_decision"]["changed"]) == ("stopped", True)
    assert fork["next_decision"]["after"]["tool_calls"] == [{"name": "refund", "arguments": half}]
    assert [(each["name"], each["input"]) for each in fork["withheld"]] == [("refund", half)]
    assert len(model.received) == 1
    assert "instructions" in json.loads(cli("diff", "last", fork["id"], "--json").stdout)["factors"]


def test_a_new_read_is_withheld_too_and_can_be_given_an_answer(journal, run, model, write):
    write("runback.toml", "[tools.stock]\neffect = false")
    model.answer = model_that(
        lambda prompt: "Seen." if prompt.messages[-1].text == "3" else call("stock")
    )
    fork = journal.fork(run, at=7, resample=True)
    assert own_steps(journal, fork) == [("openai.chat", "live"), ("stock", "withheld")]
    assert not journal.show(fork.id, 8).effect
    further = journal.fork(fork.id, at=8, result=3)
    assert further.outcome.after["value"] == "Seen."


def test_another_result_reaches_the_model(journal, run, model):
    fork = journal.fork(run, at="find_order", result={"cents": 100})
    assert model.received[0].json["messages"][-1]["content"] == '{"cents": 100}'
    assert fork.withheld[0]["input"] == {"order": "7", "cents": 100}
    assert journal.diff(run, fork.id).first_difference["step"] == 2


def test_the_same_result_asks_no_model(journal, run, model):
    fork = journal.fork(run, at="find_order", result=story.ORDER)
    assert (fork.status, fork.outcome.changed, model.received) == ("ok", False, [])


def test_the_user_can_say_something_else(journal, run, model):
    fork = journal.fork(run, at="user", result="No.")
    assert (fork.outcome.after["value"], fork.effects.after) == ("Very well.", [])


def test_other_last_words_of_the_user_get_an_answer(journal, model):
    fork = journal.fork(imported(journal, story.openai()[:6]), at="user", result="No.")
    assert fork.outcome.after["value"] == "Very well."


def test_a_recorded_turn_is_no_answer_to_another_question(journal, run, model):
    model.answer = model_that(lambda prompt: "What is your name?")
    fork = journal.fork(run, at=1, resample=True)
    assert own_steps(journal, fork) == [("openai.chat", "live"), ("user", "withheld")]


def test_a_function_can_stand_in_for_a_tool(journal, run, model):
    tools = {"find_order": lambda order: {"cents": 5}, "refund": lambda order, cents: "fine"}
    fork = journal.fork(run, at=2, tool=tools)
    assert (fork.status, fork.outcome.after["value"]) == ("ok", "All done.")
    assert journal.show(fork.id, "refund").origin == "simulated"


def test_a_policy_can_deny_a_recorded_call(journal, run, model, write):
    policy = write("strict.toml", '[authority]\nscopes = []\n[tools.refund]\nscope = "pay"')
    fork = journal.fork(run, at=5, policy=policy)
    assert own_steps(journal, fork) == [
        ("openai.chat", "recorded"),
        ("refund", "denied"),
        ("openai.chat", "live"),
    ]


def test_a_recorded_error_is_served_as_the_model_saw_it(journal, model):
    document = story.anthropic()
    document["messages"][6]["content"][0].update(is_error=True, content="declined")
    fork = journal.fork(imported(journal, document), at=5, resample=True)
    assert ("refund", "error") in own_steps(journal, fork)
    assert model.received[-1].json["messages"][-1]["content"] == "declined"


def test_a_fork_inside_nested_steps_stays_inside_them(journal, model):
    said = story.openai()
    steps = [
        TraceStep(kind="agent", name="shop", output="then"),
        TraceStep(kind="model", name="m", parent=0, chat=Chat(messages=said[:2], reply=said[2])),
        TraceStep(kind="tool", name="find_order", parent=0),
        TraceStep(kind="model", name="m", parent=0, chat=Chat(messages=said[:4], reply=said[4])),
        TraceStep(kind="model", name="title", chat=Chat(messages=said[5:6], reply=said[8])),
    ]
    stored(journal, *steps)
    fork = journal.fork("run", at=2, resample=True)
    around, *own = journal.show(fork.id).steps
    assert (around.output, [step.parent for step in own[:3]]) == (None, [1, 1, 1])
    assert (own[1].origin, own[1].output) == ("simulated", story.ORDER)
    assert "another conversation" in fork.withheld[0]["reason"]
    with pytest.raises(runback.Error, match=r"step 3 \(find_order\), which is metadata only"):
        journal.fork("run", at=3, result="x")


def test_a_trace_with_only_its_first_prompt_can_be_forked_there(journal, model):
    said = story.openai()
    steps = [
        TraceStep(kind="model", name="m", chat=Chat(messages=said[:2], reply=said[2])),
        TraceStep(kind="tool", name="find_order", input={"order": "7"}, output={"cents": 900}),
        TraceStep(kind="model", name="m", chat=Chat(reply=said[4])),
    ]
    stored(journal, *steps)
    assert journal.fork("run", at=1, resample=True).outcome.after["value"] == "Shall I?"


def test_a_result_with_another_id_than_its_call_is_sent_with_the_calls(journal, model):
    said = story.openai()
    said[3]["tool_call_id"] = "other"
    steps = [TraceStep(kind="model", name="m", chat=Chat(messages=said[:4], reply=said[4]))]
    stored(journal, *steps)
    journal.fork("run", at=1, resample=True)
    assert model.received[0].json["messages"][3]["tool_call_id"] == "call_1"


def test_a_partial_step_refuses_with_the_reason(journal, model):
    run = imported(journal, story.codex_exec(), "a.jsonl")
    with pytest.raises(runback.Error, match=r"is partial: .* the source lacks its prompt"):
        journal.fork(run, at="model", resample=True)
    assert len(journal.runs()) == 1


@pytest.mark.parametrize("change", [{"code": True}, {"allow_effects": True}, {"refresh": "*"}])
def test_what_needs_code_is_refused(journal, run, model, change):
    with pytest.raises(runback.Error, match="has no code"):
        journal.fork(run, at=1, resample=True, **change)


def test_without_an_endpoint_it_says_how_to_give_one(journal, run, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-for-another-host")
    monkeypatch.setenv("RUNBACK_MODEL_API_KEY", "made-up-for-this-one")
    with pytest.raises(runback.Error, match=r'NAME@https://host/v1"`, or set OPENAI_BASE_URL'):
        journal.fork(run, at=1, model="other")
    assert len(journal.runs()) == 1
    server.answer = model_that(clerk)
    assert journal.fork(run, at=7, model=f"other@{server.url}/v1").status == "ok"
    (request,) = server.received
    assert request.path == "/v1/chat/completions"
    assert request.headers["authorization"] == "Bearer made-up-for-this-one"


def test_an_endpoint_that_fails_is_no_finding(cli, journal, run, model, monkeypatch):
    model.answer = lambda request: Reply({"error": {"message": "no model"}}, 400)
    assert "set RUNBACK_MODEL" in cli("fork", "last", "--at", 1, "--resample", code=3).stderr
    monkeypatch.setenv("RUNBACK_MODEL", "as-recorded")
    journal.fork(run, at=1, resample=True)
    assert model.received[-1].json["model"] == "as-recorded"
    model.stop()
    assert "could not be asked" in journal.fork(run, at=1, resample=True).gaps[-1].reason


def test_a_cohort_of_imported_runs(journal, model):
    journal.import_(save("a.json", [story.tau(task) for task in range(8)]), tags={"set": "a"})
    journal.import_(save("b.jsonl", story.codex_exec()), tags={"set": "a"})

    def refunds_half(run):
        return any(s["name"] == "refund" and s["input"]["cents"] == 450 for s in run["steps"])

    cohort = journal.cohort(tags={"set": "a"}, at="model", instructions="half", check=refunds_half)
    assert (cohort.improved, cohort.unverifiable, cohort.verdict) == (8, 1, "improvement")
    assert cohort.control == {"asked": 8, "improved": 0, "regressed": 0}


def test_a_claude_code_session_can_be_forked(journal, model):
    fork = journal.fork(imported(journal, story.claude_code(), "a.jsonl"), at=1, model="other")
    assert (fork.status, fork.outcome.after["value"], fork.withheld) == ("ok", "All done.", ())
