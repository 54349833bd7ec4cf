"""Amazon Bedrock's InvokeModel and InvokeModelWithResponseStream.

These pass on each family of models' own format, so each format has a class here. A stream holds the
family's own events, and Bedrock adds its counts of tokens to the last of them.
"""

from __future__ import annotations

import json
from collections.abc import Iterable

from runback.core.errors import Error
from runback.providers.anthropic_messages import AnthropicMessages
from runback.providers.base import TokenCounts
from runback.providers.bedrock_converse import BedrockConverse, OnBedrock, events_of, operation_of
from runback.providers.content import is_conversation
from runback.providers.conversation import Message
from runback.providers.loose import Object, as_count, as_dict, as_str, first, objects
from runback.providers.openai_chat import OpenAIChat
from runback.providers.streams import AWS_EVENT_STREAM, read_events

_METRICS = "amazon-bedrock-invocationMetrics"
_TEXT_MODELS = ("meta.", "mistral.", "deepseek.", "amazon.titan-text")
_TEXT_LIMITS = {"max_gen_len", "max_tokens", "textGenerationConfig"}
_TEXT_LISTS = ("outputs", "choices", "results")


class BedrockAnthropic(OnBedrock, AnthropicMessages):
    name = "bedrock.anthropic"

    def is_model_call(self, path: str, body: Object) -> bool:
        return _invokes_chat(path, body) and "anthropic_version" in body

    def _write_stream(self, query: str, request: Object, document: Object) -> tuple[str, str]:
        _, text = super()._write_stream(query, request, document)
        return _as_chunks(read_events(text))


class BedrockNova(BedrockConverse):
    """Amazon's Nova models take nearly the same body as Converse, and send the same events."""

    name = "bedrock.nova"

    def is_model_call(self, path: str, body: Object) -> bool:
        if not _invokes_chat(path, body):
            return False
        # Nova's blocks, unlike those of the other formats, have no `type`.
        blocks = objects(body["messages"][0].get("content"))
        return bool(blocks) and "type" not in blocks[0]

    def _write_stream(self, query: str, request: Object, document: Object) -> tuple[str, str]:
        return _as_chunks({name: payload} for name, payload in events_of(document))


class BedrockChat(OnBedrock, OpenAIChat):
    """The models that take OpenAI's chat completions, such as gpt-oss, Qwen and Mistral Large."""

    name = "bedrock.chat"

    def is_model_call(self, path: str, body: Object) -> bool:
        return _invokes_chat(path, body)

    def _assemble(self, events: list[Object]) -> tuple[Object, bool]:
        document, finished = super()._assemble([_as_chat_chunk(event) for event in events])
        input_tokens, output_tokens = _counted_by_bedrock(events[-1] if events else {})
        if input_tokens and not document.get("usage"):
            document["usage"] = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
        return document, finished

    def _write_stream(self, query: str, request: Object, document: Object) -> tuple[str, str]:
        _, text = super()._write_stream(query, request, document)
        return _as_chunks(read_events(text))


class BedrockText(OnBedrock):
    """The models that continue one text: Llama, Mistral, DeepSeek and Titan."""

    name = "bedrock.text"
    _conversation_keys = ("prompt", "inputText")
    _reply_key = "outputs"

    def is_model_call(self, path: str, body: Object) -> bool:
        if not _invokes(path) or not isinstance(first(body, *self._conversation_keys), str):
            return False
        # Models for images and embeddings take a prompt too.
        model = self.model(path, body) or ""
        return any(family in model for family in _TEXT_MODELS) or bool(_TEXT_LIMITS & body.keys())

    def ends_call(self, event: Object) -> bool:
        return False

    def _conversation(self, request: Object) -> list[Message]:
        return [Message("user", as_str(first(request, *self._conversation_keys)))]

    def _assemble(self, events: list[Object]) -> tuple[Object, bool]:
        pieces = [piece for piece in map(_generated_text, events) if piece is not None]
        last = events[-1] if events else {}
        generation = "".join(pieces) if pieces else None
        finished = _METRICS in last or bool(_first_result(last).get("stop_reason"))
        return {"generation": generation, _METRICS: last.get(_METRICS)}, finished

    def _reply_message(self, document: Object) -> Message | None:
        text = _generated_text(document)
        return None if text is None else Message("assistant", text)

    def _token_counts(self, document: Object) -> TokenCounts:
        if _METRICS in document:
            return _counted_by_bedrock(document)
        input_tokens = first(document, "prompt_token_count", "inputTextTokenCount")
        output_tokens = first(_first_result(document), "generation_token_count", "tokenCount")
        return as_count(input_tokens), as_count(output_tokens)

    def _is_document(self, value: Object) -> bool:
        return _generated_text(value) is not None

    def _build_document(self, request: Object, message: Message, tag: str) -> Object:
        if message.tool_calls:
            raise Error("A model that continues a text cannot call tools.", "Give a JSON string.")
        if "inputText" in request:
            result = {"outputText": message.text, "tokenCount": 0, "completionReason": "FINISH"}
            return {"inputTextTokenCount": 0, "results": [result]}
        # The other families' requests look alike, so the text is under each family's key.
        results = [{"text": message.text, "stop_reason": "stop"}]
        return {
            "generation": message.text,
            "prompt_token_count": 0,
            "generation_token_count": 0,
            "stop_reason": "stop",
            "outputs": results,
            "choices": results,
        }

    def _write_stream(self, query: str, request: Object, document: Object) -> tuple[str, str]:
        event = _first_result(document) if "results" in document else document
        return _as_chunks([{**event, _METRICS: {"inputTokenCount": 0, "outputTokenCount": 0}}])


BEDROCK_INVOKE = (BedrockAnthropic(), BedrockNova(), BedrockChat(), BedrockText())
"""In the order in which to try them: `BedrockChat` takes any conversation."""


def _invokes(path: str) -> bool:
    return operation_of(path) in ("invoke", "invoke-with-response-stream")


def _invokes_chat(path: str, body: Object) -> bool:
    return _invokes(path) and is_conversation(body.get("messages"))


def _as_chunks(events: Iterable[Object]) -> tuple[str, str]:
    lines = [f"event: chunk\ndata: {json.dumps(event)}\n\n" for event in events]
    return AWS_EVENT_STREAM, "".join(lines)


def _counted_by_bedrock(event: Object) -> TokenCounts:
    metrics = as_dict(event.get(_METRICS))
    return as_count(metrics.get("inputTokenCount")), as_count(metrics.get("outputTokenCount"))


def _as_chat_chunk(event: Object) -> Object:
    """Mistral has its own names for the `delta` and the `finish_reason` of a choice."""
    choices = [
        {
            **choice,
            "delta": first(choice, "delta", "message"),
            "finish_reason": first(choice, "finish_reason", "stop_reason"),
        }
        for choice in objects(event.get("choices"))
    ]
    return {**event, "choices": choices}


def _first_result(document: Object) -> Object:
    return next(iter(objects(first(document, *_TEXT_LISTS))), document)


def _generated_text(document: Object) -> str | None:
    result = _first_result(document)
    keys = ("generation", "outputText") if result is document else ("text", "outputText")
    text = first(result, *keys)
    return text if isinstance(text, str) else None
