"""Ollama's native API, whose streams are lines of JSON.

Many applications have a route of their own named `/api/chat` or `/api/generate`. So a request
counts as Ollama's only if it has no field that Ollama lacks.
"""

from __future__ import annotations

import json

from runback.core.errors import Error
from runback.providers.base import Provider, TokenCounts, object_arguments
from runback.providers.content import chat_message, instructions, is_conversation, role_of
from runback.providers.conversation import Message
from runback.providers.loose import Object, as_count, as_dict, as_str, objects
from runback.providers.streams import JSON_LINES

REQUEST_KEYS = frozenset(
    (
        *("model", "stream", "options", "format", "keep_alive", "think", "truncate", "shift"),
        *("logprobs", "top_logprobs", "images", "messages", "tools"),
        *("prompt", "suffix", "system", "template", "context", "raw", "width", "height", "steps"),
    )
)
"""The top-level fields of a request. Any other setting belongs in `options`."""
_READS = {"/api/embed": "input", "/api/embeddings": "prompt", "/api/show": "model"}
"""The paths that only read, each with a field that its requests have."""
_ENDING = {"created_at": "1970-01-01T00:00:00Z", "done": True, "done_reason": "stop"}


class _Ollama(Provider):
    capture_version = 1
    streams_json_lines = True

    def is_read_only(self, path: str, body: Object) -> bool:
        has_model = bool(as_str(body.get("model")))
        return has_model and any(path.endswith(end) and key in body for end, key in _READS.items())

    def is_streamed(self, path: str, request: Object) -> bool:
        return request.get("stream") is not False

    def ends_call(self, event: Object) -> bool:
        # A call always arrives in one piece.
        return bool(as_dict(event.get("message")).get("tool_calls"))

    def _is_pending(self, document: Object) -> bool:
        return document.get("done") is False

    def _token_counts(self, document: Object) -> TokenCounts:
        return as_count(document.get("prompt_eval_count")), as_count(document.get("eval_count"))

    def _is_document(self, value: Object) -> bool:
        return "done" in value and self._reply_key in value

    def _write_stream(self, query: str, request: Object, document: Object) -> tuple[str, str]:
        # Clients expect the reply before the last line, which only says that the model is done.
        said = {key: document.get(key) for key in ("model", "created_at", self._reply_key)}
        empty = {"role": "assistant", "content": ""} if self._reply_key == "message" else ""
        lines = [{**said, "done": False}, {**document, self._reply_key: empty}]
        return JSON_LINES, "".join(f"{json.dumps(line)}\n" for line in lines)


class OllamaChat(_Ollama):
    name = "ollama.chat"
    _conversation_keys = ("messages",)
    _reply_key = "message"

    def is_model_call(self, path: str, body: Object) -> bool:
        is_request = path.endswith("/api/chat") and _is_request(body)
        return is_request and is_conversation(body.get("messages"))

    def _conversation(self, request: Object) -> list[Message]:
        return [chat_message(turn, role_of(turn)) for turn in objects(request.get("messages"))]

    def _assemble(self, events: list[Object]) -> tuple[Object, bool]:
        document = _merged(events)
        pieces = objects([event.get("message") for event in events])
        if pieces:
            document["message"] = {
                "content": "".join(as_str(piece.get("content")) for piece in pieces),
                "tool_calls": [call for each in pieces for call in objects(each.get("tool_calls"))],
            }
        return document, document.get("done") is True

    def _reply_message(self, document: Object) -> Message | None:
        message = as_dict(document.get("message"))
        return chat_message(message, "assistant") if message else None

    def _build_document(self, request: Object, message: Message, tag: str) -> Object:
        said: Object = {"role": "assistant", "content": message.text}
        for index, call in enumerate(message.tool_calls):
            function = {"index": index, "name": call.name, "arguments": object_arguments(call)}
            call_id = call.id or f"call_{tag}{index}"
            said.setdefault("tool_calls", []).append({"id": call_id, "function": function})
        return {"message": said, **_ENDING}


class OllamaGenerate(_Ollama):
    name = "ollama.generate"
    _conversation_keys = ("prompt", "system")
    _reply_key = "response"

    def is_model_call(self, path: str, body: Object) -> bool:
        is_request = path.endswith("/api/generate") and _is_request(body)
        return is_request and isinstance(body.get("prompt"), str)

    def takes_instructions(self, request: Object) -> bool:
        # A raw prompt skips the template, in which the system prompt would be placed.
        return not request.get("raw")

    def _conversation(self, request: Object) -> list[Message]:
        prompt = Message("user", as_str(request.get("prompt")))
        return [*instructions(request.get("system")), prompt]

    def _assemble(self, events: list[Object]) -> tuple[Object, bool]:
        document = _merged(events)
        if "response" in document:
            document["response"] = "".join(as_str(event.get("response")) for event in events)
        return document, document.get("done") is True

    def _reply_message(self, document: Object) -> Message | None:
        text = document.get("response")
        return Message("assistant", text) if isinstance(text, str) else None

    def _build_document(self, request: Object, message: Message, tag: str) -> Object:
        if message.tool_calls:
            raise Error("A request to /api/generate cannot call tools.", "Give a JSON string.")
        if request.get("context"):
            raise Error(
                "This call continues a conversation through Ollama's `context`, which holds the "
                "model's own tokens and cannot be made from text.",
                "Give a complete response with a `context`, or use `resample=True`.",
            )
        return {"response": message.text, **_ENDING}


def _is_request(body: Object) -> bool:
    return bool(as_str(body.get("model"))) and body.keys() <= REQUEST_KEYS


def _merged(events: list[Object]) -> Object:
    return {key: value for event in events for key, value in event.items()}
