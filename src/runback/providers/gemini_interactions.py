"""Gemini's Interactions API, direct or through Vertex AI. A conversation is a list of steps."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from runback.providers.base import CacheCounts, TokenCounts, error_code, object_arguments
from runback.providers.content import instructions, read_call, role_of, text_of
from runback.providers.conversation import Message, ToolCall
from runback.providers.loose import (
    Object,
    as_count,
    as_dict,
    as_str,
    objects,
    show,
    total,
    without,
)
from runback.providers.stateful import StatefulProvider
from runback.providers.streams import SSE, write_events

REQUEST_KEYS = frozenset(
    (
        *("model", "input", "system_instruction", "tools", "generation_config", "stream", "store"),
        *("background", "cache_control", "cached_content", "continuation_token", "environment"),
        *("input_mode", "labels", "previous_interaction_id", "response_format", "safety_settings"),
        *("response_mime_type", "response_modalities", "service_tier", "webhook_config"),
    )
)
"""The top-level fields of a request. Any other setting belongs in `generation_config`."""
_CONTENT_TYPES = ("text", "image", "audio", "video", "document")
_STEP_ROLES = {"user_input": "user", "system_input": "system", "function_result": "tool"}
_CALL_ENDINGS = ("step.stop", "interaction.completed")


class GeminiInteractions(StatefulProvider):
    name = "gemini.interactions"
    capture_version = 1
    previous_key = "previous_interaction_id"
    _collection = "/interactions"
    _conversation_keys = ("input", "system_instruction")
    _reply_key = "steps"

    def is_model_call(self, path: str, body: Object) -> bool:
        # A request that names an `agent` starts work on Google's side, and is left as an effect.
        if not path.endswith("/interactions") or not as_str(body.get("model")):
            return False
        has_input = "input" in body or self.previous_key in body
        return has_input and body.keys() <= REQUEST_KEYS

    def is_read_only(self, path: str, body: Object) -> bool:
        return False

    def can_write(self, body: object) -> bool:
        # Cached content brings tools that the request does not show, and an environment is kept.
        keys = ("cached_content", "environment", "webhook_config")
        return any(map(as_dict(body).get, keys)) or super().can_write(body)

    def calls(self, document: Object) -> tuple[ToolCall, ...]:
        steps = objects(document.get("steps"))
        answered = [step.get("call_id") for step in steps if _role(step) == "tool"]
        return tuple(call for call in _turn(steps).tool_calls if call.id not in answered)

    def ends_call(self, event: Object) -> bool:
        return event.get("event_type") in _CALL_ENDINGS

    def argument_pieces(self, event: Object) -> list[tuple[object, str]]:
        piece = as_str(as_dict(event.get("delta")).get("arguments"))
        return [(as_count(event.get("index")), piece)] if piece else []

    def begins_message(self, item: Object) -> bool:
        return _role(item) != "assistant" and item.get("type") not in _CONTENT_TYPES

    def _conversation(self, request: Object) -> list[Message]:
        messages = instructions(request.get("system_instruction"))
        for role, steps in groupby(self._input_items(request), _role):
            if role == "assistant":
                messages.append(_turn(list(steps)))
            else:
                messages += [Message(role, text_in(step)) for step in steps]
        return messages

    def _input_items(self, request: Object) -> list[Any]:
        given = request.get("input")
        if isinstance(given, str):
            given = {"type": "text", "text": given}
        steps: list[Object] = []
        items = objects([given] if isinstance(given, dict) else given)
        for is_content, group in groupby(items, lambda item: item.get("type") in _CONTENT_TYPES):
            if is_content:
                steps.append({"type": "user_input", "content": list(group)})
            else:
                steps += group
        return steps

    def _history_items(self, document: Object) -> list[Object]:
        return _own_steps(document)

    def _assemble(self, events: list[Object]) -> tuple[Object, bool]:
        document: Object = {}
        steps: dict[int | None, Object] = {}
        deltas: dict[int | None, list[Object]] = {}
        for event in events:
            kind = event.get("event_type")
            index = as_count(event.get("index"))
            document |= as_dict(event.get("interaction"))
            if kind == "interaction.status_update":
                document["status"] = event.get("status")
                document["usage"] = event.get("usage") or document.get("usage")
            elif kind == "step.start":
                steps[index] = as_dict(event.get("step"))
                deltas[index] = []
            elif kind == "step.delta" and index in steps:
                deltas[index].append(as_dict(event.get("delta")))
        streamed = [_with_deltas(step, deltas[index]) for index, step in steps.items()]
        finished = bool(document.get("status")) and not self._is_pending(document)
        if not finished:
            document["usage"] = None
        return {**document, "steps": document.get("steps") or streamed}, finished

    def _error_in(self, event: Object) -> str | None:
        interaction = as_dict(event.get("interaction")) or event
        if interaction.get("status") == "failed":
            return error_code(next(iter(objects(interaction.get("errors"))), None))
        return super()._error_in(event)

    def _reply_message(self, document: Object) -> Message | None:
        steps = _own_steps(document)
        return _turn(steps) if steps else None

    def _token_counts(self, document: Object) -> TokenCounts:
        usage = as_dict(document.get("usage"))

        def count(key: str, counted_apart: str) -> int | None:
            known = as_count(usage.get(key))
            return None if known is None else total(known, usage.get(counted_apart))

        return (
            count("total_input_tokens", "total_tool_use_tokens"),
            count("total_output_tokens", "total_thought_tokens"),
        )

    def _cache_counts(self, document: Object) -> CacheCounts:
        return CacheCounts(as_dict(document.get("usage")).get("total_cached_tokens"))

    def _build_document(self, request: Object, message: Message, tag: str) -> Object:
        steps: list[Object] = [
            {
                "type": "function_call",
                "id": call.id or f"call_{tag}{index}",
                "name": call.name,
                "arguments": object_arguments(call),
            }
            for index, call in enumerate(message.tool_calls)
        ]
        if message.text or not steps:
            said = {"type": "model_output", "content": [{"type": "text", "text": message.text}]}
            steps.insert(0, said)
        status = "requires_action" if message.tool_calls else "completed"
        return {"id": f"v1_{tag}", "object": "interaction", "status": status, "steps": steps}

    def _write_stream(self, query: str, request: Object, document: Object) -> tuple[str, str]:
        events = ({"event_type": kind, **fields} for kind, fields in _events(document))
        return SSE, write_events(events, named=True) + "event: done\ndata: [DONE]\n\n"


def text_in(step: Object) -> str:
    """Returns the text of an input or of a tool's result, which may also be the tool's own data."""
    content = step.get("result", step.get("content"))
    if isinstance(content, list) and all("type" in as_dict(part) for part in content):
        return text_of(content, "user")
    return "" if content is None else show(content)


def _role(step: Object) -> str:
    if "role" in step:
        return role_of(step)
    return _STEP_ROLES.get(as_str(step.get("type")), "assistant")


def _own_steps(document: Object) -> list[Object]:
    """A fetched interaction may repeat its input among its steps."""
    return [step for step in objects(document.get("steps")) if _role(step) == "assistant"]


def _turn(steps: list[Object]) -> Message:
    texts = []
    calls = []
    for step in steps:
        if step.get("type") == "function_call":
            calls.append(read_call(step).parsed())
        elif text := text_of(step.get("content"), "assistant"):
            texts.append(text)
    return Message("assistant", "\n".join(texts), tuple(calls))


def _with_deltas(step: Object, deltas: list[Object]) -> Object:
    step = dict(step)
    arguments = []
    content = objects(step.get("content"))
    for delta in deltas:
        kind = delta.get("type")
        if kind == "arguments_delta":
            arguments.append(as_str(delta.get("arguments")))
        elif kind in _CONTENT_TYPES:
            content.append(delta)
        elif kind == "thought_signature":
            step["signature"] = delta.get("signature")
    if arguments:
        step["arguments"] = read_call({"arguments": "".join(arguments)}).parsed().arguments
    if content:
        step["content"] = content
    return step


def _events(document: Object) -> Iterator[tuple[str, Object]]:
    initial = {**without(document, "steps", "usage"), "status": "in_progress"}
    yield "interaction.created", {"interaction": initial}
    for index, step in enumerate(objects(document["steps"])):
        deltas = []
        if step.get("type") == "function_call":
            deltas = [{"type": "arguments_delta", "arguments": show(step.get("arguments"))}]
            step = {**step, "arguments": {}}
        elif step.get("type") == "model_output":
            deltas = objects(step.get("content"))
            step = without(step, "content")
        yield "step.start", {"index": index, "step": step}
        for delta in deltas:
            yield "step.delta", {"index": index, "delta": delta}
        yield "step.stop", {"index": index}
    yield "interaction.completed", {"interaction": without(document, "steps")}
