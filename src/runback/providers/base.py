"""The interface of a provider, and the logic that all providers share."""

from __future__ import annotations

import hashlib
import json
import re
from abc import ABC, abstractmethod
from typing import NamedTuple

from runback.core.errors import Error
from runback.providers.content import read_message
from runback.providers.conversation import Message, Prompt, Reply, ToolCall, Usage
from runback.providers.hosted import offers_writing_tools
from runback.providers.loose import Object, as_count, as_dict, as_str, parse, show, without
from runback.providers.streams import JSON, read_events

TokenCounts = tuple[int | None, int | None]
"""Input tokens and output tokens."""

_ERROR_CODE = re.compile(r"[\w.-]{1,64}")


class CacheCounts(NamedTuple):
    """The parts of the input tokens that have prices of their own, as the response gives them."""

    read: object = None
    written: object = None
    written_for_an_hour: object = None


class Provider(ABC):
    """One provider's API.

    A *document* is the provider's complete, non-streamed response. A stream is read by assembling
    its document, and written by taking a document apart, so the other methods handle only
    documents.
    """

    name: str
    capture_version = 0
    """The `Launch.capture_version` from which on a request to this API is a model step."""
    _conversation_keys: tuple[str, ...]
    _tool_keys: tuple[str, ...] = ("tools",)
    _reply_key: str
    """The key of the list in a document that holds the reply."""
    _model_key = "model"
    streams_json_lines = False
    """Whether each event of a stream is a line of JSON, and not a server-sent event."""

    @abstractmethod
    def is_model_call(self, path: str, body: Object) -> bool:
        """Whether the POST asks a model for a reply."""

    @abstractmethod
    def is_read_only(self, path: str, body: Object) -> bool:
        """Whether the POST asks for an embedding or a token count."""

    def model(self, path: str, body: object) -> str | None:
        """Returns the name of the model that the request asks for."""
        return as_str(as_dict(body).get("model")) or None

    def with_model(self, path: str, body: object, model: str) -> tuple[str, Object]:
        """Returns the path and body of the same request to another model."""
        return path, {**as_dict(body), "model": model}

    def can_write(self, body: object) -> bool:
        """Whether the request lets the provider run tools that have side effects."""
        return offers_writing_tools(as_dict(body))

    def takes_instructions(self, request: Object) -> bool:
        """Whether the request has a place for a system prompt."""
        keys = request.keys()
        return not {"prompt", "inputText"} & keys or bool({"messages", "input"} & keys)

    def prompt(self, path: str, body: object) -> Prompt:
        request = as_dict(body)
        tools = []
        for key in self._tool_keys:
            offered = request.get(key)
            if isinstance(offered, list):
                tools += offered
            elif offered:
                tools.append(offered)
        return Prompt(
            model=self.model(path, request),
            messages=tuple(self._conversation(request)),
            tools=tuple(tools),
            settings=without(request, "model", *self._conversation_keys, *self._tool_keys),
        )

    def holds_conversation(self, key: str) -> bool:
        """Whether this field of a request is a part of its conversation."""
        return key in self._conversation_keys

    def begins_message(self, item: Object) -> bool:
        """Whether this item of a conversation is never joined with the item before it."""
        return True

    def messages_in(self, key: str, items: list[Object]) -> list[Message]:
        """Reads some items of the request's field `key`, from one on that begins a message."""
        return self._conversation({key: items})

    def reply(self, text: str) -> Reply:
        """Reads a decoded response body, which may be streamed and may be incomplete."""
        text = text.lstrip("\ufeff \t\r\n")
        document = parse(text) if text.startswith("{") else None
        if document is not None:
            events = [document]
            finished = not self._is_pending(document)
        elif events := read_events(text):
            document, finished = self._assemble(events)
        else:
            return Reply(None, None, Usage(absent="the response could not be read"))

        error = next(filter(None, map(self._error_in, (*events, document))), None)
        if error:
            reason = "the response is an error"
            finished = False
        elif not finished:
            reason = "the stream ended early"
        else:
            reason = "the response reports no usage"
        model = as_str(document.get(self._model_key)) or None
        usage = _usage(self._token_counts(document), self._cache_counts(document), reason)
        return Reply(model, self._reply_message(document), usage, finished, error)

    def render(self, path: str, query: str, body: object, answer: object) -> tuple[str, str]:
        """Returns the content type and text with which the provider would give this reply."""
        request = as_dict(body)
        if self._is_document(as_dict(answer)):
            document = as_dict(answer)
        elif message := read_message(answer):
            # Providers refuse a conversation that repeats an id, so ids depend on the request too.
            seed = json.dumps([path, request, answer], sort_keys=True)
            tag = hashlib.sha256(seed.encode()).hexdigest()[:24]
            document = {
                self._model_key: self.model(path, request) or "",
                **self._build_document(request, message, tag),
            }
        else:
            raise Error(
                f"{show(answer)[:80]} is not a valid result for a model call.",
                'Give a JSON string such as "Done.", or\n'
                '{"text": "...", "tool_calls": [{"name": "...", "arguments": {...}}]}, or\n'
                f"an OpenAI-style assistant message, or a complete {self.name} response.",
            )
        if self.is_streamed(path, request):
            return self._write_stream(query, request, document)
        return JSON, json.dumps(document)

    def calls(self, document: Object) -> tuple[ToolCall, ...]:
        """Returns the tool calls in a response that the agent has to run."""
        message = self._reply_message(document)
        return message.tool_calls if message else ()

    def finished_calls(self, text: str) -> tuple[ToolCall, ...]:
        """Returns the calls in a body that is one JSON document, or lines of JSON."""
        document = parse(text)
        if document is None:
            return self.streamed_calls(read_events(text)) if self.streams_json_lines else ()
        return () if self._is_pending(document) else self.calls(document)

    def streamed_calls(self, events: list[Object]) -> tuple[ToolCall, ...]:
        return self.calls(self._assemble(events)[0])

    @abstractmethod
    def ends_call(self, event: Object) -> bool:
        """Whether this event of a stream says that the calls so far are complete."""

    def argument_pieces(self, event: Object) -> list[tuple[object, str]]:
        """Returns the pieces of arguments in this event, each with a key for its call."""
        return []

    def is_streamed(self, path: str, request: Object) -> bool:
        return bool(request.get("stream"))

    def _is_document(self, value: Object) -> bool:
        return isinstance(value.get(self._reply_key), list)

    def _is_pending(self, document: Object) -> bool:
        """Whether the document says that the model has not finished."""
        return False

    def _error_in(self, event: Object) -> str | None:
        """Returns the code of the error that an event or a document reports, if it reports one."""
        if error := event.get("error"):
            return error_code(error)
        return error_code(event) if event.get("type") == "error" else None

    def _cache_counts(self, document: Object) -> CacheCounts:
        return CacheCounts()

    @abstractmethod
    def _conversation(self, request: Object) -> list[Message]: ...

    @abstractmethod
    def _assemble(self, events: list[Object]) -> tuple[Object, bool]:
        """Returns a stream's document, without provisional counts, and whether it finished."""

    @abstractmethod
    def _reply_message(self, document: Object) -> Message | None: ...

    @abstractmethod
    def _token_counts(self, document: Object) -> TokenCounts: ...

    @abstractmethod
    def _build_document(self, request: Object, message: Message, tag: str) -> Object:
        """Returns a document whose reply is `message`, with `tag` in its ids."""

    @abstractmethod
    def _write_stream(self, query: str, request: Object, document: Object) -> tuple[str, str]:
        """Returns the content type and text of the document as a stream."""


def object_arguments(call: ToolCall) -> Object:
    """Returns the arguments of a call, for a provider that accepts only a JSON object."""
    if not isinstance(call.arguments, dict):
        raise Error(
            f"The arguments of the call to {call.name} are not a JSON object.",
            f'Write the call as {{"name": "{call.name}", "arguments": {{...}}}}.',
        )
    return call.arguments


def error_code(error: object) -> str:
    """Returns an error's short name. Its message may quote the prompt, and so is never used."""
    for key in ("code", "status", "type"):
        code = as_str(as_dict(error).get(key))
        if _ERROR_CODE.fullmatch(code):
            return code
    return str(as_count(as_dict(error).get("code")) or "error")


def _usage(counts: TokenCounts, cache: CacheCounts, reason_if_absent: str) -> Usage:
    input_tokens, output_tokens = map(as_count, counts)
    # No prompt is empty, so a zero comes from a server that does not count.
    if not input_tokens:
        return Usage(None, output_tokens or None, reason_if_absent)
    absent = reason_if_absent if output_tokens is None else None
    cached = [as_count(count) or None for count in cache]
    return Usage(input_tokens, output_tokens, absent, *cached)
