"""OpenLLMetry, and the first GenAI conventions, which it follows: `gen_ai.prompt.N.role`."""

from __future__ import annotations

from msgspec import UNSET

from runback.interop.spans.prompts import read_prompt, read_reply
from runback.interop.spans.reading import OTHER, Reading
from runback.interop.spans.values import below, indexed, structured
from runback.providers.loose import Object, as_dict, objects

_KINDS = {"tool": "tool", "agent": "agent", "workflow": OTHER, "task": OTHER}
_REQUESTS = {
    "chat": "model",
    "completion": "model",
    "embedding": "retrieval",
    "rerank": "retrieval",
}
_PROMPT, _COMPLETION, _TOOLS = "gen_ai.prompt", "gen_ai.completion", "llm.request.functions"


def kind_of(reading: Reading) -> str | None:
    kind = _KINDS.get(reading.text("traceloop.span.kind") or "")
    return _REQUESTS.get(reading.text("llm.request.type") or "", kind)


def read(reading: Reading) -> None:
    if reading.kind != "model":
        _read_entity(reading)
        return
    turns, lacks = reading.listed(_PROMPT)
    prompt = read_prompt([_turn(turn, "user") for turn in turns] or None)
    prompt.lacks += lacks
    reading.offer_prompt(prompt, _PROMPT)
    turns, _ = reading.listed(_COMPLETION)
    reading.offer_reply(read_reply([_turn(turn, "assistant") for turn in turns]), _COMPLETION)
    reading.offer_tools(reading.listed(_TOOLS)[0], _TOOLS)
    reading.offer_settings(below(reading.attributes, "llm.request"))
    reading.offer_attributes(_PROMPT, _COMPLETION)


def _read_entity(reading: Reading) -> None:
    reading.name = reading.name or reading.text("traceloop.entity.name")
    reading.offer_attributes("traceloop.entity.input", "traceloop.entity.output")
    reading.offer_attributes(_PROMPT, _COMPLETION)
    # For LangChain, these hold the arguments of the callback that saw the tool.
    if reading.kind == "tool" and "input_str" in as_dict(reading.input):
        reading.input = reading.input.get("inputs") or reading.input["input_str"]
        reading.output = as_dict(reading.output).get("output", UNSET)


def _turn(fields: Object, role: str) -> Object:
    turn = {"role": role, **fields, "tool_calls": list(indexed(fields, "tool_calls").values())}
    if call := below(fields, "function_call"):
        turn["tool_calls"] = [call]
    # Content that is no plain text is written as JSON. Koog writes its tool calls there too.
    parts = objects(structured(fields.get("content")))
    if parts and all(part.get("type") == "function" and "function" in part for part in parts):
        return {"role": "assistant", "tool_calls": parts}
    if parts and all(_is_block(part) for part in parts):
        turn["content"] = parts
    return turn


def _is_block(part: Object) -> bool:
    keys = {"text": "text", "image_url": "image_url", "image": "source"}
    keys |= {"tool_use": "input", "tool_result": "tool_use_id", "thinking": "thinking"}
    return any(part.get("type") == kind and key in part for kind, key in keys.items())
