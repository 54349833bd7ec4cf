"""OpenAI's Responses API, where a conversation is a flat list of items."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from runback.providers.base import CacheCounts, TokenCounts, error_code
from runback.providers.content import instructions, role_of, text_of, tool_call
from runback.providers.conversation import Message, ToolCall
from runback.providers.hosted import offers_writing_tools
from runback.providers.loose import (
    Object,
    as_count,
    as_dict,
    as_list,
    as_str,
    objects,
    show,
    without,
)
from runback.providers.stateful import StatefulProvider
from runback.providers.streams import SSE, write_events

_ENDINGS = ("completed", "incomplete", "failed", "cancelled")
_CALL_ENDINGS = ("response.output_item.done", "response.completed")
_ARGUMENT_KEYS = ("arguments", "input", "action", "actions", "operation")
_DELTA_FIELDS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "content",
    "response.function_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "input",
}


class OpenAIResponses(StatefulProvider):
    name = "openai.responses"
    previous_key = "previous_response_id"
    _collection = "/responses"
    _conversation_keys = ("input", "instructions")
    _reply_key = "output"

    def is_model_call(self, path: str, body: Object) -> bool:
        return path.endswith(("/responses", "/responses/compact")) and _is_request(body)

    def is_read_only(self, path: str, body: Object) -> bool:
        return path.endswith("/responses/input_tokens") and _is_request(body)

    def can_write(self, body: object) -> bool:
        request = as_dict(body)
        if request.get("conversation"):
            # The provider adds this call to the stored conversation, where later calls find it.
            return True
        # A stored prompt brings tools that the request does not show.
        return _has_stored_prompt(request) or any(
            offers_writing_tools(item) for item in (request, *objects(request.get("input")))
        )

    def calls(self, document: Object) -> tuple[ToolCall, ...]:
        items = objects(document.get("output"))
        answered = [item.get("call_id") for item in items if _role(item) == "tool"]
        return tuple(
            call_of(item)
            for item in items
            if _is_run_by_agent(item) and item["call_id"] not in answered
        )

    def ends_call(self, event: Object) -> bool:
        return event.get("type") in _CALL_ENDINGS

    def argument_pieces(self, event: Object) -> list[tuple[object, str]]:
        if event.get("type") != "response.function_call_arguments.delta":
            return []
        return [(as_count(event.get("output_index")), as_str(event.get("delta")))]

    def begins_message(self, item: Object) -> bool:
        return _role(item) != "assistant"

    def _conversation(self, request: Object) -> list[Message]:
        items = request.get("input")
        turns = [Message("user", items)] if isinstance(items, str) else _messages(objects(items))
        return instructions(request.get("instructions")) + turns

    def with_referenced_items(self, request: Object, document: Object) -> Object:
        known = {as_str(item.get("id")): item for item in objects(document.get("output"))}
        items = as_list(request.get("input"))
        resolved = [_resolved(item, known) for item in items]
        return request if resolved == items else {**request, "input": resolved}

    def _input_items(self, request: Object) -> list[Any]:
        given = request.get("input")
        return [{"role": "user", "content": given}] if isinstance(given, str) else as_list(given)

    def _history_items(self, document: Object) -> list[Object]:
        # Reasoning is of use only to the server that stored it.
        items = objects(document.get("output"))
        return [_as_input(item) for item in items if item.get("type") != "reasoning"]

    def _assemble(self, events: list[Object]) -> tuple[Object, bool]:
        document: Object = {}
        items: dict[int | None, Object] = {}
        pieces: dict[int | None, dict[str, list[str]]] = {}
        for event in events:
            index = as_count(event.get("output_index"))
            document = as_dict(event.get("response")) or document
            if item := as_dict(event.get("item")):
                items[index] = item
                pieces[index] = {}
            elif field := _DELTA_FIELDS.get(as_str(event.get("type"))):
                items.setdefault(index, {"role": "assistant"})
                parts = pieces.setdefault(index, {}).setdefault(field, [])
                parts.append(as_str(event.get("delta")))
        streamed = [
            {**item, **{field: "".join(parts) for field, parts in pieces[index].items()}}
            for index, item in items.items()
        ]
        last_event = as_str(events[-1].get("type")).removeprefix("response.") if events else ""
        finished = document.get("status") in _ENDINGS or last_event in _ENDINGS
        return {**document, "output": document.get("output") or streamed}, finished

    def _reply_message(self, document: Object) -> Message | None:
        items = objects(document.get("output"))
        # A compaction returns the user's messages among its output.
        return _turn([item for item in items if _role(item) == "assistant"]) if items else None

    def _token_counts(self, document: Object) -> TokenCounts:
        usage = as_dict(document.get("usage"))
        return as_count(usage.get("input_tokens")), as_count(usage.get("output_tokens"))

    def _cache_counts(self, document: Object) -> CacheCounts:
        details = as_dict(as_dict(document.get("usage")).get("input_tokens_details"))
        return CacheCounts(details.get("cached_tokens"), details.get("cache_write_tokens"))

    def _error_in(self, event: Object) -> str | None:
        response = as_dict(event.get("response")) or event
        if event.get("type") == "response.failed" or response.get("status") == "failed":
            return error_code(response.get("error"))
        return super()._error_in(event)

    def _build_document(self, request: Object, message: Message, tag: str) -> Object:
        output: list[Object] = [
            {
                "type": "function_call",
                "id": f"fc_{tag}{index}",
                "call_id": call.id or f"call_{tag}{index}",
                "name": call.name,
                "arguments": show(call.arguments),
            }
            for index, call in enumerate(message.tool_calls)
        ]
        if message.text or not output:
            part = {"type": "output_text", "text": message.text, "annotations": []}
            said = {"type": "message", "id": f"msg_{tag}", "role": "assistant", "content": [part]}
            output.insert(0, said)
        return {
            "id": f"resp_{tag}",
            "object": "response",
            "created_at": 0,
            "status": "completed",
            "output": [{**item, "status": "completed"} for item in output],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            # An echo of the request's tools would repeat the tokens of its MCP servers.
            "tools": [],
        }

    def _write_stream(self, query: str, request: Object, document: Object) -> tuple[str, str]:
        events = (
            {"type": f"response.{kind}", "sequence_number": number, **fields}
            for number, (kind, fields) in enumerate(_events(document))
        )
        return SSE, write_events(events, named=True)


def _as_input(item: Object) -> Object:
    """Leaves out the id, by which the provider would look the item up."""
    if item.get("type") == "message" and _role(item) == "assistant":
        return {"role": "assistant", "content": text_of(item.get("content"), "assistant")}
    return without(item, "id") if item.get("call_id") else item


def _resolved(item: Any, known: dict[str, Object]) -> Any:
    """Returns the known item to which this item refers, or else this item."""
    fields = as_dict(item)
    item_id = as_str(fields.get("id"))
    is_reference = item_id and fields.keys() <= {"id", "type"}
    return _as_input(known[item_id]) if is_reference and item_id in known else item


def _has_stored_prompt(body: Object) -> bool:
    return as_str(as_dict(body.get("prompt")).get("id")).startswith("pmpt_")


def _is_request(body: Object) -> bool:
    if _has_stored_prompt(body):
        return True
    items = body.get("input")
    if isinstance(items, list):
        has_input = all(as_dict(item).keys() & {"role", "type", "id"} for item in items)
    else:
        has_input = isinstance(items, str) or "previous_response_id" in body
    return has_input and bool(as_str(body.get("model")))


def _role(item: Object) -> str:
    kind = as_str(item.get("type"))
    if "role" in item:
        return role_of(item)
    if kind.endswith("_output"):
        return "tool"
    return "user" if kind.endswith("_response") else "assistant"


def _messages(items: list[Object]) -> list[Message]:
    messages = []
    for role, group in groupby(items, _role):
        if role == "assistant":
            messages.append(_turn(list(group)))
        else:
            messages += [Message(role, text_of(_content(item), role)) for item in group]
    return messages


def call_of(item: Object) -> ToolCall:
    name = item.get("name") or as_str(item.get("type")).removesuffix("_call")
    arguments = next((item[key] for key in _ARGUMENT_KEYS if key in item), None)
    return tool_call(name, arguments, item["call_id"])


def _is_run_by_agent(item: Object) -> bool:
    """Whether the agent runs this call. A hosted shell or tool search has a `call_id` too."""
    is_call = item.get("call_id") and as_str(item.get("type")).endswith("_call")
    is_hosted = as_str(as_dict(item.get("environment")).get("type")).startswith("container")
    return bool(is_call) and not is_hosted and item.get("execution") != "server"


def _turn(items: list[Object]) -> Message:
    """Joins the items of one reply into one message. An item with a `call_id` is a tool call."""
    texts = []
    calls = []
    for item in items:
        if item.get("call_id"):
            calls.append(call_of(item))
        elif text := text_of(_content(item), "assistant"):
            texts.append(text)
    return Message("assistant", "\n".join(texts), tuple(calls))


def _content(item: Object) -> object:
    if "role" in item:
        return item.get("content", item)
    return item.get("output", item) if _role(item) == "tool" else item


def _events(document: Object) -> Iterator[tuple[str, Object]]:
    initial = {**without(document, "usage"), "status": "in_progress", "output": []}
    yield "created", {"response": initial}
    yield "in_progress", {"response": initial}
    for index, item in enumerate(objects(document["output"])):
        location = {"output_index": index}
        item_location = {**location, "item_id": item.get("id")}
        if item.get("type") == "message":
            yield "output_item.added", {**location, "item": {**item, "content": []}}
            for position, part in enumerate(objects(item.get("content"))):
                yield from _part_events({**item_location, "content_index": position}, part)
        elif item.get("type") == "function_call":
            arguments = as_str(item.get("arguments"))
            yield "output_item.added", {**location, "item": {**item, "arguments": ""}}
            yield "function_call_arguments.delta", {**item_location, "delta": arguments}
            whole = {"name": item.get("name"), "arguments": arguments}
            yield "function_call_arguments.done", {**item_location, **whole}
        else:
            yield "output_item.added", {**location, "item": item}
        yield "output_item.done", {**location, "item": item}
    status = document.get("status")
    yield (status if status in ("incomplete", "failed") else "completed"), {"response": document}


def _part_events(location: Object, part: Object) -> Iterator[tuple[str, Object]]:
    if part.get("type") == "output_text":
        text = as_str(part.get("text"))
        yield "content_part.added", {**location, "part": {**part, "text": ""}}
        yield "output_text.delta", {**location, "delta": text, "logprobs": []}
        yield "output_text.done", {**location, "text": text, "logprobs": []}
    else:
        yield "content_part.added", {**location, "part": part}
    yield "content_part.done", {**location, "part": part}
