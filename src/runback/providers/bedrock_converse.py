"""Amazon Bedrock's Converse and ConverseStream, and what all of Bedrock's APIs share.

Bedrock streams binary frames. Capture converts them, so a stream is server-sent events here too.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from msgspec.structs import replace

from runback.providers.base import CacheCounts, Provider, TokenCounts, object_arguments
from runback.providers.content import block_messages, instructions, is_conversation, role_of
from runback.providers.conversation import Message, Prompt
from runback.providers.hosted import offers_writing_tools
from runback.providers.loose import (
    Object,
    as_count,
    as_dict,
    as_str,
    first,
    objects,
    show,
    total,
    without,
)
from runback.providers.streams import AWS_EVENT_STREAM

_CALL = re.compile(r"/model/(?P<model>.+)/(?P<operation>[a-z-]+)$")
_HARMLESS_SYSTEM_TOOLS = ("nova_grounding", "nova_code_interpreter")
_INFERENCE_KEYS = {
    "temperature": "temperature",
    **dict.fromkeys(("maxTokens", "max_tokens"), "maxTokens"),
    **dict.fromkeys(("topP", "top_p"), "topP"),
    **dict.fromkeys(("stopSequences", "stop_sequences"), "stopSequences"),
}
_REQUEST_KEYS = (
    *("messages", "system", "inferenceConfig", "toolConfig", "guardrailConfig", "outputConfig"),
    *("additionalModelRequestFields", "additionalModelResponseFieldPaths", "promptVariables"),
    *("requestMetadata", "performanceConfig", "serviceTier", "projectIdentifier"),
)
# Frameworks require usage. Zeros read back as no usage at all.
_NO_USAGE = {"inputTokens": 0, "outputTokens": 0, "totalTokens": 0}
_NO_METRICS = {"latencyMs": 0}


def operation_of(path: str) -> str:
    """Returns the last part of a path to a model on Bedrock, such as `converse`, or else ""."""
    call = _CALL.search(path)
    return call["operation"] if call else ""


def setting_path(provider: str, body: Object, path: list[str]) -> list[str]:
    """Returns where a setting that a fork names, such as `temperature`, belongs in the body."""
    key = path[0]
    if key in body or key in _REQUEST_KEYS:
        return path
    if "inputText" in body and key != "textGenerationConfig":
        return ["textGenerationConfig", *path]
    if provider not in ("bedrock.converse", "bedrock.nova"):
        return path
    if key in _INFERENCE_KEYS:
        return ["inferenceConfig", _INFERENCE_KEYS[key], *path[1:]]
    is_converse = provider == "bedrock.converse"
    return ["additionalModelRequestFields" if is_converse else "inferenceConfig", *path]


class OnBedrock(Provider):
    """On Bedrock the path names the model, and says whether the reply is streamed."""

    capture_version = 1

    def model(self, path: str, body: object) -> str | None:
        call = _CALL.search(path)
        return unquote(call["model"]) if call else None

    def with_model(self, path: str, body: object, model: str) -> tuple[str, Object]:
        new_path = _CALL.sub(rf"/model/{quote(model, safe='')}/\g<operation>", path)
        request = dict(as_dict(body))
        if "model" in request:
            request["model"] = model
        return new_path, request

    def is_streamed(self, path: str, request: Object) -> bool:
        return operation_of(path).endswith("-stream")

    def _error_in(self, event: Object) -> str | None:
        # The body of an error is only its message. Its name is in a header.
        if isinstance(first(event, "message", "Message"), str):
            return "error"
        return super()._error_in(event)

    def is_read_only(self, path: str, body: Object) -> bool:
        model = self.model(path, body) or ""
        is_read = "embed" in model or "rerank" in model
        return is_read and operation_of(path) == "invoke" and bool(body)


class BedrockConverse(OnBedrock):
    name = "bedrock.converse"
    _conversation_keys = ("messages", "system")
    _reply_key = "output"

    def is_model_call(self, path: str, body: Object) -> bool:
        if operation_of(path) not in ("converse", "converse-stream"):
            return False
        # A prompt that Bedrock stores takes the place of the model, and may need no messages.
        is_stored_prompt = ":prompt/" in (self.model(path, body) or "")
        return is_stored_prompt or is_conversation(body.get("messages"))

    def can_write(self, body: object) -> bool:
        request = as_dict(body)
        for tool in _tools(request):
            name = as_dict(tool.get("systemTool")).get("name")
            if "systemTool" in tool and name not in _HARMLESS_SYSTEM_TOOLS:
                return True
        return offers_writing_tools(as_dict(request.get("additionalModelRequestFields")))

    def prompt(self, path: str, body: object) -> Prompt:
        request = as_dict(body)
        prompt = super().prompt(path, without(request, "toolConfig"))
        if choice := without(as_dict(request.get("toolConfig")), "tools"):
            prompt.settings["toolConfig"] = choice
        tools = [tool.get("toolSpec", tool) for tool in _tools(request) if "cachePoint" not in tool]
        return replace(prompt, tools=tuple(tools))

    def ends_call(self, event: Object) -> bool:
        return "contentBlockStop" in event

    def argument_pieces(self, event: Object) -> list[tuple[object, str]]:
        change = as_dict(event.get("contentBlockDelta"))
        piece = _argument_piece(as_dict(change.get("delta")))
        return [(as_count(change.get("contentBlockIndex")), piece)] if piece else []

    def _conversation(self, request: Object) -> list[Message]:
        messages = instructions(_readable(request.get("system")))
        for turn in objects(request.get("messages")):
            messages += block_messages(role_of(turn), _readable(turn.get("content")))
        return messages

    def _assemble(self, events: list[Object]) -> tuple[Object, bool]:
        starts: dict[int | None, Object] = {}
        deltas: dict[int | None, list[Object]] = {}
        usage = None
        finished = False
        for event in events:
            if change := as_dict(first(event, "contentBlockStart", "contentBlockDelta")):
                index = as_count(change.get("contentBlockIndex"))
                # Only a tool call has an event for its start.
                starts.setdefault(index, as_dict(change.get("start")))
                deltas.setdefault(index, []).append(as_dict(change.get("delta")))
            finished = finished or "messageStop" in event
            usage = as_dict(event.get("metadata")).get("usage") or usage
        content = [_with_deltas(start, deltas[index]) for index, start in starts.items()]
        output = {"message": {"content": content}} if content or finished else None
        return {"output": output, "usage": usage}, finished

    def _reply_message(self, document: Object) -> Message | None:
        if not self._is_document(document):
            return None
        return block_messages("assistant", _readable(_content(document)))[-1]

    def _token_counts(self, document: Object) -> TokenCounts:
        usage = as_dict(document.get("usage"))
        cache = self._cache_counts(document)
        input_tokens = as_count(usage.get("inputTokens"))
        # `inputTokens` counts only what was neither read from the cache nor written to it.
        if input_tokens is not None:
            input_tokens = total(input_tokens, cache.read, cache.written)
        return input_tokens, as_count(usage.get("outputTokens"))

    def _cache_counts(self, document: Object) -> CacheCounts:
        usage = as_dict(document.get("usage"))
        for_an_hour = [
            each for each in objects(usage.get("cacheDetails")) if each.get("ttl") == "1h"
        ]
        # Nova's own format has the longer names.
        return CacheCounts(
            first(usage, "cacheReadInputTokens", "cacheReadInputTokenCount"),
            first(usage, "cacheWriteInputTokens", "cacheWriteInputTokenCount"),
            total(*(each.get("inputTokens") for each in for_an_hour)),
        )

    def _is_document(self, value: Object) -> bool:
        return isinstance(as_dict(value.get("output")).get("message"), dict)

    def _build_document(self, request: Object, message: Message, tag: str) -> Object:
        content: list[Object] = []
        if message.text or not message.tool_calls:
            content.append({"text": message.text})
        for index, call in enumerate(message.tool_calls):
            call_id = call.id or f"tooluse_{tag}{index}"
            use = {"toolUseId": call_id, "name": call.name, "input": object_arguments(call)}
            content.append({"toolUse": use})
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": "tool_use" if message.tool_calls else "end_turn",
            "usage": _NO_USAGE,
            "metrics": _NO_METRICS,
        }

    def _write_stream(self, query: str, request: Object, document: Object) -> tuple[str, str]:
        lines = [
            f"event: {name}\ndata: {json.dumps({name: payload})}\n\n"
            for name, payload in events_of(document)
        ]
        return AWS_EVENT_STREAM, "".join(lines)


def events_of(document: Object) -> Iterator[tuple[str, Object]]:
    """Yields the type and the payload of each event in which Converse would stream a document."""
    yield "messageStart", {"role": "assistant"}
    for index, block in enumerate(objects(_content(document))):
        place = {"contentBlockIndex": index}
        if use := as_dict(block.get("toolUse")):
            yield "contentBlockStart", {**place, "start": {"toolUse": without(use, "input")}}
        for delta in _deltas_of(block):
            yield "contentBlockDelta", {**place, "delta": delta}
        yield "contentBlockStop", place
    yield "messageStop", {"stopReason": document.get("stopReason") or "end_turn"}
    usage = document.get("usage") or _NO_USAGE
    yield "metadata", {"usage": usage, "metrics": document.get("metrics") or _NO_METRICS}


def _deltas_of(block: Object) -> list[Object]:
    if use := as_dict(block.get("toolUse")):
        return [{"toolUse": {"input": show(use.get("input", {}))}}]
    if thought := as_dict(block.get("reasoningContent")):
        fields = as_dict(thought.get("reasoningText")) or thought
        return [{"reasoningContent": {key: value}} for key, value in fields.items()]
    return _readable([block])


def _tools(request: Object) -> list[Object]:
    return objects(as_dict(request.get("toolConfig")).get("tools"))


def _content(document: Object) -> object:
    return as_dict(as_dict(document.get("output")).get("message")).get("content")


def _argument_piece(delta: Object) -> str:
    return as_str(as_dict(delta.get("toolUse")).get("input"))


def _with_deltas(start: Object, deltas: list[Object]) -> Object:
    if use := as_dict(start.get("toolUse")):
        return {"toolUse": {**use, "input": "".join(map(_argument_piece, deltas))}}
    return start or {"text": "".join(as_str(delta.get("text")) for delta in deltas)}


def _readable(content: object) -> list[Object]:
    """Unwraps guarded and cited text. Drops cache points, and the tools that Bedrock runs."""
    blocks = []
    for block in objects(content):
        if guarded := as_dict(block.get("guardContent")):
            blocks.append(as_dict(guarded.get("text")) or guarded)
        elif cited := as_dict(block.get("citationsContent")):
            blocks += objects(cited.get("content"))
        elif block.keys() != {"cachePoint"} and not _is_run_by_bedrock(block):
            blocks.append(block)
    return blocks


def _is_run_by_bedrock(block: Object) -> bool:
    kind = as_str(as_dict(first(block, "toolUse", "toolResult")).get("type"))
    return kind == "server_tool_use" or kind.endswith("_result")
