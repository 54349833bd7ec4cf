"""What the dialects have made of one span so far."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from msgspec import UNSET

from runback.interop.spans import prompts
from runback.interop.spans.messages import of_message, read_tools
from runback.interop.spans.prompts import Said
from runback.interop.spans.span import Span
from runback.interop.spans.values import count_of, first, indexed, is_cut_off, structured
from runback.interop.traces import Chat, ChatMessage
from runback.providers.loose import Object, as_dict, as_list, as_str, parse

OTHER = "other"
"""The kind of a span that its dialect knows to be no step, such as a chain."""

_HIDDEN = "__REDACTED__"


class Reading:
    """Several dialects can describe one span. The first to give a field wins, except that a
    better account of the prompt or the reply replaces a worse one."""

    def __init__(self, span: Span) -> None:
        self.span, self.attributes = span, span.attributes
        self.kind: str | None = None
        self.name: str | None = None
        is_open = span.started is not None and span.ended is None
        self.status = "error" if span.has_failed else "unknown" if is_open else "ok"
        self.chat = Chat()
        self.prompt, self.reply = Said(), Said()
        self.input: Any = UNSET
        self.output: Any = UNSET
        self.call_id: str | None = None
        self.effect: bool | None = None
        self.lacks = list(span.lacks)
        self.is_estimated = False
        self.is_exact = False
        """Whether it is a step as Runback recorded it, which needs no tidying."""
        self.taken: set[str] = set()
        """The attributes that the step holds in full. The rest are kept raw."""
        self.parent: Reading | None = None

    def get(self, *keys: str) -> Any:
        return first(self.attributes, *keys)

    def text(self, *keys: str) -> str | None:
        return as_str(self.get(*keys)) or None

    def content(self, key: str) -> Any:
        """An attribute that holds content, unless the tracer hid it."""
        if (value := self.get(key)) == _HIDDEN:
            self.lacks.append(f"the tracer hid {key}")
            return None
        return value

    def json(self, key: str) -> Any:
        """An attribute that must be JSON."""
        value = self.content(key)
        if isinstance(value, str) and (value := parse(value, UNSET)) is UNSET:
            self.lacks.append(f"{key} is {'cut off' if is_cut_off(self.get(key)) else 'not JSON'}")
            return None
        return value

    def listed(self, prefix: str) -> tuple[list[Object], list[str]]:
        """A list that was flattened to `prefix.N.field`, and what it lacks."""
        items = indexed(self.attributes, prefix)
        absent = max(items, default=-1) + 1 - len(items)
        lacks = [f"{prefix} lacks {absent} of its items"] if absent else []
        if any(_HIDDEN in item.values() for item in items.values()):
            lacks.append(f"the tracer hid a part of {prefix}")
        return list(items.values()), lacks

    def offer_prompt(self, prompt: Said, source: str = "") -> None:
        self.prompt = prompts.best(self.prompt, prompt)
        self._take(source, is_whole=bool(prompt.messages and not prompt.lacks))

    def offer_reply(self, reply: Said, source: str = "") -> None:
        self.reply = prompts.best(self.reply, reply)
        self._take(source, is_whole=bool(reply.messages and not reply.lacks))

    def offer_request(self, value: Any, source: str = "") -> None:
        """A provider's request, a list of messages, or text. It counts only where no dialect
        has a sound prompt, because a framework's own arguments can look like a request."""
        if not self.prompt.messages or self.prompt.lacks:
            self.offer_prompt(prompts.read_prompt(value), source)
        elif source:
            self.taken.add(source)
        request = as_dict(structured(value))
        config = as_dict(request.get("config"))
        self.offer_models(asked=request.get("model"))
        self.offer_tools(request.get("tools") or config.get("tools"))
        self.offer_settings({**config, **request})

    def offer_response(self, value: Any, source: str = "") -> None:
        """A provider's response, a message, or text."""
        if response := prompts.read_response(value):
            if response.message:
                self.offer_reply(Said([of_message(response.message)]), source)
            self.offer_models(answered=response.model)
            self.offer_counts(response.usage.input_tokens, response.usage.output_tokens)
        elif not self.reply.messages:
            self.offer_reply(prompts.read_reply(value), source)

    def offer_models(self, asked: Any = None, answered: Any = None) -> None:
        self.chat.model = self.chat.model or as_str(asked) or None
        self.chat.answered_by = self.chat.answered_by or as_str(answered) or None

    def offer_tools(self, value: Any, source: str = "") -> None:
        tools = read_tools(value)
        self.chat.tools = self.chat.tools or tools
        self._take(source, is_whole=bool(tools) and len(tools or ()) == len(as_list(value)))

    def offer_settings(self, fields: Mapping[str, Any]) -> None:
        if not (self.is_exact and self.chat.settings):
            self.chat.settings = {**prompts.read_settings(fields), **self.chat.settings}

    def offer_counts(self, sent: Any, generated: Any, *cached: Any) -> None:
        sent, generated = count_of(sent), count_of(generated)
        # The conventions count cached tokens as part of the prompt. More of them than the whole
        # shows a tracer that passes on Anthropic's count, which leaves them out.
        if sent is not None and (held := sum(count_of(each) or 0 for each in cached)) > sent:
            sent = count_of(sent + held)
        # No prompt is empty: a zero is the filler of a tracer that does not count.
        if not sent:
            sent, generated = None, generated or None
        if self.chat.input_tokens is None:
            self.chat.input_tokens = sent
        if self.chat.output_tokens is None:
            self.chat.output_tokens = generated

    def offer_value(self, side: str, value: Any, source: str = "") -> None:
        """The `input` or `output` of a step that is no model call."""
        if value is None:
            return
        if getattr(self, side) is UNSET:
            setattr(self, side, structured(value))
            if is_cut_off(value):
                self.lacks.append(f"its {side} is cut off")
        self._take(source, is_whole=getattr(self, side) == structured(value))

    def offer_attributes(self, input: str, output: str) -> None:
        """Two attributes that hold what went in and what came out, whatever the kind of step."""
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
        """The attributes that the step does not hold otherwise."""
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
