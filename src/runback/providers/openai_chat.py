"""OpenAI's chat completions and legacy completions, and the many servers that copy them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from runback.core.errors import Error
from runback.providers.base import CacheCounts, Provider, TokenCounts, error_code
from runback.providers.content import chat_message, is_conversation, role_of, text_of
from runback.providers.conversation import Message
from runback.providers.loose import Object, as_count, as_dict, as_str, objects, show, total, without
from runback.providers.streams import SSE, write_events

# Azure picks the model by the deployment in the path.
_DEPLOYMENT = re.compile(
    r"(?<=/deployments/)[^/]+(?=/(?:chat/completions|completions|embeddings)$)"
)


class OpenAIChat(Provider):
    name = "openai.chat"
    _conversation_keys = ("messages", "prompt")
    _tool_keys = ("tools", "functions")
    _reply_key = "choices"

    def is_model_call(self, path: str, body: Object) -> bool:
        if path.endswith("/chat/completions"):
            return is_conversation(body.get("messages"))
        return path.endswith("/completions") and self._has_model_and(path, body, "prompt")

    def is_read_only(self, path: str, body: Object) -> bool:
        return path.endswith("/embeddings") and self._has_model_and(path, body, "input")

    def _has_model_and(self, path: str, body: Object, key: str) -> bool:
        return isinstance(body.get(key), str | list) and self.model(path, body) is not None

    def model(self, path: str, body: object) -> str | None:
        deployment = _DEPLOYMENT.search(path)
        model = super().model(path, body)
        if model is None and deployment:
            return unquote(deployment[0])
        return model

    def with_model(self, path: str, body: object, model: str) -> tuple[str, Object]:
        return super().with_model(_DEPLOYMENT.sub(quote(model, safe=""), path), body, model)

    def ends_call(self, event: Object) -> bool:
        return bool(_first_choice(event).get("finish_reason"))

    def argument_pieces(self, event: Object) -> list[tuple[object, str]]:
        delta = as_dict(_first_choice(event).get("delta"))
        return [(as_count(piece.get("index")), _arguments(piece)) for piece in _pieces(delta)]

    def _conversation(self, request: Object) -> list[Message]:
        if _is_legacy(request):
            return [Message("user", text_of(request["prompt"], "user"))]
        return [chat_message(turn, role_of(turn)) for turn in objects(request.get("messages"))]

    def _assemble(self, events: list[Object]) -> tuple[Object, bool]:
        document: Object = {}
        deltas: list[Object] = []
        finished = False
        for chunk in events:
            choice = _first_choice(chunk)
            delta = as_dict(choice.get("delta")) or {"content": choice.get("text")}
            if choice:
                deltas.append(delta)
            finished = finished or bool(choice.get("finish_reason"))
            document["model"] = chunk.get("model") or document.get("model")
            # Some servers send a running count with every piece of the answer.
            running = not finished and (delta.get("content") or delta.get("tool_calls"))
            if chunk.get("usage"):
                document["usage"] = None if running else chunk["usage"]
        if deltas:
            text = "".join(
                text_of(delta.get("content") or delta.get("refusal"), "assistant")
                for delta in deltas
            )
            document["choices"] = [{"message": {"content": text, "tool_calls": _calls(deltas)}}]
        return document, finished

    def _reply_message(self, document: Object) -> Message | None:
        choice = _first_choice(document)
        return chat_message(_message_of(choice), "assistant") if choice else None

    def _token_counts(self, document: Object) -> TokenCounts:
        usage = as_dict(document.get("usage"))
        input_tokens = as_count(usage.get("prompt_tokens"))
        output_tokens = as_count(usage.get("completion_tokens"))
        reasoning = as_dict(usage.get("completion_tokens_details")).get("reasoning_tokens")
        # Some servers count reasoning beside the completion, and only the total gives that away.
        if output_tokens is not None and usage.get("total_tokens") == total(
            input_tokens, output_tokens, reasoning
        ):
            output_tokens = total(output_tokens, reasoning)
        return input_tokens, output_tokens

    def _cache_counts(self, document: Object) -> CacheCounts:
        usage = as_dict(document.get("usage"))
        details = as_dict(usage.get("prompt_tokens_details"))
        # DeepSeek has a key of its own.
        read = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")
        return CacheCounts(read, details.get("cache_write_tokens"))

    def _error_in(self, event: Object) -> str | None:
        # Gateways report the failure of the model behind them in the choice.
        choice = _first_choice(event)
        if code := super()._error_in(event):
            return code
        if choice.get("error") or choice.get("finish_reason") == "error":
            return error_code(choice.get("error"))
        return None

    def _build_document(self, request: Object, message: Message, tag: str) -> Object:
        choice: Object = {"index": 0, "finish_reason": "stop"}
        document = {"id": f"chatcmpl-{tag}", "created": 0, "choices": [choice]}
        if _is_legacy(request):
            if message.tool_calls:
                raise Error("A legacy completion cannot call tools.", "Give a JSON string.")
            choice["text"] = message.text
            return {**document, "object": "text_completion"}
        choice["message"] = {"role": "assistant", "content": message.text}
        if message.tool_calls:
            choice["finish_reason"] = "tool_calls"
            choice["message"]["content"] = message.text or None
            choice["message"]["tool_calls"] = [
                {
                    "id": call.id or f"call_{tag}{index}",
                    "type": "function",
                    "function": {"name": call.name, "arguments": show(call.arguments)},
                }
                for index, call in enumerate(message.tool_calls)
            ]
        # Some frameworks insist on usage. Zeros throughout are read back as absent.
        usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0)
        return {**document, "object": "chat.completion", "usage": usage}

    def _write_stream(self, query: str, request: Object, document: Object) -> tuple[str, str]:
        head = without(document, "choices", "usage")
        choices = objects(document["choices"])
        if not _is_legacy(request):
            head["object"] = "chat.completion.chunk"
            choices = list(_choice_deltas(choices))
        chunks = [{**head, "choices": [choice]} for choice in choices]
        if document.get("usage") and as_dict(request.get("stream_options")).get("include_usage"):
            chunks.append({**head, "choices": [], "usage": document["usage"]})
        return SSE, write_events(chunks) + "data: [DONE]\n\n"


def _is_legacy(request: Object) -> bool:
    return "prompt" in request and "messages" not in request


def _first_choice(document: Object) -> Object:
    return next((each for each in objects(document.get("choices")) if not each.get("index")), {})


def _message_of(choice: Object) -> Object:
    return as_dict(choice.get("message")) or {"content": choice.get("text")}


def _pieces(delta: Object) -> list[Object]:
    return objects(delta.get("tool_calls")) or objects([delta.get("function_call")])


def _function(piece: Object) -> Object:
    return as_dict(piece.get("function") or piece.get("custom")) or piece


def _arguments(piece: Object) -> str:
    return show(_function(piece).get("arguments") or _function(piece).get("input") or "")


def _calls(deltas: list[Object]) -> list[Object]:
    """Joins the pieces of tool calls in a stream's deltas."""
    calls: list[Object] = []
    open_at: dict[int | None, Object] = {}
    for delta in deltas:
        for piece in _pieces(delta):
            inner = _function(piece)
            index = as_count(piece.get("index"))
            call_id = as_str(piece.get("id"))
            call = open_at.get(index)
            # Some servers give every call the same index, and some repeat the id in every piece.
            if call is None or (inner.get("name") and call_id not in ("", call["id"])):
                call = open_at[index] = {"id": call_id, "name": "", "pieces": []}
                calls.append(call)
            call["name"] = call["name"] or inner.get("name")
            call["pieces"].append(_arguments(piece))
    return [{**call, "arguments": "".join(call["pieces"])} for call in calls]


def _choice_deltas(choices: list[Object]) -> Iterator[Object]:
    for index, choice in enumerate(choices):
        delta = {"role": "assistant", **_message_of(choice)}
        if calls := objects(delta.get("tool_calls")):
            delta["tool_calls"] = [{**call, "index": number} for number, call in enumerate(calls)]
        yield {"index": index, "delta": delta, "finish_reason": None}
        yield {"index": index, "delta": {}, "finish_reason": choice.get("finish_reason") or "stop"}
