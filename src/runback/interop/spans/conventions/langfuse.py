"""Langfuse's observations, and what its integrations with LangChain and LangSmith put in them."""

from __future__ import annotations

from typing import Any

from runback.interop.spans.reading import OTHER, Reading
from runback.interop.spans.values import count_of, first, structured, unquoted
from runback.providers.loose import Object, as_dict, as_str, objects

_KINDS = {
    "GENERATION": "model",
    "TOOL": "tool",
    "AGENT": "agent",
    "RETRIEVER": "retrieval",
    "EMBEDDING": "retrieval",
}
_TYPE, _METADATA = "langfuse.observation.type", "langfuse.observation.metadata"
_INPUT, _OUTPUT = "langfuse.observation.input", "langfuse.observation.output"
_SIDES = ("input", "prompt"), ("output", "completion")


def kind_of(reading: Reading) -> str | None:
    if (kind := reading.text(_TYPE)) is None:
        return None
    # Before Langfuse had a type for tools, they were spans that gave a tool's message.
    return _KINDS.get(kind.upper(), "tool" if _tool_message(reading) else OTHER)


def read(reading: Reading) -> None:
    if reading.get(_TYPE) is None:
        return
    given, gave = (unquoted(reading.content(key)) for key in (_INPUT, _OUTPUT))
    if reading.kind == "model":
        reading.offer_request(_without_tools(reading, given), _INPUT)
        reading.offer_response(gave, _OUTPUT)
        parameters = structured(reading.get("langfuse.observation.model.parameters"))
        reading.offer_settings(as_dict(parameters))
        reading.offer_models(reading.get("langfuse.observation.model.name"))
        _read_usage(reading)
        return
    if reading.kind == "tool":
        if message := _tool_message(reading):
            reading.call_id = reading.call_id or as_str(message["tool_call_id"]) or None
            # The input is a Python literal, and the metadata has the same as JSON.
            given = as_dict(reading.get(_METADATA)).get("inputs", given)
            gave = message.get("content")
            if message.get("status") == "error":
                reading.status = "error"
        wrapped = as_dict(structured(given))
        if reading.get("langsmith.span.kind") and wrapped.keys() == {"input"}:
            given = as_dict(wrapped["input"]) or given
    reading.offer_value("input", given, _INPUT)
    reading.offer_value("output", gave, _OUTPUT)


def _tool_message(reading: Reading) -> Object:
    output = as_dict(structured(unquoted(reading.get(_OUTPUT))))
    return output if output.get("type") == "tool" and "tool_call_id" in output else {}


def _without_tools(reading: Reading, given: Any) -> Any:
    """The handler for LangChain appends each tool's definition to the prompt, as a message."""
    turns = objects(structured(given))
    tools = [
        turn["content"]
        for turn in turns
        if turn.keys() == {"role", "content"}
        and turn["role"] == "tool"
        and as_dict(turn["content"]).keys() & {"function", "input_schema"}
    ]
    reading.offer_tools(tools)
    return [turn for turn in turns if turn.get("content") not in tools] if tools else given


def _read_usage(reading: Reading) -> None:
    if reading.has_counts:
        return
    usage = as_dict(structured(reading.get("langfuse.observation.usage_details")))
    names = [(side, f"{side}_tokens", f"{other}_tokens") for side, other in _SIDES]
    counts = [count_of(first(usage, *each)) for each in names]
    # Langfuse keeps cached and reasoning tokens apart from the rest, unless the total says not.
    if count_of(first(usage, "total", "total_tokens")) != sum(count or 0 for count in counts):
        for index, each in enumerate(names):
            parts = [count_of(usage[key]) for key in usage if each[0] in key and key not in each]
            if (count := counts[index]) is not None:
                counts[index] = count + sum(part or 0 for part in parts)
    reading.offer_counts(*counts)
    # Another tracer's attributes are kept as they came, so its counts would be among them.
    is_foreign = any(key.startswith(("gen_ai.", "llm.")) for key in reading.attributes)
    reading.is_estimated = reading.has_counts and is_foreign and reading.span.format == "langfuse"
