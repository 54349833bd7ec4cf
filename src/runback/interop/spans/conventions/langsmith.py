"""LangSmith's runs, from LangChain's tracer, from `traceable` and from the wrapped clients."""

from __future__ import annotations

from typing import Any

from runback.interop.spans.conventions import langchain
from runback.interop.spans.parsed_span import OTHER, ParsedSpan
from runback.interop.spans.values import literal
from runback.providers.loose import as_dict, as_str, first

PREFIXES = ("langsmith.run.",)

_KINDS = {"llm": "model", "tool": "tool", "retriever": "retrieval", "embedding": "retrieval"}
_INPUTS = "langsmith.run.inputs"
_OUTPUTS = "langsmith.run.outputs"


def kind_of(parsed: ParsedSpan) -> str | None:
    run_type = parsed.text("langsmith.run.run_type")
    return _KINDS.get(run_type.lower(), OTHER) if run_type else None


def read(parsed: ParsedSpan) -> None:
    extra = as_dict(parsed.get("langsmith.run.extra"))
    metadata = as_dict(extra.get("metadata") or parsed.get("langsmith.run.custom_metadata"))
    thread = first(metadata, "thread_id", "session_id", "conversation_id")
    if thread is not None:
        parsed.thread = str(thread)
    inputs = parsed.get(_INPUTS)
    outputs = parsed.get(_OUTPUTS)
    if parsed.kind == "model":
        # A client that hides inputs or outputs sends an empty object.
        parameters = as_dict(extra.get("invocation_params"))
        langchain.offer_request(parsed, inputs or None, parameters, _INPUTS)
        reply = _unwrapped(outputs or None, "output", "outputs", "message", "messages")
        langchain.offer_response(parsed, reply, _OUTPUTS)
        parsed.offer_models(metadata.get("ls_model_name"))
        langchain.offer_usage(parsed, first(outputs, "usage_metadata"))
        langchain.offer_usage(parsed, metadata.get("usage_metadata"))
        langchain.offer_usage(parsed, parsed.get("langsmith.run.token_usage"))
        parsed.offer_counts(
            parsed.get("langsmith.run.prompt_tokens"), parsed.get("langsmith.run.completion_tokens")
        )
        return
    output = _unwrapped(outputs or None, "output", "outputs")
    if parsed.kind == "tool":
        parsed.call_id = as_str(extra.get("tool_call_id")) or None
        output = langchain.tool_result(parsed, output)
        # LangChain's tracer may write all of a tool's arguments as one text.
        if as_dict(inputs).keys() == {"input"} and metadata.get("ls_method") != "traceable":
            arguments = literal(inputs["input"])
            if isinstance(arguments, dict):
                inputs = arguments
    parsed.offer_value("input", inputs, _INPUTS)
    parsed.offer_value("output", output, _OUTPUTS)


def _unwrapped(outputs: Any, *keys: str) -> Any:
    """A run's outputs must be an object, so the SDK puts any other result under a key."""
    names = as_dict(outputs).keys() - {"usage_metadata"}
    if len(names) == 1 and names <= set(keys):
        return outputs[names.pop()]
    return outputs
