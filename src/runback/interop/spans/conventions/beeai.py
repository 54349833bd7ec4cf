"""Turns BeeAI's spans into one OpenInference span for each call.

BeeAI writes a span for each event: one when a call starts, and more when it succeeds and ends. All
of them stay open until the run is over.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from msgspec.structs import replace

from runback.interop.spans.span import Span
from runback.interop.spans.values import indexed
from runback.providers.loose import Object, as_str

_KIND = "openinference.span.kind"
_EVENT = re.compile(r"(.+)\.(\w+)-\d+")
_OUTPUT = "llm.output_messages"
_ENDINGS = ("success", "error")


def regrouped(spans: Iterable[Span]) -> Iterable[Span]:
    result: list[Span] = []
    begun: dict[str, Span] = {}
    has_tool_span = False
    for original in sorted(spans, key=lambda span: span.started or 0):
        span = replace(original, attributes=dict(original.attributes))
        fields = span.attributes
        result.append(span)
        match = _EVENT.fullmatch(span.name)
        if not match:
            continue
        subject, event = match.groups()
        kind = fields.get(_KIND)
        is_call = kind in ("LLM", "TOOL")
        fields[_KIND] = "CHAIN"
        if is_call and event == "start":
            fields[_KIND] = kind
            begun[subject] = span
            has_tool_span = kind == "TOOL"
            if kind == "TOOL":
                _as_tool(span, subject.rpartition(".")[2])
        elif is_call and event in _ENDINGS and subject in begun:
            call = begun.pop(subject)
            call.attributes = {**_in_one_piece(fields), **call.attributes}
            call.ended = span.started
            call.has_failed = event == "error"
        elif event == "update" and fields.keys() >= {"tool.name", "output.value"}:
            # The agent reports each result too, even of a tool that has no spans of its own.
            if has_tool_span:
                last = next(
                    each for each in reversed(result) if each.attributes.get(_KIND) == "TOOL"
                )
                last.attributes["tool.name"] = fields["tool.name"]
            else:
                fields[_KIND] = "TOOL"
                span.ended = span.started
                _as_tool(span, "")
            has_tool_span = False
    return result


def _in_one_piece(fields: Object) -> Object:
    """Joins the chunks of a streamed reply. The first index stays, to show any dropped chunks."""
    chunks = indexed(fields, _OUTPUT)
    if not chunks:
        return fields
    text = "".join(as_str(chunk.get("message.content")) for chunk in chunks.values())
    rest = {key: value for key, value in fields.items() if not key.startswith(_OUTPUT)}
    return {**rest, f"{_OUTPUT}.{min(chunks)}.message.content": text}


def _as_tool(span: Span, name: str) -> None:
    span.attributes.setdefault("tool.name", name)
    span.attributes.setdefault("input.value", span.attributes.pop("tool.parameters", None))
