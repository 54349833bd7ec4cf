"""MLflow's spans, from its files or over OTLP. The value of each attribute is JSON text."""

from __future__ import annotations

from typing import Any

from runback.interop.spans.conventions import langchain
from runback.interop.spans.parsed_span import OTHER, ParsedSpan
from runback.interop.spans.prompts import read_prompt, read_reply
from runback.providers.loose import as_dict, as_str, objects, parse

PREFIXES = ("mlflow.",)

_KINDS = {
    **dict.fromkeys(("LLM", "CHAT_MODEL"), "model"),
    **dict.fromkeys(("RETRIEVER", "RERANKER", "EMBEDDING"), "retrieval"),
    "TOOL": "tool",
    "AGENT": "agent",
    "MEMORY": "memory",
}
_INPUTS = "mlflow.spanInputs"
_OUTPUTS = "mlflow.spanOutputs"
_MESSAGES = "mlflow.chat.messages"
_TOOLS = "mlflow.chat.tools"


def kind_of(parsed: ParsedSpan) -> str | None:
    span_type = as_str(_decoded(parsed, "mlflow.spanType")).upper()
    # MLflow gives this type to a span from another tracer, whose own convention may know more.
    if not span_type or (span_type == "UNKNOWN" and parsed.get(_INPUTS) is None):
        return None
    return _KINDS.get(span_type, OTHER)


def read(parsed: ParsedSpan) -> None:
    parsed.thread = as_str(_decoded(parsed, "session.id")) or None
    inputs = _decoded(parsed, _INPUTS)
    outputs = _decoded(parsed, _OUTPUTS)
    if parsed.kind == "model":
        _read_chat(parsed, inputs, outputs)
        return
    if parsed.kind == "tool":
        parsed.call_id = as_str(_decoded(parsed, "tool_call_id")) or None
        outputs = langchain.tool_result(parsed, outputs)
    parsed.offer_value("input", inputs, _INPUTS)
    parsed.offer_value("output", outputs, _OUTPUTS)


def _read_chat(parsed: ParsedSpan, inputs: Any, outputs: Any) -> None:
    langchain.offer_usage(parsed, _decoded(parsed, "mlflow.chat.tokenUsage"))
    # Version 2 lists the prompt and the reply together, in one form for all providers.
    messages = objects(_decoded(parsed, _MESSAGES))
    if messages and messages[-1].get("role") == "assistant" and outputs is not None:
        parsed.offer_reply(read_reply(messages[-1:]))
        messages = messages[:-1]
    parameters = as_dict(_decoded(parsed, "invocation_params"))
    langchain.offer_request(parsed, inputs, parameters, _INPUTS)
    parsed.offer_prompt(read_prompt(messages or None), _MESSAGES)
    langchain.offer_response(parsed, outputs, _OUTPUTS)
    parsed.offer_tools(_decoded(parsed, _TOOLS), _TOOLS)
    parsed.offer_models(_decoded(parsed, "mlflow.llm.model"))


def _decoded(parsed: ParsedSpan, key: str) -> Any:
    value = parsed.get(key)
    return parse(value, value) if isinstance(value, str) else value
