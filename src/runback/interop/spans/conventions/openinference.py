"""OpenInference, the conventions of Arize and Phoenix."""

from __future__ import annotations

from typing import Any

from runback.interop.spans.prompts import read_prompt, read_reply
from runback.interop.spans.reading import OTHER, Reading
from runback.interop.spans.values import below, first, indexed, structured
from runback.providers.loose import Object, as_dict, as_list

_KINDS = {
    "LLM": "model",
    "TOOL": "tool",
    "AGENT": "agent",
    **dict.fromkeys(("RETRIEVER", "RERANKER", "EMBEDDING"), "retrieval"),
}
_INPUT, _OUTPUT, _TOOLS = "llm.input_messages", "llm.output_messages", "llm.tools"


def kind_of(reading: Reading) -> str | None:
    kind = reading.text("openinference.span.kind")
    return _KINDS.get(kind.upper(), OTHER) if kind else None


def read(reading: Reading) -> None:
    counts = below(reading.attributes, "llm.token_count")
    cached = (counts.get(f"prompt_details.cache_{verb}") for verb in ("read", "write"))
    # A span may repeat the count of the prompt in another dialect, without the cached tokens.
    if "prompt" in counts and not reading.is_exact:
        reading.chat.input_tokens = None
    reading.offer_counts(counts.get("prompt"), counts.get("completion"), *cached)
    if reading.kind == "model":
        _read_chat(reading)
    elif reading.kind == "tool":
        reading.name = reading.name or reading.text("tool.name")
        reading.call_id = reading.call_id or reading.text("tool.id", "tool_call.id")
    elif reading.kind == "agent":
        reading.name = reading.name or reading.text("agent.name", "graph.node.id")
    elif documents := reading.listed("retrieval.documents")[0]:
        found = [below(document, "document") for document in documents]
        reading.offer_value("output", found, "retrieval.documents")
    reading.offer_attributes("input.value", "output.value")
    if reading.kind == "tool":
        reading.input = _by_name(reading.input, as_dict(structured(reading.get("tool.parameters"))))
    # This is the model that answered where the tracer could tell, and else the one asked for.
    name = reading.text("llm.model_name")
    reading.offer_models(name, name if reading.chat.model not in (None, name) else None)


def _read_chat(reading: Reading) -> None:
    turns, lacks = reading.listed(_INPUT)
    prompt = read_prompt([_turn(turn, "user") for turn in turns] or None)
    prompt.lacks += lacks
    reading.offer_prompt(prompt, _INPUT)
    turns, lacks = reading.listed(_OUTPUT)
    reply = read_reply([_turn(turn, "assistant") for turn in turns])
    reply.lacks += lacks
    reading.offer_reply(reply, _OUTPUT)
    tools, lacks = reading.listed(_TOOLS)
    reading.offer_tools([tool.get("tool.json_schema") for tool in tools], _TOOLS)
    if tools and _TOOLS not in reading.taken:
        lacks.append(f"a definition in {_TOOLS} could not be read")
    reading.lacks += lacks
    parameters = as_dict(reading.json("llm.invocation_parameters"))
    asked = reading.get("llm.request.model_name") or first(parameters, "model", "model_name")
    reading.offer_models(asked, reading.get("llm.response.model_name"))
    reading.offer_settings(parameters)
    reading.offer_tools(parameters.get("tools"))


def _turn(flattened: Object, role: str) -> Object:
    fields = below(flattened, "message")
    parts = [below(part, "message_content") for part in indexed(fields, "contents").values()]
    calls = [below(call, "tool_call") for call in indexed(fields, "tool_calls").values()]
    if name := fields.get("function_call_name"):
        arguments = fields.get("function_call_arguments_json")
        calls.append({"function.name": name, "function.arguments": arguments})
    # Some tracers list a call among the contents as well.
    parts = [part for part in parts if part.get("type") != "tool_use"]
    return {
        "role": role,
        **fields,
        "content": [
            {**part, "url": part.get("image.image.url")} if "image.image.url" in part else part
            for part in parts
        ]
        or fields.get("content"),
        "tool_calls": [{"id": call.get("id"), **below(call, "function")} for call in calls],
    }


def _by_name(value: Any, parameters: Object) -> Any:
    """A tracer that wraps a function sees `args` and `kwargs`."""
    fields = as_dict(value)
    if not {"args", "kwargs"} <= fields.keys() <= {"args", "kwargs", "sanitize_inputs_outputs"}:
        return value
    args, names = as_list(fields["args"]), list(as_dict(parameters.get("properties")) or parameters)
    if len(args) > len(names):
        return value
    return {**dict(zip(names, args, strict=False)), **as_dict(fields["kwargs"])}
