"""Anthropic's Messages API, direct or through Vertex AI."""

from __future__ import annotations

import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from runback.providers.base import CacheCounts, Provider, TokenCounts, object_arguments
from runback.providers.content import block_messages, instructions, is_conversation, role_of
from runback.providers.conversation import Message
from runback.providers.loose import Object, as_count, as_dict, as_str, objects, show, total, without
from runback.providers.streams import SSE, write_events

_VERTEX_MODEL = re.compile(r"(?<=/publishers/anthropic/models/)[^/]+(?=:(?:r|streamR)awPredict$)")
_DELTAS = {
    # For each field of a block: the type of the delta that carries it, and its key in the delta.
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "signature": ("signature_delta", "signature"),
    "input": ("input_json_delta", "partial_json"),
}
# The SDK requires usage. Zeros read back as no usage at all.
_NO_USAGE = {"input_tokens": 0, "output_tokens": 0}


class AnthropicMessages(Provider):
    name = "anthropic.messages"
    _conversation_keys = ("messages", "system")
    _reply_key = "content"

    def is_model_call(self, path: str, body: Object) -> bool:
        return (
            (path.endswith("/messages") or _VERTEX_MODEL.search(path) is not None)
            and as_count(body.get("max_tokens")) is not None
            and self._is_request(path, body)
        )

    def is_read_only(self, path: str, body: Object) -> bool:
        endings = ("/messages/count_tokens", "/anthropic/models/count-tokens:rawPredict")
        return path.endswith(endings) and self._is_request(path, body)

    def _is_request(self, path: str, body: Object) -> bool:
        return self.model(path, body) is not None and is_conversation(body.get("messages"))

    def model(self, path: str, body: object) -> str | None:
        vertex = _VERTEX_MODEL.search(path)
        return unquote(vertex[0]) if vertex else super().model(path, body)

    def with_model(self, path: str, body: object, model: str) -> tuple[str, Object]:
        if _VERTEX_MODEL.search(path):
            return _VERTEX_MODEL.sub(quote(model, safe="@"), path), dict(as_dict(body))
        return super().with_model(path, body, model)

    def ends_call(self, event: Object) -> bool:
        return event.get("type") == "content_block_stop"

    def argument_pieces(self, event: Object) -> list[tuple[object, str]]:
        piece = as_str(as_dict(event.get("delta")).get("partial_json"))
        return [(as_count(event.get("index")), piece)] if piece else []

    def _conversation(self, request: Object) -> list[Message]:
        messages = instructions(request.get("system"))
        for turn in objects(request.get("messages")):
            messages += block_messages(role_of(turn), turn.get("content"))
        return messages

    def _assemble(self, events: list[Object]) -> tuple[Object, bool]:
        document: Object = {}
        usage: Object = {}
        blocks: dict[int | None, Object] = {}
        deltas: dict[int | None, list[Object]] = {}
        finished = False
        for event in events:
            kind = event.get("type")
            index = as_count(event.get("index"))
            if kind == "message_start":
                document = as_dict(event.get("message"))
                usage = without(as_dict(document.get("usage")), "output_tokens")
            elif kind == "content_block_start":
                blocks[index] = as_dict(event.get("content_block"))
                deltas[index] = []
            elif kind == "content_block_delta" and index in deltas:
                deltas[index].append(as_dict(event.get("delta")))
            elif kind == "message_delta":
                final = as_dict(event.get("usage"))
                usage |= {key: count for key, count in final.items() if count is not None}
                finished = True
        content = objects(document.get("content"))
        content += [_with_deltas(block, deltas[index]) for index, block in blocks.items()]
        answer = content if content or finished else None
        return {**document, "content": answer, "usage": usage}, finished

    def _reply_message(self, document: Object) -> Message | None:
        content = document.get("content")
        return block_messages("assistant", content)[-1] if isinstance(content, list) else None

    def _token_counts(self, document: Object) -> TokenCounts:
        usage = as_dict(document.get("usage"))
        parts = _billed_parts(usage)

        def count(*keys: str) -> int | None:
            if as_count(usage.get(keys[0])) is None:
                return None
            return total(*(part.get(key) for part in parts for key in keys))

        cached = "cache_read_input_tokens", "cache_creation_input_tokens"
        return count("input_tokens", *cached), count("output_tokens")

    def _cache_counts(self, document: Object) -> CacheCounts:
        parts = _billed_parts(as_dict(document.get("usage")))
        writes = [as_dict(part.get("cache_creation")) for part in parts]
        return CacheCounts(
            total(*(part.get("cache_read_input_tokens") for part in parts)),
            total(*(part.get("cache_creation_input_tokens") for part in parts)),
            total(*(each.get("ephemeral_1h_input_tokens") for each in writes)),
        )

    def _is_document(self, value: Object) -> bool:
        # An OpenAI-style message can have a list as its `content` too.
        return value.get("type") == "message" and super()._is_document(value)

    def _build_document(self, request: Object, message: Message, tag: str) -> Object:
        calls = [
            {
                "type": "tool_use",
                "id": call.id or f"toolu_{tag}{index}",
                "name": call.name,
                "input": object_arguments(call),
            }
            for index, call in enumerate(message.tool_calls)
        ]
        said = [{"type": "text", "text": message.text}] if message.text or not calls else []
        return {
            "id": f"msg_{tag}",
            "type": "message",
            "role": "assistant",
            "content": [*said, *calls],
            "stop_reason": "tool_use" if calls else "end_turn",
            "stop_sequence": None,
            "usage": _NO_USAGE,
        }

    def _write_stream(self, query: str, request: Object, document: Object) -> tuple[str, str]:
        return SSE, write_events(_events(document), named=True)


def _billed_parts(usage: Object) -> list[Object]:
    """The tokens spent on compacting the conversation are not in the call's own counts."""
    iterations = objects(usage.get("iterations"))
    return [usage, *(each for each in iterations if each.get("type") == "compaction")]


def _with_deltas(block: Object, deltas: list[Object]) -> Object:
    text = "".join(as_str(delta.get("text")) for delta in deltas)
    arguments = "".join(as_str(delta.get("partial_json")) for delta in deltas)
    text = as_str(block.get("text")) + text
    return {**block, "text": text, "input": arguments or block.get("input")}


def _events(document: Object) -> Iterator[Object]:
    usage = as_dict(document.get("usage")) or _NO_USAGE
    ending = {key: document.get(key) for key in ("stop_reason", "stop_sequence")}
    initial = {**document, **dict.fromkeys(ending), "content": [], "usage": usage}
    yield {"type": "message_start", "message": initial}
    for index, block in enumerate(objects(document["content"])):
        fields = [field for field in _DELTAS if field in block]
        emptied = {**block, **{field: {} if field == "input" else "" for field in fields}}
        yield {"type": "content_block_start", "index": index, "content_block": emptied}
        for field in fields:
            kind, key = _DELTAS[field]
            delta = {"type": kind, key: show(block[field])}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}
