import json

import pytest

from tests.support.trajectories import imported, prompt, save

CALL = {"name": "add", "args": {"a": 1}, "id": "c"}
LANGCHAIN = [
    ("human", "HumanMessage", {"content": "Sum?"}),
    ("ai", "AIMessage", {"content": "", "tool_calls": [CALL]}),
    ("tool", "ToolMessage", {"content": "2", "tool_call_id": "c"}),
    ("ai", "AIMessage", {"content": "Two."}),
]
SHAPES = {
    "model_dump": [{"type": kind, **fields} for kind, _, fields in LANGCHAIN],
    "messages_to_dict": [{"type": kind, "data": fields} for kind, _, fields in LANGCHAIN],
    "dumpd": [{"type": "constructor", "id": [name], "kwargs": f} for _, name, f in LANGCHAIN],
    "capitals": [{"role": kind.upper(), **fields} for kind, _, fields in LANGCHAIN],
    "sharegpt": [
        {"from": "human", "value": "Sum?"},
        {"from": "function_call", "value": json.dumps({"name": "add", "arguments": {"a": 1}})},
        {"from": "observation", "value": "2"},
        {"from": "gpt", "value": "Two."},
    ],
    "autogen": [
        {"type": "TextMessage", "source": "user", "content": "Sum?"},
        {"type": "ToolCallRequestEvent", "source": "adder", "content": [CALL]},
        {"type": "ToolCallExecutionEvent", "content": [{"call_id": "c", "content": "2"}]},
        {"type": "ToolCallSummaryMessage", "source": "adder", "content": "2"},
        {"type": "TextMessage", "source": "adder", "content": "Two."},
    ],
    "ag2": [
        {"role": "user", "name": "user_proxy", "content": "Sum?"},
        {"role": "assistant", "name": "adder", "tool_calls": [CALL]},
        {"role": "tool", "content": "", "tool_responses": [{"tool_call_id": "c", "content": "2"}]},
        {"role": "user", "name": "checker", "content": "Two."},
    ],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_frameworks_messages_give_the_same_run(journal, shape):
    run = imported(journal, {"history": SHAPES[shape]})
    assert [step.kind for step in run.steps] == ["model", "tool", "model"]
    assert (run.input, run.outcome) == ("Sum?", {"value": "Two."})
    assert (run.step("add").input, run.step("add").output) == ({"a": 1}, "2")
    assert journal.import_(save("a.jsonl", SHAPES[shape])).runs == [run.id]


@pytest.mark.parametrize(
    ("speakers", "kinds"),
    [
        (["human", "Orchestrator (-> WebSurfer)", "WebSurfer", " USER."], "model model human"),
        (["assistant:Maths", "user:Computer_terminal", "user:Checker"], "model tool model"),
        (["user:Maths", "user:Checker", "user:Maths", "user:Admin"], "model model model human"),
        (["user:ann", "assistant", "user:bo", "assistant"], "model human model"),
        (["user:ann", "assistant:shop", "user:ann", "assistant:shop"], "model human model"),
    ],
)
def test_agents_are_told_from_people(journal, speakers, kinds):
    turns = []
    for number, speaker in enumerate(speakers):
        role, _, name = speaker.partition(":")
        turns.append({"role": role, "name": name or None, "content": str(number)})
    run = imported(journal, turns)
    assert [step.kind for step in run.steps] == kinds.split()
    assert prompt(run.steps[-2] if kinds.endswith("human") else run.steps[-1])[0] == "0"
