"""Capture and import understand the same spellings of a message."""

import pytest

from runback.providers import named
from runback.providers.calls import offered_tools
from runback.providers.chat_format import canonical_messages, canonical_tools, from_message
from runback.providers.conversation import Message, ToolCall

ARGUMENTS = {"city": "Oslo"}
CALLED = Message("assistant", "", (ToolCall("weather", ARGUMENTS, "c1"),))
SCHEMA = {"type": "object"}


def calling(**fields):
    return {"role": "assistant", **fields}, CALLED


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"role": "human", "content": "Hi"}, Message("user", "Hi")),
        ({"role": "AI", "content": "Hi"}, Message("assistant", "Hi")),
        ({"role": "user", "content": [{"type": "text", "content": "Hi"}]}, Message("user", "Hi")),
        calling(tool_calls=[{"id": "c1", "name": "weather", "args": ARGUMENTS}]),
        calling(tool_calls=[{"id": "c1", "custom": {"name": "weather", "input": ARGUMENTS}}]),
        calling(content=[{"type": "tool_use", "id": "c1", "name": "weather", "input": ARGUMENTS}]),
        calling(content=[{"functionCall": {"id": "c1", "name": "weather", "args": ARGUMENTS}}]),
        calling(content=[{"toolUse": {"toolUseId": "c1", "name": "weather", "input": ARGUMENTS}}]),
    ],
)
def test_a_message_reads_the_same_captured_or_imported(written, meant):
    assert named("openai.chat").prompt("", {"messages": [written]}).messages == (meant,)
    lacks = []
    assert canonical_messages([written], lacks) == [from_message(meant)]
    assert lacks == []


@pytest.mark.parametrize(
    "written",
    [
        {"name": "weather", "input_schema": SCHEMA},
        {"toolSpec": {"name": "weather", "parameters": SCHEMA}},
        {"functionDeclarations": [{"name": "weather", "parametersJsonSchema": SCHEMA}]},
        {"type": "namespace", "name": "sky", "tools": [{"name": "weather", "parameters": SCHEMA}]},
    ],
)
def test_a_tool_reads_the_same_captured_or_imported(written):
    assert offered_tools({"tools": [written]})["weather"]["parameters"] == SCHEMA
    function = {"name": "weather", "parameters": SCHEMA}
    assert canonical_tools([written]) == [{"type": "function", "function": function}]
