"""What LangChain hands to a tracer's callbacks. LangSmith and MLflow both keep it as it is."""

from __future__ import annotations

from typing import Any

from runback.interop.spans.parsed_span import ParsedSpan
from runback.interop.spans.prompts import read_reply
from runback.providers.loose import Object, as_dict, as_list, as_str, first, objects, show

_ROLES = {
    "SystemMessage": "system",
    "HumanMessage": "user",
    "AIMessage": "assistant",
    "ToolMessage": "tool",
    "FunctionMessage": "tool",
}


def offer_request(parsed: ParsedSpan, request: Any, parameters: Object, source: str) -> None:
    """Offers a model's input, which is a provider's request if LangChain did not make the call."""
    if isinstance(request, dict) and "messages" in request:
        request = {**request, "messages": _messages(request["messages"], parsed)}
    elif isinstance(request, list):
        request = _messages(request, parsed)
    parsed.offer_request(request, source)
    parsed.offer_models(first(parameters, "model", "model_name", "model_id"))
    parsed.offer_tools(first(parameters, "tools", "functions"))
    parsed.offer_settings(parameters)


def offer_response(parsed: ParsedSpan, response: Any, source: str) -> None:
    """Offers a model's output: LangChain's generations, a provider's response, or a message."""
    if not as_dict(response).get("generations"):
        parsed.offer_response(response, source)
        # A response that was stored and exported again may no longer be valid for its provider.
        choices = objects(first(response, "choices"))
        if choices and not parsed.reply.messages:
            parsed.offer_reply(read_reply(choices[0].get("message")))
        return
    generation = response["generations"]
    while isinstance(generation, list) and generation:
        generation = generation[0]
    text = as_dict(generation).get("text")
    message = _message(as_dict(generation).get("message") or {"role": "ai", "content": text})
    parsed.offer_reply(read_reply([message]), source)
    metadata = as_dict(first(message, "response_metadata"))
    totals = as_dict(first(response, "llm_output", "llmOutput"))
    parsed.offer_models(answered=first({**totals, **metadata}, "model_name", "model"))
    offer_usage(parsed, first(message, "usage_metadata"))
    offer_usage(parsed, first(totals, "token_usage", "tokenUsage", "usage"))


def offer_usage(parsed: ParsedSpan, usage: Any) -> None:
    parsed.offer_counts(
        first(usage, "input_tokens", "prompt_tokens", "promptTokens"),
        first(usage, "output_tokens", "completion_tokens", "completionTokens"),
    )


def tool_result(parsed: ParsedSpan, output: Any) -> Any:
    """Returns a tool's own result. A message around it also gives the call's id and status."""
    message = as_dict(_message(output))
    if "tool_call_id" not in message or first(message, "role", "type") != "tool":
        return output
    parsed.call_id = parsed.call_id or as_str(message["tool_call_id"]) or None
    if message.get("status") == "error":
        parsed.status = "error"
        parsed.span.message = parsed.span.message or show(message.get("content"))
    return message.get("content")


def _messages(listed: Any, parsed: ParsedSpan) -> Any:
    if not isinstance(listed, list):
        return listed
    if listed and all(isinstance(item, list) for item in listed):
        if len(listed) > 1:
            parsed.lacks.append("it is a batch of prompts, of which only the first is read")
        listed = listed[0]
    return [_message(item) for item in listed]


def _message(value: Any) -> Any:
    """Returns a message's fields, with a role even if only the message's class shows it."""
    if not isinstance(value, dict):
        return value
    fields = as_dict(first(value, "kwargs", "data")) or value
    names = [*as_list(value.get("id"))[-1:], fields.get("type")]
    for name in map(as_str, names):
        if role := _ROLES.get(name.removesuffix("Chunk")):
            fields = {**fields, "role": role}
    # A call whose arguments are not JSON is listed apart from the others.
    if invalid_calls := objects(fields.get("invalid_tool_calls")):
        fields = {**fields, "tool_calls": [*as_list(fields.get("tool_calls")), *invalid_calls]}
    return fields
