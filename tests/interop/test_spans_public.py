"""Traces that other people published. The figures are sums over each file's own fields."""

import json
from pathlib import Path

import pytest
from msgspec import UNSET

from tests.support.spans import totals, trace_of

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data is absent")

EXPECTED = {
    # Model calls, tool calls, tokens in and out, and how many of the calls have prompt and reply.
    "GOOGLE_trace": (3, 3, 2251, 86, 1),
    "LANGCHAIN_trace": (4, 2, 1262, 125, 1),
    "LLAMA_INDEX_trace": (5, 3, 1308, 255, 1),
    "OPENAI_trace": (3, 2, 1020, 76, 1),
    "TINYAGENT_trace": (4, 3, 1369, 156, 1),
    "helm": (2, 1, 3776, 130, 2),
    "helm_3": (2, 1, 4047, 803, 2),
    "tempo_export_with_batches": (2, 1, 4648, 129, 2),
    "autogen_live_spans": (0, 1, None, None, 0),
    # Only the agent has counts, and its 4 leaves out the tokens read from and put in the cache.
    "claude_adot_spans": (1, 4, 4 + 29447 + 2861, 767, 0),
    "openai_agents_genai_live_spans": (8, 5, 1870, 253, 8),
    "openai_agents_openinference_live_spans": (5, 4, 1228, 194, 5),
    "pydantic_ai_live_spans": (2, 1, 1251, 78, 2),
    "smolagents_live_spans": (2, 2, 6256, 163, 2),
    "smol_deep_research_agent": (6, 0, 17952, 7122, 6),
    "agno-2025-06-11.trace": (2, 1, 826, 245, 2),
    "autogen-2025-06-06.trace": (1, 0, 41, 3, 1),
    # Of five generations, two only say that the third call succeeded and ended.
    "beeai-2025-08-01.trace": (3, 2, 5542, None, 1),
    "claude-agent-2025-12-22.trace": (4, 2, 34, 232, 1),
    "crewai-2025-07-11.trace": (1, 0, 190, 164, 1),
    "google-gemini-2025-08-01.trace": (1, 0, 6, 2055, 1),
    "koog-2025-08-26.trace": (2, 2, 215, 125, 2),
    "langgraph-python-2025-08-22.trace": (2, 1, 168, 66, 2),
    "microsoft-agent-2025-12-17.trace": (2, 1, 293, 106, 2),
    "pydantic-ai-2025-06-06.trace": (1, 0, 31, 96, 1),
    "pydantic-ai-tools-2025-12-04.trace": (4, 3, 1315, 209, 4),
    "pydantic-ai-with-gemini-2025-12-24.trace": (1, 0, 40, 159, 1),
}
FILES = {
    file.stem: file
    for folder in ("otlp-*", "otel-*", "langfuse")
    for file in DATA.glob(f"{folder}/*.json")
}


def load(name):
    return json.loads(FILES[name].read_bytes())


def texts_in(value):
    """Every string of a document, however many times it was encoded."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif isinstance(value, str):
        yield value
        if value[:1] in ('"', "[", "{"):
            try:
                yield from texts_in(json.loads(value))
            except ValueError:
                return


def test_every_file_is_accounted_for():
    assert FILES.keys() == EXPECTED.keys()


@pytest.mark.parametrize("name", EXPECTED)
def test_steps_contents_and_totals(name):
    trace = trace_of(document := load(name))
    chats = [step.chat for step in trace.steps if step.kind == "model"]
    tools = [step for step in trace.steps if step.kind == "tool"]
    whole = [chat for chat in chats if chat.messages and chat.reply]
    assert (len(chats), len(tools), *totals(trace), len(whole)) == EXPECTED[name]
    assert trace.status == "ok"
    assert not any("unknown dialect" in warning for warning in trace.warnings)
    if name != "autogen_live_spans":
        assert all(isinstance(step.input, dict) and step.output is not UNSET for step in tools)
    texts = set(texts_in(document))
    for step in trace.steps:
        if step.chat and not step.lacks:
            messages = [*(step.chat.messages or ()), *filter(None, [step.chat.reply])]
            assert {message["content"] for message in messages} - {None} <= texts


@pytest.mark.parametrize("name", ["helm", "helm_3"])
def test_two_tracers_of_one_call_agree_with_the_inner_one(name):
    spans = sorted(load(name)["data"][0]["spans"], key=lambda span: span["startTime"])
    *_, last = (span for span in spans if span["operationName"] == "openai.chat")
    tags = {tag["key"]: tag["value"] for tag in last["tags"]}
    asked, tool, answered = trace_of(load(name)).steps
    assert [message["content"] for message in answered.chat.messages] == [
        tags.get(f"gen_ai.prompt.{index}.content") for index in range(4)
    ]
    assert answered.chat.messages[2] == asked.chat.reply
    assert answered.chat.reply["content"] == tags["gen_ai.completion.0.content"]
    assert tool.call_id == tags["gen_ai.prompt.3.tool_call_id"]
    assert tool.input == json.loads(tags["gen_ai.prompt.2.tool_calls.0.arguments"])


@pytest.mark.parametrize(
    ("name", "tool", "arguments", "result"),
    [
        ("OPENAI_trace", "write_file", {"text": "2025"}, {}),
        ("koog-2025-08-26.trace", "ByeTool", {"name": "Bob"}, "Bye my dear Bob!"),
        ("openai_agents_openinference_live_spans", "multiply_numbers", {"a": 42, "b": 17}, "714"),
        (
            "openai_agents_genai_live_spans",
            "lookup_stock_price",
            {"ticker": "AMZN"},
            "AMZN: $240.98",
        ),
    ],
)
def test_a_tools_arguments_and_result(name, tool, arguments, result):
    [step] = [step for step in trace_of(load(name)).steps if step.name == tool]
    assert (step.input, step.output) == (arguments, result)


def test_only_the_steps_whose_source_has_lost_something_lack_anything():
    lacking = {name: sum(bool(step.lacks) for step in trace_of(load(name)).steps) for name in FILES}
    assert {name: count for name, count in lacking.items() if count} == {
        "claude_adot_spans": 1,
        "agno-2025-06-11.trace": 1,
        "autogen-2025-06-06.trace": 1,
        "beeai-2025-08-01.trace": 1,
        "claude-agent-2025-12-22.trace": 3,
        "microsoft-agent-2025-12-17.trace": 1,
    }
