"""OpenInference, the conventions of Arize and Phoenix."""

from __future__ import annotations

from typing import Any

from runback.interop.spans.parsed_span import OTHER, ParsedSpan
from runback.interop.spans.prompts import read_prompt, read_reply
from runback.interop.spans.values import indexed, with_prefix
from runback.providers.loose import Object, as_dict, as_list, first, structured

PREFIXES = (
    "openinference.",
    "llm.",
    "tool.",
    "tool_call.",
    "agent.",
    "graph.",
    "retrieval.",
    "input.",
    "output.",
)

_KINDS = {
    "LLM": "model",
    "TOOL": "tool",
    "AGENT": "agent",
    **dict.fromkeys(("RETRIEVER", "RERANKER", "EMBEDDING"), "retrieval"),
}
_INPUT = "llm.input_messages"
_OUTPUT = "llm.output_messages"
_TOOLS = "llm.tools"


def kind_of(parsed: ParsedSpan) -> str | None:
    kind = parsed.text("openinference.span.kind")
    return _KINDS.get(kind.upper(), OTHER) if kind else None


def read(parsed: ParsedSpan) -> None:
    counts = with_prefix(parsed.attributes, "llm.token_count")
    cached = (counts.get(f"prompt_details.cache_{verb}") for verb in ("read", "write"))
    # A span may repeat the count of the prompt in another convention, without the cached tokens.
    if "prompt" in counts and not parsed.is_native:
        parsed.chat.input_tokens = None
    parsed.offer_counts(counts.get("prompt"), counts.get("completion"), *cached)
    if parsed.kind == "model":
        _read_chat(parsed)
    elif parsed.kind == "tool":
        parsed.name = parsed.name or parsed.text("tool.name")
        parsed.call_id = parsed.call_id or parsed.text("tool.id", "tool_call.id")
    elif parsed.kind == "agent":
        parsed.name = parsed.name or parsed.text("agent.name", "graph.node.id")
    elif documents := parsed.listed("retrieval.documents")[0]:
        found = [with_prefix(document, "document") for document in documents]
        parsed.offer_value("output", found, "retrieval.documents")
    parsed.offer_attributes("input.value", "output.value")
    if parsed.kind == "tool":
        parsed.input = _by_name(parsed.input, as_dict(structured(parsed.get("tool.parameters"))))
    # This is the model that answered where the tracer could tell, and else the one asked for.
    name = parsed.text("llm.model_name")
    parsed.offer_models(name, name if parsed.chat.model not in (None, name) else None)


def _read_chat(parsed: ParsedSpan) -> None:
    turns, lacks = parsed.listed(_INPUT)
    prompt = read_prompt(
        [_turn(turn, "user") for turn in turns] or None, known=parsed.known_messages
    )
    prompt.lacks += lacks
    parsed.offer_prompt(prompt, _INPUT)
    turns, lacks = parsed.listed(_OUTPUT)
    reply = read_reply([_turn(turn, "assistant") for turn in turns])
    reply.lacks += lacks
    parsed.offer_reply(reply, _OUTPUT)
    tools, lacks = parsed.listed(_TOOLS)
    parsed.offer_tools([tool.get("tool.json_schema") for tool in tools], _TOOLS)
    if tools and _TOOLS not in parsed.taken:
        lacks.append(f"a definition in {_TOOLS} could not be read")
    parsed.lacks += lacks
    parameters = as_dict(parsed.json("llm.invocation_parameters"))
    asked = parsed.get("llm.request.model_name") or first(parameters, "model", "model_name")
    parsed.offer_models(asked, parsed.get("llm.response.model_name"))
    parsed.offer_settings(parameters)
    parsed.offer_tools(parameters.get("tools"))


def _turn(flattened: Object, role: str) -> Object:
    fields = with_prefix(flattened, "message")
    parts = [with_prefix(part, "message_content") for part in indexed(fields, "contents").values()]
    calls = [with_prefix(call, "tool_call") for call in indexed(fields, "tool_calls").values()]
    if name := fields.get("function_call_name"):
        arguments = fields.get("function_call_arguments_json")
        calls.append({"function.name": name, "function.arguments": arguments})
    # Some tracers list a call among the contents as well.
    parts = [part for part in parts if part.get("type") != "tool_use"]
    for part in parts:
        if "image.image.url" in part:
            part["url"] = part["image.image.url"]
    return {
        "role": role,
        **fields,
        "content": parts or fields.get("content"),
        "tool_calls": [{"id": call.get("id"), **with_prefix(call, "function")} for call in calls],
    }


def _by_name(value: Any, parameters: Object) -> Any:
    """Names a tool's arguments. A tracer that wraps a function sees only `args` and `kwargs`."""
    fields = as_dict(value)
    if not {"args", "kwargs"} <= fields.keys() <= {"args", "kwargs", "sanitize_inputs_outputs"}:
        return value
    args = as_list(fields["args"])
    names = list(as_dict(parameters.get("properties")) or parameters)
    if len(args) > len(names):
        return value
    return {**dict(zip(names, args, strict=False)), **as_dict(fields["kwargs"])}
