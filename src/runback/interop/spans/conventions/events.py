"""The events of the GenAI conventions, which carry the content that a span leaves out.

They come as the span's own events, as log records, or from Logfire as a list in an attribute.
"""

from __future__ import annotations

from runback.interop.spans.conventions import genai, openllmetry
from runback.interop.spans.parsed_span import ParsedSpan
from runback.interop.spans.prompts import read_prompt, read_reply
from runback.interop.spans.span import SpanEvent
from runback.providers.loose import (
    Object,
    as_dict,
    as_str,
    first,
    is_truncated,
    objects,
    structured,
)

PREFIXES = ("event:",)

_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_CHOICE = "gen_ai.choice"
_WITH_ATTRIBUTES = (
    "gen_ai.client.inference.operation.details",
    "gen_ai.content.prompt",
    "gen_ai.content.completion",
)
_BLOCK_KEYS = {"text", "toolUse", "toolResult", "reasoningContent", "image", "document"}


def kind_of(parsed: ParsedSpan) -> str | None:
    return "model" if any(event.name == _CHOICE for event in parsed.span.events) else None


def read(parsed: ParsedSpan) -> None:
    events = parsed.span.events
    span_attributes = parsed.attributes
    for event in events:
        if event.name in _WITH_ATTRIBUTES:
            parsed.attributes = event.attributes
            genai.read(parsed)
            openllmetry.read(parsed)
    parsed.attributes = span_attributes
    if parsed.kind == "model":
        read_conversation(parsed, events)
    elif parsed.kind in ("tool", "agent"):
        # Strands reports the input and output of tools and agents in the same events.
        for event in events:
            if event.name == _CHOICE:
                parsed.offer_value("output", _fields(event).get("message"))
            elif _ROLES.get(event.name) in ("user", "tool"):
                parsed.offer_value("input", _fields(event).get("content"))


def read_conversation(parsed: ParsedSpan, events: list[SpanEvent], source: str = "") -> None:
    asked = []
    answered = []
    for event in events:
        if event.name not in (*_ROLES, _CHOICE):
            continue
        fields = _fields(event)
        carriers = (event.body, fields.get("gen_ai.event.content"), fields.get("message"))
        if any(map(is_truncated, carriers)):
            parsed.lacks.append(f"an event {event.name} is cut off")
        if event.name != _CHOICE:
            asked.append(_turn(_ROLES[event.name], fields))
        elif not fields.get("index"):
            message = structured(fields.get("message"))
            has_message_keys = as_dict(message).keys() & {"role", "content", "tool_calls"}
            if not has_message_keys and message != {}:
                message = {"content": message}
            # The conventions put the calls beside the message, and tracers often inside it.
            answered.append(_turn("assistant", {"tool_calls": fields.get("tool_calls"), **message}))
    parsed.offer_prompt(read_prompt(asked or None), source)
    parsed.offer_reply(read_reply(answered))


def _fields(event: SpanEvent) -> Object:
    body = first({"body": event.body, **event.attributes}, "body", "gen_ai.event.content")
    return {**event.attributes, **as_dict(structured(body))}


def _turn(role: str, fields: Object) -> Object:
    content = fields.get("content")
    # Strands writes Bedrock's blocks as JSON text.
    blocks = objects(structured(content))
    if blocks and all(len(block) == 1 and block.keys() <= _BLOCK_KEYS for block in blocks):
        content = blocks
    return {**fields, "role": as_str(fields.get("role")) or role, "content": content}
