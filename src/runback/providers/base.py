"""What every dialect does, and the part of it that is the same for all."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod

from runback.core.errors import Error
from runback.providers.content import read_message
from runback.providers.conversation import Message, Prompt, Reply, ToolCall, Usage
from runback.providers.hosted import offers_writing
from runback.providers.loose import Object, as_count, as_dict, as_str, parse, show, without
from runback.providers.streams import JSON, read_events

Counts = tuple[int | None, int | None]
"""Input tokens and output tokens."""


class Provider(ABC):
    """One provider's wire format.

    A *document* is the provider's complete, non-streamed response. A stream is read by assembling
    its document and written by taking one apart, so the rest deals in documents only.
    """

    name: str
    _conversation_keys: tuple[str, ...]
    _tool_keys: tuple[str, ...] = ("tools",)
    _answer_key: str
    """The list in a document that holds the answer."""
    _model_key = "model"

    @abstractmethod
    def generates(self, path: str, body: Object) -> bool:
        """Whether the POST asks a model to answer."""

    @abstractmethod
    def measures(self, path: str, body: Object) -> bool:
        """Whether the POST asks for an embedding or a token count."""

    def model(self, path: str, body: object) -> str | None:
        """The model that was asked for."""
        return as_str(as_dict(body).get("model")) or None

    def with_model(self, path: str, body: object, model: str) -> tuple[str, Object]:
        """The path and body of the same request to another model."""
        return path, {**as_dict(body), "model": model}

    def can_write(self, body: object) -> bool:
        """Whether the provider may change the outside world while it answers."""
        return offers_writing(as_dict(body))

    def prompt(self, path: str, body: object) -> Prompt:
        request = as_dict(body)
        offered = [request[key] for key in self._tool_keys if request.get(key)]
        return Prompt(
            model=self.model(path, request),
            messages=tuple(self._conversation(request)),
            tools=tuple(
                tool for each in offered for tool in (each if isinstance(each, list) else [each])
            ),
            settings=without(request, "model", *self._conversation_keys, *self._tool_keys),
        )

    def reply(self, text: str) -> Reply:
        """Reads a decoded response body, streamed or not, whole or not."""
        text = text.lstrip("\ufeff \t\r\n")
        document = parse(text) if text.startswith("{") else None
        if document is not None:
            events, finished = [document], True
        elif events := read_events(text):
            document, finished = self._assemble(events)
        else:
            return Reply(None, None, Usage(absent="the response could not be read"))

        if any(each.get("error") or each.get("type") == "error" for each in (document, *events)):
            reason, finished = "the response is an error", False
        elif not finished:
            reason = "the stream ended early"
        else:
            reason = "the response reports no usage"
        model = as_str(document.get(self._model_key)) or None
        usage = _usage(self._counts(document), reason)
        return Reply(model, self._answer(document), usage, finished)

    def render(self, path: str, query: str, body: object, answer: object) -> tuple[str, str]:
        """The content type and text with which the provider would give `answer` to a request."""
        request = as_dict(body)
        if self._is_document(as_dict(answer)):
            document = as_dict(answer)
        elif message := read_message(answer):
            # Providers refuse a conversation that repeats an id, so ids depend on the request too.
            seed = json.dumps([path, request, answer], sort_keys=True)
            tag = hashlib.sha256(seed.encode()).hexdigest()[:24]
            document = {
                self._model_key: self.model(path, request) or "",
                **self._document(request, message, tag),
            }
        else:
            raise Error(
                f"{show(answer)[:80]} is not an answer that a model could give.",
                'Give a JSON string such as "Done.", or\n'
                '{"text": "...", "tool_calls": [{"name": "...", "arguments": {...}}]}, or\n'
                f"an OpenAI-style assistant message, or a complete {self.name} response.",
            )
        if self.is_streamed(path, request):
            return self._stream(query, request, document)
        return JSON, json.dumps(document)

    def calls(self, document: Object) -> tuple[ToolCall, ...]:
        """The calls in an answer that the agent is to carry out."""
        message = self._answer(document)
        return message.tool_calls if message else ()

    def streamed_calls(self, events: list[Object]) -> tuple[ToolCall, ...]:
        return self.calls(self._assemble(events)[0])

    @abstractmethod
    def ends_call(self, event: Object) -> bool:
        """Whether this event of a stream says that the calls so far are complete."""

    def argument_pieces(self, event: Object) -> list[tuple[object, str]]:
        """The pieces of arguments in this event, each with what identifies its call."""
        return []

    def is_streamed(self, path: str, request: Object) -> bool:
        return bool(request.get("stream"))

    def _is_document(self, value: Object) -> bool:
        return isinstance(value.get(self._answer_key), list)

    @abstractmethod
    def _conversation(self, request: Object) -> list[Message]: ...

    @abstractmethod
    def _assemble(self, events: list[Object]) -> tuple[Object, bool]:
        """A stream's document, without counts that are not final, and whether it finished."""

    @abstractmethod
    def _answer(self, document: Object) -> Message | None: ...

    @abstractmethod
    def _counts(self, document: Object) -> Counts: ...

    @abstractmethod
    def _document(self, request: Object, message: Message, tag: str) -> Object:
        """A document that gives `message`, with `tag` in its ids."""

    @abstractmethod
    def _stream(self, query: str, request: Object, document: Object) -> tuple[str, str]:
        """The content type and text of the document's stream."""


def object_arguments(call: ToolCall) -> Object:
    """The arguments of a call, for the formats that can carry nothing but an object."""
    if not isinstance(call.arguments, dict):
        raise Error(
            f"The arguments of the call to {call.name} are not a JSON object.",
            f'Write the call as {{"name": "{call.name}", "arguments": {{...}}}}.',
        )
    return call.arguments


def _usage(counts: Counts, reason: str) -> Usage:
    sent, generated = map(as_count, counts)
    # No prompt is empty: a zero is the filler of a server that does not count.
    if not sent:
        sent, generated = None, generated or None
    return Usage(sent, generated, reason if sent is None or generated is None else None)
