"""The Vercel AI SDK's `ai.*` attributes.

A function such as `generateText` has a span, which is an agent. Each request to the provider has a
span inside it, such as `ai.generateText.doGenerate`, and so has each tool.
"""

from __future__ import annotations

import re
from typing import Any

from runback.interop.spans.parsed_span import OTHER, ParsedSpan
from runback.interop.spans.prompts import read_prompt, read_reply
from runback.interop.spans.values import with_prefix
from runback.providers.loose import Object, as_dict, as_list, first, objects, structured

PREFIXES = ("ai.",)

_OPERATIONS = (
    (re.compile(r"ai\.\w+\.do(Generate|Stream)\b"), "model"),
    (re.compile(r"ai\.\w+\.do(Embed|Rerank)\b"), "retrieval"),
    (re.compile(r"ai\.(generate|stream)(Text|Object)\b"), "agent"),
    (re.compile(r"ai\.toolCall\b"), "tool"),
    (re.compile(r"ai\.(embed|embedMany|rerank)\b"), OTHER),
)
_MESSAGES = "ai.prompt.messages"
_TOOLS = "ai.prompt.tools"
_TEXTS = ("ai.response.text", "ai.response.object", "ai.result.text", "ai.result.object")
_CALLS = ("ai.response.toolCalls", "ai.result.toolCalls")
_THREADS = ("sessionId", "threadId", "conversationId", "session_id", "thread_id")


def kind_of(parsed: ParsedSpan) -> str | None:
    operation = parsed.text("ai.operationId", "operation.name") or parsed.span.name
    return next((kind for pattern, kind in _OPERATIONS if pattern.match(operation)), None)


def read(parsed: ParsedSpan) -> None:
    thread = parsed.get(*(f"ai.telemetry.metadata.{name}" for name in _THREADS))
    if thread is not None:
        parsed.thread = str(thread)
    if parsed.kind in ("model", "agent"):
        usage = with_prefix(parsed.attributes, "ai.usage")
        parsed.offer_models(parsed.get("ai.model.id"), parsed.get("ai.response.model"))
        parsed.offer_counts(
            first(usage, "inputTokens", "promptTokens"),
            first(usage, "outputTokens", "completionTokens"),
            usage.get("cachedInputTokens"),
        )
    if parsed.kind == "model":
        _read_chat(parsed)
    elif parsed.kind == "agent":
        parsed.name = parsed.name or parsed.text("ai.telemetry.functionId")
        parsed.offer_value("input", parsed.get("ai.prompt"), "ai.prompt")
        parsed.offer_value("output", parsed.get(*_TEXTS))
    elif parsed.kind == "tool":
        parsed.name = parsed.name or parsed.text("ai.toolCall.name")
        parsed.call_id = parsed.call_id or parsed.text("ai.toolCall.id")
        for key in ("ai.toolCall.args", "ai.toolCall.input"):
            parsed.offer_value("input", parsed.get(key), key)
        for key in ("ai.toolCall.result", "ai.toolCall.output"):
            parsed.offer_json_output(key)
    elif parsed.kind == "retrieval":
        parsed.offer_value("input", parsed.get("ai.values", "ai.documents"))
        parsed.offer_value("output", parsed.get("ai.embeddings", "ai.ranking"))


def _read_chat(parsed: ParsedSpan) -> None:
    messages = [_message(each) for each in objects(parsed.json(_MESSAGES))]
    parsed.offer_prompt(read_prompt(messages or None, known=parsed.known_messages), _MESSAGES)
    reply = {"role": "assistant", "content": parsed.get(*_TEXTS)}
    for key in _CALLS:
        if calls := objects(parsed.json(key)):
            reply["tool_calls"] = calls
    parsed.offer_reply(read_reply([reply]))
    parsed.offer_tools(as_list(structured(parsed.get(_TOOLS))), _TOOLS)
    settings = with_prefix(parsed.attributes, "ai.settings")
    parsed.offer_settings(
        {**settings, "max_tokens": first(settings, "maxTokens", "maxOutputTokens")}
    )


def _message(message: Object) -> Object:
    if not isinstance(message.get("content"), list):
        return message
    return {**message, "content": [_part(part) for part in message["content"]]}


def _part(part: Any) -> Any:
    """Since version 5, a tool's result is wrapped in an object that names its type."""
    output = as_dict(first(part, "output"))
    if first(part, "type") == "tool-result" and output.keys() >= {"type", "value"}:
        return {**part, "output": output["value"]}
    return part
