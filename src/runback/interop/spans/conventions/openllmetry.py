"""OpenLLMetry, and the first GenAI conventions, which it follows: `gen_ai.prompt.N.role`."""

from __future__ import annotations

from msgspec import UNSET

from runback.interop.spans.parsed_span import OTHER, ParsedSpan
from runback.interop.spans.prompts import read_prompt, read_reply
from runback.interop.spans.values import indexed, with_prefix
from runback.providers.loose import Object, as_dict, objects, structured

PREFIXES = ("traceloop.", "llm.request.", "gen_ai.prompt", "gen_ai.completion")

_KINDS = {"tool": "tool", "agent": "agent", "workflow": OTHER, "task": OTHER}
_REQUESTS = {
    "chat": "model",
    "completion": "model",
    "embedding": "retrieval",
    "rerank": "retrieval",
}
_PROMPT = "gen_ai.prompt"
_COMPLETION = "gen_ai.completion"
_TOOLS = "llm.request.functions"
_BLOCK_KEYS = {
    # A content block of each type has this key, which tells the block from a tool's own data.
    "text": "text",
    "image_url": "image_url",
    "image": "source",
    "tool_use": "input",
    "tool_result": "tool_use_id",
    "thinking": "thinking",
}


def kind_of(parsed: ParsedSpan) -> str | None:
    kind = _KINDS.get(parsed.text("traceloop.span.kind") or "")
    return _REQUESTS.get(parsed.text("llm.request.type") or "", kind)


def read(parsed: ParsedSpan) -> None:
    if parsed.kind != "model":
        _read_entity(parsed)
        return
    turns, lacks = parsed.listed(_PROMPT)
    prompt = read_prompt(
        [_turn(turn, "user") for turn in turns] or None, known=parsed.known_messages
    )
    prompt.lacks += lacks
    parsed.offer_prompt(prompt, _PROMPT)
    turns, _ = parsed.listed(_COMPLETION)
    parsed.offer_reply(read_reply([_turn(turn, "assistant") for turn in turns]), _COMPLETION)
    parsed.offer_tools(parsed.listed(_TOOLS)[0], _TOOLS)
    parsed.offer_settings(with_prefix(parsed.attributes, "llm.request"))
    parsed.offer_attributes(_PROMPT, _COMPLETION)


def _read_entity(parsed: ParsedSpan) -> None:
    parsed.name = parsed.name or parsed.text("traceloop.entity.name")
    parsed.offer_attributes("traceloop.entity.input", "traceloop.entity.output")
    parsed.offer_attributes(_PROMPT, _COMPLETION)
    # For LangChain, these hold the arguments of the callback that saw the tool.
    if parsed.kind == "tool" and "input_str" in as_dict(parsed.input):
        parsed.input = parsed.input.get("inputs") or parsed.input["input_str"]
        parsed.output = as_dict(parsed.output).get("output", UNSET)


def _turn(fields: Object, role: str) -> Object:
    turn = {"role": role, **fields, "tool_calls": list(indexed(fields, "tool_calls").values())}
    if call := with_prefix(fields, "function_call"):
        turn["tool_calls"] = [call]
    # Content that is not plain text is written as JSON. Koog writes its tool calls there too.
    parts = objects(structured(fields.get("content")))
    if parts and all(part.get("type") == "function" and "function" in part for part in parts):
        return {"role": "assistant", "tool_calls": parts}
    if parts and all(_is_block(part) for part in parts):
        turn["content"] = parts
    return turn


def _is_block(part: Object) -> bool:
    return any(part.get("type") == kind and key in part for kind, key in _BLOCK_KEYS.items())
