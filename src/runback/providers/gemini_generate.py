"""Gemini's generateContent and streamGenerateContent, direct or through Vertex AI."""

from __future__ import annotations

import base64
import json
import re
from urllib.parse import parse_qs, quote, unquote

from runback.providers.base import Counts, Provider, object_arguments
from runback.providers.content import block_messages, instructions, role_of
from runback.providers.conversation import Message
from runback.providers.hosted import kind_writes
from runback.providers.loose import Object, as_count, as_dict, as_list, as_str, objects, show, total
from runback.providers.streams import JSON, SSE, write_events

_CALL = re.compile(r"/(?P<model>(?:models|tunedModels|endpoints)/[^/]+):(?P<method>\w+)$")
_MEASURED = {
    # A method, and the keys of which its body has one.
    "countTokens": {"contents", "generateContentRequest"},
    "computeTokens": {"contents"},
    "embedContent": {"content"},
    "batchEmbedContents": {"requests"},
}
_PATH_STEP = re.compile(r"\.([^.\[]+)|\['([^']*)'\]|\[(\d{1,9})\]")
_DEEPEST = 64
_CAPITAL = re.compile(r"[A-Z]")
# Gemini 3 refuses a history with an unsigned call. Google documents this stand-in for such calls.
_UNSIGNED = base64.b64encode(b"skip_thought_signature_validator").decode()


class GeminiGenerate(Provider):
    name = "gemini.generate"
    _conversation_keys = ("contents", "systemInstruction", "system_instruction")
    _answer_key = "candidates"
    _model_key = "modelVersion"

    def generates(self, path: str, body: Object) -> bool:
        return _method(path) in ("generateContent", "streamGenerateContent") and any(
            "parts" in turn for turn in _repeated(body.get("contents"))
        )

    def measures(self, path: str, body: Object) -> bool:
        if _method(path) == "predict":
            # Vertex AI serves embeddings through the method that runs any model at all.
            is_embedder = "embedding" in (self.model(path, body) or "")
            return "/publishers/google/" in path and is_embedder and "instances" in body
        return bool(body.keys() & _MEASURED.get(_method(path), set()))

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
        request = _snake(body)
        # Cached content brings tools that the request does not show.
        return bool(request.get("cached_content")) or any(
            kind_writes(kind)
            for tool in _repeated(request.get("tools"))
            for kind, options in _snake(tool).items()
            if options not in (None, [])
        )

    def ends_call(self, event: Object) -> bool:
        parts = _repeated(as_dict(_first_candidate(event).get("content")).get("parts"))
        calls = objects([part.get("functionCall") for part in parts])
        return bool(calls) and not calls[-1].get("willContinue")

    def _conversation(self, request: Object) -> list[Message]:
        messages = instructions(_blocks(_snake(request).get("system_instruction")))
        for turn in _repeated(request.get("contents")):
            messages += block_messages(role_of(turn), _blocks(turn))
        return messages

    def _assemble(self, events: list[Object]) -> tuple[Object, bool]:
        document: Object = {}
        parts: list[Object] = []
        finished = False
        for chunk in events:
            candidate = _first_candidate(chunk)
            parts += _repeated(as_dict(candidate.get("content")).get("parts"))
            blocked = as_dict(chunk.get("promptFeedback")).get("blockReason")
            finished = finished or bool(candidate.get("finishReason") or blocked)
            document |= chunk
        if parts:
            document["candidates"] = [{"content": {"parts": _with_calls_joined(parts)}}]
        if not finished:
            # Before the last chunk, even the count of the prompt is an estimate.
            document["usageMetadata"] = None
        return document, finished

    def _answer(self, document: Object) -> Message | None:
        candidate = _first_candidate(document)
        if not candidate:
            return None
        return block_messages("assistant", _blocks(candidate.get("content")))[-1]

    def _counts(self, document: Object) -> Counts:
        usage = as_dict(document.get("usageMetadata"))
        prompt = as_count(usage.get("promptTokenCount"))
        sent = None if prompt is None else total(prompt, usage.get("toolUsePromptTokenCount"))
        generated = total(usage.get("candidatesTokenCount"), usage.get("thoughtsTokenCount"))
        # Gemini leaves out a count of zero, so only the total can show that one is zero.
        is_known = generated or usage.get("totalTokenCount") == sent
        return sent, generated if is_known else None

    def _document(self, request: Object, message: Message, tag: str) -> Object:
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

    def _stream(self, query: str, request: Object, document: Object) -> tuple[str, str]:
        if parse_qs(query).get("alt") == ["sse"]:
            return SSE, write_events([document])
        return JSON, json.dumps([document])


def _method(path: str) -> str:
    call = _CALL.search(path)
    return call["method"] if call else ""


def _repeated(value: object) -> list[Object]:
    """Google's APIs take a lone object where they expect a list."""
    return [value] if isinstance(value, dict) else objects(value)


def _snake(value: object) -> Object:
    """Google's APIs take every key in camel case and in snake case."""
    return {_CAPITAL.sub(r"_\g<0>", key).lower(): item for key, item in as_dict(value).items()}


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
            steps = _PATH_STEP.findall(as_str(piece.get("jsonPath")))[:_DEEPEST]
            if path := [int(index) if index else name or quoted for name, quoted, index in steps]:
                _with_piece(arguments, path, piece)
        arguments = arguments if call.get("willContinue") else None
    return joined


def _with_piece(held: object, path: list[int | str], piece: Object) -> object:
    if not path:
        if "stringValue" in piece:
            return as_str(held) + as_str(piece["stringValue"])
        return piece.get("numberValue", piece.get("boolValue"))
    key, *rest = path
    if isinstance(key, str):
        fields = as_dict(held)
        fields[key] = _with_piece(fields.get(key), rest, piece)
        return fields
    items = as_list(held)
    items[key : key + 1] = [_with_piece(items[key] if key < len(items) else None, rest, piece)]
    return items


def _blocks(content: object) -> list[Object]:
    return [_block(_snake(part)) for part in _repeated(as_dict(content).get("parts"))]


def _block(part: Object) -> Object:
    if call := as_dict(part.get("function_call")):
        return {**call, "type": "tool_use", "input": call.get("args")}
    if result := as_dict(part.get("function_response")):
        return {"type": "tool_result", "content": show(result.get("response"))}
    if part.get("thought"):
        return {"type": "thinking"}
    if media := _snake(part.get("inline_data") or part.get("file_data")):
        kind = as_str(media.get("mime_type")).partition("/")[0]
        return {"type": kind if kind in ("image", "audio", "video") else "file"}
    if "text" in part:
        return {"text": part["text"]}
    return {"type": next((key for key, item in part.items() if isinstance(item, dict)), "text")}
