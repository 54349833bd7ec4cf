"""Reads and writes streamed responses: server-sent events, JSON lines, or a JSON array in pieces.

A stream may have been interrupted anywhere. Only the events that arrived complete are read.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator

from runback.providers.loose import Object, objects, parse

AWS_EVENT_STREAM = "application/vnd.amazon.eventstream"
"""Binary frames, which capture converts from and to server-sent events."""
JSON = "application/json"
JSON_LINES = "application/x-ndjson"
SSE = "text/event-stream"

# `str.splitlines` would also split at U+2028, which JSON strings may hold unescaped.
_LINE_END = re.compile(r"\r\n|\n|\r")
_SEPARATOR = re.compile(r"[\s,]*")


def read_events(text: str) -> list[Object]:
    if text.startswith("["):
        pieces = _json_values(text, 1)
    elif text.startswith("{"):
        pieces = _json_values(text, 0)
    else:
        pieces = _event_data(text)
    return objects([parse(piece) for piece in pieces])


def write_events(events: Iterable[Object], *, named: bool = False) -> str:
    """Writes server-sent events, `named` after their `type` for SDKs that dispatch on the name."""
    lines = []
    for event in events:
        if named:
            lines.append(f"event: {event.get('type') or event['event_type']}\n")
        lines.append(f"data: {json.dumps(event)}\n\n")
    return "".join(lines)


def _event_data(text: str) -> Iterator[str]:
    lines: list[str] = []
    for line in (*_LINE_END.split(text), ""):
        if line.startswith("data:"):
            lines.append(line.removeprefix("data:"))
        elif lines and not line:
            yield "\n".join(lines)
            lines = []
    # Gemini ends a stream that fails with a bare JSON object, outside any event.
    start = text.find("\n{")
    if start >= 0:
        yield from _json_values(text, start)


def _json_values(text: str, start: int) -> Iterator[str]:
    decoder = json.JSONDecoder()
    end = start
    while separator := _SEPARATOR.match(text, end):
        try:
            _, end = decoder.raw_decode(text, separator.end())
        except (ValueError, RecursionError):
            return
        yield text[separator.end() : end]
