"""BeeAI writes a span for each event: one when a call starts, and more when it succeeds and ends.
They all stay open until the run is over. This makes one OpenInference span of each call."""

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
    """It goes through the spans twice."""
    if not any("beeai.version" in span.attributes for span in spans):
        return spans
    result: list[Span] = []
    begun: dict[str, Span] = {}
    has_tool_span = False
    for original in sorted(spans, key=lambda span: span.started or 0):
        span = replace(original, attributes=dict(original.attributes))
        fields = span.attributes
        result.append(span)
        if not (named := _EVENT.fullmatch(span.name)):
            continue
        subject, event = named.groups()
        kind, fields[_KIND] = fields.get(_KIND), "CHAIN"
        if kind in ("LLM", "TOOL") and event == "start":
            fields[_KIND], begun[subject] = kind, span
            has_tool_span = kind == "TOOL"
            if kind == "TOOL":
                _as_tool(span, subject.rpartition(".")[2])
        elif kind in ("LLM", "TOOL") and event in _ENDINGS and (call := begun.pop(subject, None)):
            call.attributes = {**_in_one_piece(fields), **call.attributes}
            call.ended, call.has_failed = span.started, event == "error"
        elif event == "update" and fields.keys() >= {"tool.name", "output.value"}:
            # The agent reports each result too, even of a tool that has no spans of its own.
            if has_tool_span:
                last = next(
                    each for each in reversed(result) if each.attributes.get(_KIND) == "TOOL"
                )
                last.attributes["tool.name"] = fields["tool.name"]
            else:
                fields[_KIND], span.ended = "TOOL", span.started
                _as_tool(span, "")
            has_tool_span = False
    return result


def _in_one_piece(fields: Object) -> Object:
    """Each chunk of a streamed reply is a message. The first index shows how many were dropped."""
    if not (chunks := indexed(fields, _OUTPUT)):
        return fields
    text = "".join(as_str(chunk.get("message.content")) for chunk in chunks.values())
    rest = {key: value for key, value in fields.items() if not key.startswith(_OUTPUT)}
    return {**rest, f"{_OUTPUT}.{min(chunks)}.message.content": text}


def _as_tool(span: Span, name: str) -> None:
    span.attributes.setdefault("tool.name", name)
    span.attributes.setdefault("input.value", span.attributes.pop("tool.parameters", None))
