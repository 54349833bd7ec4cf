import json

import pytest

from runback.providers.recorded import prompt_of
from tests.support import trajectories as story
from tests.support.trajectories import imported, save


def with_roles(messages, **roles):
    return [{**each, "role": roles.get(each["role"], each["role"])} for each in messages]


def in_bedrock_blocks(message):
    if message["role"] == "tool":
        result = {"toolUseId": message["tool_call_id"], "content": [{"text": message["content"]}]}
        return {"role": "user", "content": [{"toolResult": result}]}
    if "tool_calls" not in message:
        return {**message, "content": [{"text": message["content"]}]}
    [call] = message["tool_calls"]
    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
    use = {"toolUseId": call["id"], "name": name, "input": arguments}
    return {"role": "assistant", "content": [{"toolUse": use}]}


SHAPES = {
    "human and ai": ("a.json", with_roles(story.openai(), user="human", assistant="ai")),
    "bedrock": ("a.json", [in_bedrock_blocks(message) for message in story.openai()]),
    "bare": ("a.json", story.openai()),
    "wrapped": ("a.json", {"messages": story.openai()}),
    "a message a line": ("a.jsonl", story.openai()),
    "a conversation a line": ("a.jsonl", [{"messages": story.openai()}]),
    "a list of lists": ("a.json", [story.openai()]),
    "anthropic": ("a.json", story.anthropic()),
    "tau": ("a.json", story.tau()),
    "tau array": ("a.json", [story.tau()]),
    "atif": ("a.json", story.atif()),
    "codex": ("a.jsonl", story.codex()),
    "codex as an array": ("a.json", story.codex()),
}


def conversation(step):
    return [
        (message.role, message.text, [(call.name, call.arguments) for call in message.tool_calls])
        for message in prompt_of(step._recording, step._record).messages
    ]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_format_gives_the_same_run(journal, shape):
    name, document = SHAPES[shape]
    run = imported(journal, document, name)
    refund = {"order": "7", "cents": 900}

    assert (run.status, run.input, run.outcome) == ("ok", story.ASKED, {"value": story.DONE})
    assert [step.kind for step in run.steps[::2]] == ["model"] * 4
    assert [(s.kind, s.name, s.input, s.output, s.effect) for s in run.steps[1::2]] == [
        ("tool", "find_order", {"order": "7"}, story.ORDER, True),
        ("human", "user", {}, "Yes.", False),
        ("tool", "refund", refund, "ok", True),
    ]
    assert {(s.origin, s.status, s.facts["fidelity"]) for s in run.steps} == {
        ("imported", "ok", "replayable")
    }
    assert conversation(run.step(7)) == [
        ("system", story.POLICY, []),
        ("user", story.ASKED, []),
        ("assistant", "", [("find_order", {"order": "7"})]),
        ("tool", story.ORDER, []),
        ("assistant", story.CONFIRM, []),
        ("user", "Yes.", []),
        ("assistant", "", [("refund", refund)]),
        ("tool", "ok", []),
    ]


@pytest.mark.parametrize("shape", ["anthropic", "atif", "codex"])
def test_a_count_is_taken_once_and_a_missing_one_is_absent(journal, shape):
    name, document = SHAPES[shape]
    run = imported(journal, document, name)
    usage = journal.describe(run)["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (10, 2)
    assert (usage["calls_without_counts"], run.step(1).facts["model"]) == (3, "shop-1")
    assert run.step(3).facts["usage"] == {"absent": "the source gives no count"}


def test_tau_gives_tags_and_keeps_the_rest_as_content(journal):
    records = [story.tau(3, 0.0), story.tau(4, 1.0), story.tau(5, None)]
    runs = list(map(journal.show, journal.import_(save("a.json", records)).runs))
    assert [dict(run.tags) for run in runs] == [
        {"task": "3", "trial": "1", "reward": "0"},
        {"task": "4", "trial": "1", "reward": "1"},
        {"task": "5", "trial": "1"},
    ]
    assert runs[0]._recording.noted("source")[0]["raw"]["info"] == {"task": {}}


def test_parallel_calls_with_one_id_get_their_results_in_order(journal):
    reply = story.called("weather", {"city": "Oslo"})
    reply["tool_calls"] += story.called("weather", {"city": "Rome"})["tool_calls"]
    results = [{"role": "tool", "tool_call_id": "call_1", "content": c} for c in ("cold", "warm")]
    run = imported(journal, [{"role": "user", "content": "?"}, reply, *results])
    assert [(s.input["city"], s.output) for s in run.steps[1:]] == [
        ("Oslo", "cold"),
        ("Rome", "warm"),
    ]


def test_a_tools_own_data_keeps_every_key_even_if_it_looks_like_content(journal):
    document = story.anthropic()
    rows = [{"text": "Sleet", "score": 1}, {"url": "a.png", "mime_type": "image/png", "id": 2}]
    document["messages"][2]["content"][0]["content"] = rows
    assert imported(journal, document).step("find_order").output == rows


def test_a_call_without_a_result_has_no_outcome(journal):
    run = imported(journal, story.openai()[:7])
    step = run.step("refund")
    assert (run.status, step.status, step.facts["fidelity"]) == (
        "interrupted",
        "unknown",
        "partial",
    )


def test_a_status_comes_from_the_source_and_never_from_text(journal):
    flagged, worded = story.anthropic(), story.openai()
    flagged["messages"][6]["content"][0]["is_error"] = True
    worded[7]["content"] = "Error: no such order"
    assert imported(journal, flagged).step("refund").status == "error"
    assert imported(journal, worded).step("refund").status == "ok"


def test_copied_context_is_in_the_prompt_and_is_no_step(journal):
    document = story.atif()
    for step in document["steps"][:5]:
        step["is_copied_context"] = True
    run = imported(journal, document)
    assert [step.kind for step in run.steps] == ["model", "tool", "model"]
    assert len(conversation(run.step(1))) == 6


def test_an_embedded_sub_agent_is_a_run_and_its_tokens_count_once(journal):
    inner = {**story.atif(), "trajectory_id": "inner"}
    totals = {"total_prompt_tokens": 20, "total_completion_tokens": 4}
    document = {**story.atif(), "subagent_trajectories": [inner], "final_metrics": totals}
    report = journal.import_(save("a.json", document))
    assert [journal.describe(run)["usage"]["input_tokens"] for run in report.runs] == [10, 10]
    assert journal.show(report.runs[0]).tags["parent_session"] == "session-1"
    assert "states 20 input tokens" in report.found[1].warnings[0]


def test_a_compaction_that_cannot_be_read_makes_later_calls_partial(journal):
    lines = story.codex()
    history = [{"type": "compaction", "encrypted_content": "x"}]
    lines.insert(12, {"type": "compacted", "payload": {"replacement_history": history}})
    run = imported(journal, lines, "a.jsonl")
    assert [s.facts["fidelity"] for s in run.steps[::2]] == ["replayable"] * 2 + ["partial"] * 2
    assert "compacted" in run.step(5).facts["fidelity_reason"]


@pytest.mark.parametrize("line", [9, 11])
@pytest.mark.parametrize("total", [None, {"input_tokens": None, "output_tokens": 2}])
def test_a_count_that_is_sent_again_counts_once_without_its_total(journal, line, total):
    lines = story.codex()
    lines[line]["payload"]["info"] = {**lines[line]["payload"]["info"], "total_token_usage": total}
    steps = imported(journal, lines, "a.jsonl").steps
    counts = [step.facts["usage"].get("input_tokens") for step in steps if step.kind == "model"]
    assert counts == [10, None, None, None]


@pytest.mark.parametrize("lines", [story.codex(), story.codex_exec()])
def test_lines_of_an_unknown_type_are_named_in_a_warning(journal, lines):
    [whole] = journal.import_(save("a.jsonl", lines)).found
    strange = [{"type": "weather", "payload": [1]}, {"type": "tide"}, {"type": "weather"}]
    [run] = journal.import_(save("b.jsonl", [*lines[:2], *strange, *lines[2:]])).found
    assert (whole.warnings, run.id) == ((), whole.id)
    assert run.warnings == (
        "Lines of these types are not read, and are left out: 'weather' (2), 'tide' (1).",
    )


def test_an_unknown_item_of_the_conversation_is_named_and_makes_later_calls_partial(cli, journal):
    lines = story.codex()
    lines.insert(12, {"type": "response_item", "payload": {"type": "whisper"}})
    assert "'response_item/whisper' (1)" in cli("import", str(save("a.jsonl", lines))).stderr
    assert journal.show("last", 5).facts["fidelity"] == "partial"


def test_rollouts_that_were_joined_stay_apart(journal):
    second = story.codex()
    second[0]["payload"]["id"] = "thread-9"
    assert len(journal.import_(save("a.jsonl", story.codex() + second)).runs) == 2


def test_the_exec_stream_has_its_tools_and_tokens_but_no_prompt(journal):
    run = imported(journal, story.codex_exec(), "a.jsonl")
    tool, model = journal.describe(run)["steps"]
    assert (tool["input"], tool["status"]) == ({"command": "make test"}, "error")
    assert tool["output"] == {"aggregated_output": "1 failed", "exit_code": 2}
    assert (model["fidelity"], model["availability"]["input"]) == ("partial", "not_captured")
    assert model["usage"] == {"input_tokens": 50, "output_tokens": 5}
    assert model["reply"]["text"] == story.DONE
