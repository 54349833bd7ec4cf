"""Collects what the conventions have read from one span."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from msgspec import UNSET

from runback.core.log.vocabulary import StepStatus
from runback.interop.spans import prompts
from runback.interop.spans.prompts import KnownMessages, MessageList
from runback.interop.spans.span import Span
from runback.interop.spans.values import count_of, indexed
from runback.interop.traces import Chat
from runback.providers.chat_format import ChatMessage, canonical_tools, from_message
from runback.providers.loose import (
    Object,
    as_dict,
    as_list,
    as_str,
    first,
    is_truncated,
    parse,
    structured,
)

OTHER = "other"
"""The kind of a span that its convention knows is not a step, such as a chain."""

_HIDDEN = "__REDACTED__"


class ParsedSpan:
    """A span on its way to becoming a step.

    Several conventions can describe one span, and each offers what it finds. The first offer of a
    field wins, except that a better version of the prompt or the reply replaces a worse one. The
    `source` of an offer is the attribute that the value came from.
    """

    def __init__(self, span: Span, known_messages: KnownMessages | None = None) -> None:
        self.span = span
        self.known_messages = known_messages
        self.attributes = span.attributes
        self.kind: str | None = None
        self.name: str | None = None
        self.status = _status_of(span)
        self.chat = Chat()
        self.prompt = MessageList()
        self.reply = MessageList()
        self.input: Any = UNSET
        self.output: Any = UNSET
        self.call_id: str | None = None
        self.thread: str | None = None
        self.effect: bool | None = None
        self.lacks = list(span.lacks)
        self.is_estimated = False
        """Whether the token counts are Langfuse's estimates."""
        self.is_native = False
        """Whether Runback exported the span, so that it already is exactly one step."""
        self.taken: set[str] = set()
        """The attributes that the step holds in full. The rest are kept raw."""
        self.parent: ParsedSpan | None = None

    def get(self, *keys: str) -> Any:
        return first(self.attributes, *keys)

    def text(self, *keys: str) -> str | None:
        return as_str(self.get(*keys)) or None

    def content(self, key: str) -> Any:
        """Returns an attribute that holds content, or None if the tracer hid it."""
        value = self.get(key)
        if value == _HIDDEN:
            self.lacks.append(f"the tracer hid {key}")
            return None
        return value

    def json(self, key: str) -> Any:
        """Returns an attribute that must be JSON, parsed, or None if it is not JSON."""
        text = self.content(key)
        if not isinstance(text, str):
            return text
        value = parse(text, UNSET)
        if value is UNSET:
            problem = "cut off" if is_truncated(text) else "not JSON"
            self.lacks.append(f"{key} is {problem}")
            return None
        return value

    def listed(self, prefix: str) -> tuple[list[Object], list[str]]:
        """Returns a list that was flattened to `prefix.N.field`, and what the list lacks."""
        items = indexed(self.attributes, prefix)
        absent = max(items, default=-1) + 1 - len(items)
        lacks = [f"{prefix} lacks {absent} of its items"] if absent else []
        if any(_HIDDEN in item.values() for item in items.values()):
            lacks.append(f"the tracer hid a part of {prefix}")
        return list(items.values()), lacks

    def offer_prompt(self, prompt: MessageList, source: str = "") -> None:
        self.prompt = prompts.best(self.prompt, prompt)
        self._take(source, is_whole=prompt.is_complete)

    def offer_reply(self, reply: MessageList, source: str = "") -> None:
        self.reply = prompts.best(self.reply, reply)
        self._take(source, is_whole=reply.is_complete)

    def offer_request(self, value: Any, source: str = "") -> None:
        """Offers a provider's request, a list of messages, or text.

        Its prompt counts only if no convention has given a complete prompt, because a framework's
        own arguments can look like a request.
        """
        if not self.prompt.is_complete:
            self.offer_prompt(prompts.read_prompt(value, known=self.known_messages), source)
        elif source:
            self.taken.add(source)
        request = as_dict(structured(value))
        config = as_dict(request.get("config"))
        self.offer_models(asked=request.get("model"))
        self.offer_tools(request.get("tools") or config.get("tools"))
        self.offer_settings({**config, **request})

    def offer_response(self, value: Any, source: str = "") -> None:
        """Offers a provider's response, a message, or text."""
        if response := prompts.read_response(value):
            if response.message:
                self.offer_reply(MessageList([from_message(response.message)]), source)
            self.offer_models(answered=response.model)
            self.offer_counts(response.usage.input_tokens, response.usage.output_tokens)
        elif not self.reply.messages:
            self.offer_reply(prompts.read_reply(value), source)

    def offer_models(self, asked: Any = None, answered: Any = None) -> None:
        self.chat.model = self.chat.model or as_str(asked) or None
        self.chat.answered_by = self.chat.answered_by or as_str(answered) or None

    def offer_tools(self, value: Any, source: str = "") -> None:
        tools = canonical_tools(value)
        self.chat.tools = self.chat.tools or tools
        self._take(source, is_whole=tools is not None and len(tools) == len(as_list(value)))

    def offer_settings(self, fields: Mapping[str, Any]) -> None:
        if not (self.is_native and self.chat.settings):
            self.chat.settings = {**prompts.read_settings(fields), **self.chat.settings}

    def offer_counts(self, input_count: Any, output_count: Any, *cached_counts: Any) -> None:
        input_tokens = count_of(input_count)
        output_tokens = count_of(output_count)
        cached_tokens = sum(count_of(count) or 0 for count in cached_counts)
        # The conventions count cached tokens as part of the prompt. If they exceed the prompt, the
        # tracer has passed on Anthropic's count, which leaves them out.
        if input_tokens is not None and cached_tokens > input_tokens:
            input_tokens = count_of(input_tokens + cached_tokens)
        # No prompt is empty, so a zero comes from a tracer that does not count.
        if not input_tokens:
            input_tokens = None
            output_tokens = output_tokens or None
        if self.chat.input_tokens is None:
            self.chat.input_tokens = input_tokens
        if self.chat.output_tokens is None:
            self.chat.output_tokens = output_tokens

    def offer_value(self, side: str, value: Any, source: str = "") -> None:
        """Offers the `input` or the `output` of a step that is not a model call."""
        if value is None:
            return
        parsed = structured(value)
        if getattr(self, side) is UNSET:
            setattr(self, side, parsed)
            if is_truncated(parsed):
                self.lacks.append(f"its {side} is cut off")
        self._take(source, is_whole=getattr(self, side) == parsed)

    def offer_json_output(self, key: str) -> None:
        """Offers an output that is always written as JSON, so that even plain text is in quotes."""
        text = self.content(key)
        self.offer_value("output", parse(text, text) if isinstance(text, str) else text, key)

    def offer_attributes(self, input: str, output: str) -> None:
        """Offers the two attributes that hold the input and the output, for any kind of step."""
        if self.kind == "model":
            self.offer_request(self.content(input), input)
            self.offer_response(self.content(output), output)
        else:
            self.offer_value("input", self.content(input), input)
            self.offer_value("output", self.content(output), output)

    @property
    def has_counts(self) -> bool:
        return (self.chat.input_tokens, self.chat.output_tokens) != (None, None)

    @property
    def rest(self) -> Object:
        """The attributes whose content is in no field of the step."""
        lists = tuple(f"{key}." for key in self.taken)
        return {
            key: value
            for key, value in self.attributes.items()
            if key not in self.taken and not key.startswith(lists)
        }

    @property
    def answer(self) -> ChatMessage | None:
        if not self.reply.messages:
            return None
        has_choices = (count_of(self.chat.settings.get("n")) or 1) > 1
        return prompts.one_reply(self.reply.messages, are_choices=has_choices)

    def _take(self, source: str, *, is_whole: bool) -> None:
        if source and is_whole:
            self.taken.add(source)


def _status_of(span: Span) -> StepStatus:
    if span.has_failed:
        return "error"
    if span.started is not None and span.ended is None:
        return "unknown"
    return "ok"
