"""Langfuse's observations, and what its integrations with LangChain and LangSmith put in them."""

from __future__ import annotations

from typing import Any

from runback.interop.spans.parsed_span import OTHER, ParsedSpan
from runback.interop.spans.values import count_of, unquoted
from runback.providers.loose import Object, as_dict, as_str, first, objects, structured, total

PREFIXES = ("langfuse.",)

_KINDS = {
    "GENERATION": "model",
    "TOOL": "tool",
    "AGENT": "agent",
    "RETRIEVER": "retrieval",
    "EMBEDDING": "retrieval",
}
_TYPE = "langfuse.observation.type"
_METADATA = "langfuse.observation.metadata"
_INPUT = "langfuse.observation.input"
_OUTPUT = "langfuse.observation.output"
_INPUT_COUNT_KEYS = ("input", "input_tokens", "prompt_tokens")
_OUTPUT_COUNT_KEYS = ("output", "output_tokens", "completion_tokens")


def kind_of(parsed: ParsedSpan) -> str | None:
    if (kind := parsed.text(_TYPE)) is None:
        return None
    # Before Langfuse had a type for tools, they were spans that gave a tool's message.
    return _KINDS.get(kind.upper(), "tool" if _tool_message(parsed) else OTHER)


def read(parsed: ParsedSpan) -> None:
    if parsed.get(_TYPE) is None:
        return
    input_value = unquoted(parsed.content(_INPUT))
    output_value = unquoted(parsed.content(_OUTPUT))
    if parsed.kind == "model":
        parsed.offer_request(_without_tools(parsed, input_value), _INPUT)
        parsed.offer_response(output_value, _OUTPUT)
        parameters = structured(parsed.get("langfuse.observation.model.parameters"))
        parsed.offer_settings(as_dict(parameters))
        parsed.offer_models(parsed.get("langfuse.observation.model.name"))
        _read_usage(parsed)
        return
    if parsed.kind == "tool":
        if message := _tool_message(parsed):
            parsed.call_id = parsed.call_id or as_str(message["tool_call_id"]) or None
            # The input is a Python literal, and the metadata has the same as JSON.
            input_value = as_dict(parsed.get(_METADATA)).get("inputs", input_value)
            output_value = message.get("content")
            if message.get("status") == "error":
                parsed.status = "error"
        wrapped = as_dict(structured(input_value))
        if parsed.get("langsmith.span.kind") and wrapped.keys() == {"input"}:
            input_value = as_dict(wrapped["input"]) or input_value
    parsed.offer_value("input", input_value, _INPUT)
    parsed.offer_value("output", output_value, _OUTPUT)


def _tool_message(parsed: ParsedSpan) -> Object:
    output = as_dict(structured(unquoted(parsed.get(_OUTPUT))))
    return output if output.get("type") == "tool" and "tool_call_id" in output else {}


def _without_tools(parsed: ParsedSpan, input_value: Any) -> Any:
    """The handler for LangChain appends each tool's definition to the prompt, as a message."""
    turns = objects(structured(input_value))
    tools = [
        turn["content"]
        for turn in turns
        if turn.keys() == {"role", "content"}
        and turn["role"] == "tool"
        and as_dict(turn["content"]).keys() & {"function", "input_schema"}
    ]
    parsed.offer_tools(tools)
    return [turn for turn in turns if turn.get("content") not in tools] if tools else input_value


def _read_usage(parsed: ParsedSpan) -> None:
    if parsed.has_counts:
        return
    usage = as_dict(structured(parsed.get("langfuse.observation.usage_details")))
    input_tokens = count_of(first(usage, *_INPUT_COUNT_KEYS))
    output_tokens = count_of(first(usage, *_OUTPUT_COUNT_KEYS))
    # Langfuse counts cached and reasoning tokens separately, unless the total shows otherwise.
    if count_of(first(usage, "total", "total_tokens")) != total(input_tokens, output_tokens):
        if input_tokens is not None:
            input_tokens += _separate_tokens(usage, "input", _INPUT_COUNT_KEYS)
        if output_tokens is not None:
            output_tokens += _separate_tokens(usage, "output", _OUTPUT_COUNT_KEYS)
    parsed.offer_counts(input_tokens, output_tokens)
    # Langfuse keeps another tracer's attributes. They had no counts, so Langfuse estimated these.
    has_other_tracer = any(key.startswith(("gen_ai.", "llm.")) for key in parsed.attributes)
    is_from_langfuse = parsed.span.format == "langfuse"
    parsed.is_estimated = parsed.has_counts and has_other_tracer and is_from_langfuse


def _separate_tokens(usage: Object, side: str, main_keys: tuple[str, ...]) -> int:
    """Adds up counts such as `input_cached_tokens`, which the side's main count leaves out."""
    return sum(count_of(usage[key]) or 0 for key in usage if side in key and key not in main_keys)
