"""Gemini's generateContent and streamGenerateContent, direct or through Vertex AI."""

from __future__ import annotations

import base64
import json
import re
from urllib.parse import parse_qs, quote, unquote

from runback.providers.base import CacheCounts, Provider, TokenCounts, object_arguments
from runback.providers.content import block_messages, instructions, role_of, snake_case
from runback.providers.conversation import Message
from runback.providers.hosted import tool_type_can_write
from runback.providers.loose import Object, as_count, as_dict, as_list, as_str, objects, total
from runback.providers.streams import JSON, SSE, write_events

_CALL = re.compile(r"/(?P<model>(?:models|tunedModels|endpoints)/[^/]+):(?P<method>\w+)$")
_READ_ONLY_METHODS = {
    # The body of a request to each method has at least one of these keys.
    "countTokens": {"contents", "generateContentRequest"},
    "computeTokens": {"contents"},
    "embedContent": {"content"},
    "batchEmbedContents": {"requests"},
}
_PATH_STEP = re.compile(r"\.([^.\[]+)|\['([^']*)'\]|\[(\d{1,9})\]")
_MAX_PATH_DEPTH = 64
# Gemini 3 refuses a history with an unsigned call. Google documents this signature for such calls.
_UNSIGNED = base64.b64encode(b"skip_thought_signature_validator").decode()


class GeminiGenerate(Provider):
    name = "gemini.generate"
    _conversation_keys = ("contents", "systemInstruction", "system_instruction")
    _reply_key = "candidates"
    _model_key = "modelVersion"

    def is_model_call(self, path: str, body: Object) -> bool:
        return _method(path) in ("generateContent", "streamGenerateContent") and any(
            "parts" in turn for turn in _as_objects(body.get("contents"))
        )

    def is_read_only(self, path: str, body: Object) -> bool:
        if _method(path) == "predict":
            # Vertex AI serves embeddings through the method that runs any model at all.
            is_embedder = "embedding" in (self.model(path, body) or "")
            return "/publishers/google/" in path and is_embedder and "instances" in body
        return bool(body.keys() & _READ_ONLY_METHODS.get(_method(path), set()))

    def model(self, path: str, body: object) -> str | None:
        call = _CALL.search(path)
        return unquote(call["model"].removeprefix("models/")) if call else None

    def with_model(self, path: str, body: object, model: str) -> tuple[str, Object]:
        request = dict(as_dict(body))
        resource = model if "/" in model else f"models/{model}"
        if "model" in request:
            request["model"] = resource
        return _CALL.sub(rf"/{quote(resource, safe='/@')}:\g<method>", path), request

    def can_write(self, body: object) -> bool:
        request = _snake_case_keys(body)
        # Cached content brings tools that the request does not show.
        return bool(request.get("cached_content")) or any(
            tool_type_can_write(kind)
            for tool in _as_objects(request.get("tools"))
            for kind, options in _snake_case_keys(tool).items()
            if options not in (None, [])
        )

    def ends_call(self, event: Object) -> bool:
        parts = _parts(_first_candidate(event).get("content"))
        calls = objects([part.get("functionCall") for part in parts])
        return bool(calls) and not calls[-1].get("willContinue")

    def _conversation(self, request: Object) -> list[Message]:
        messages = instructions(_parts(_snake_case_keys(request).get("system_instruction")))
        for turn in _as_objects(request.get("contents")):
            messages += block_messages(role_of(turn), _parts(turn))
        return messages

    def _assemble(self, events: list[Object]) -> tuple[Object, bool]:
        document: Object = {}
        parts: list[Object] = []
        finished = False
        for chunk in events:
            candidate = _first_candidate(chunk)
            parts += _parts(candidate.get("content"))
            blocked = as_dict(chunk.get("promptFeedback")).get("blockReason")
            finished = finished or bool(candidate.get("finishReason") or blocked)
            document |= chunk
        if parts:
            document["candidates"] = [{"content": {"parts": _with_calls_joined(parts)}}]
        if not finished:
            # Before the last chunk, even the count of the prompt is an estimate.
            document["usageMetadata"] = None
        return document, finished

    def _reply_message(self, document: Object) -> Message | None:
        candidate = _first_candidate(document)
        if not candidate:
            return None
        return block_messages("assistant", _parts(candidate.get("content")))[-1]

    def _token_counts(self, document: Object) -> TokenCounts:
        usage = as_dict(document.get("usageMetadata"))
        prompt = as_count(usage.get("promptTokenCount"))
        input_tokens = (
            None if prompt is None else total(prompt, usage.get("toolUsePromptTokenCount"))
        )
        output_tokens = total(usage.get("candidatesTokenCount"), usage.get("thoughtsTokenCount"))
        # Gemini leaves out a count of zero, so only the total can show that a count is zero.
        is_known = output_tokens or usage.get("totalTokenCount") == input_tokens
        return input_tokens, output_tokens if is_known else None

    def _cache_counts(self, document: Object) -> CacheCounts:
        return CacheCounts(as_dict(document.get("usageMetadata")).get("cachedContentTokenCount"))

    def _build_document(self, request: Object, message: Message, tag: str) -> Object:
        parts: list[Object] = []
        if message.text or not message.tool_calls:
            parts.append({"text": message.text})
        for call in message.tool_calls:
            # Ids are optional here, and Vertex AI has models that refuse them in a history.
            known_id = {"id": call.id} if call.id else {}
            function = {"name": call.name, "args": object_arguments(call), **known_id}
            parts.append({"functionCall": function, "thoughtSignature": _UNSIGNED})
        candidate = {"index": 0, "content": {"role": "model", "parts": parts}}
        return {"responseId": tag, "candidates": [{**candidate, "finishReason": "STOP"}]}

    def is_streamed(self, path: str, request: Object) -> bool:
        return _method(path) == "streamGenerateContent"

    def _write_stream(self, query: str, request: Object, document: Object) -> tuple[str, str]:
        if parse_qs(query).get("alt") == ["sse"]:
            return SSE, write_events([document])
        return JSON, json.dumps([document])


def _method(path: str) -> str:
    call = _CALL.search(path)
    return call["method"] if call else ""


def _as_objects(value: object) -> list[Object]:
    """Google's APIs take a lone object where they expect a list."""
    return [value] if isinstance(value, dict) else objects(value)


def _snake_case_keys(value: object) -> Object:
    """Google's APIs take every key in camel case and in snake case."""
    return {snake_case(key): item for key, item in as_dict(value).items()}


def _first_candidate(document: Object) -> Object:
    return next((each for each in objects(document.get("candidates")) if not each.get("index")), {})


def _with_calls_joined(parts: list[Object]) -> list[Object]:
    """Vertex AI can stream a call as several parts, each with pieces of its arguments."""
    joined: list[Object] = []
    arguments: Object | None = None
    for part in parts:
        call = as_dict(part.get("functionCall"))
        if arguments is None and (call.get("willContinue") or "partialArgs" in call):
            arguments = as_dict(call.get("args"))
            joined.append({"functionCall": {**call, "args": arguments}})
        elif arguments is None or "functionCall" not in part:
            joined.append(part)
            continue
        for piece in objects(call.get("partialArgs")):
            steps = _PATH_STEP.findall(as_str(piece.get("jsonPath")))[:_MAX_PATH_DEPTH]
            path = [int(index) if index else name or quoted for name, quoted, index in steps]
            if path:
                _with_piece(arguments, path, piece)
        if not call.get("willContinue"):
            arguments = None
    return joined


def _with_piece(value: object, path: list[int | str], piece: Object) -> object:
    """Puts a piece of the arguments at its path inside `value`, and returns the updated value."""
    if not path:
        if "stringValue" in piece:
            return as_str(value) + as_str(piece["stringValue"])
        return piece.get("numberValue", piece.get("boolValue"))
    key, *rest = path
    if isinstance(key, str):
        fields = as_dict(value)
        fields[key] = _with_piece(fields.get(key), rest, piece)
        return fields
    items = as_list(value)
    if key < len(items):
        items[key] = _with_piece(items[key], rest, piece)
    else:
        items.append(_with_piece(None, rest, piece))
    return items


def _parts(content: object) -> list[Object]:
    return _as_objects(as_dict(content).get("parts"))
