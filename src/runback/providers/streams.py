"""Reads and writes streamed responses: server-sent events, or a JSON array sent piece by piece.

A stream may have been interrupted anywhere. Only the events that arrived complete are read.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator

from runback.providers.loose import Object, objects, parse

JSON = "application/json"
SSE = "text/event-stream"

# `str.splitlines` would also split at U+2028, which JSON strings may hold unescaped.
_LINE_END = re.compile(r"\r\n|\n|\r")
_SEPARATOR = re.compile(r"[\s,]*")


def read_events(text: str) -> list[Object]:
    pieces = _array_items(text) if text.startswith("[") else _event_data(text)
    return objects([parse(piece) for piece in pieces])


def write_events(events: Iterable[Object], *, named: bool = False) -> str:
    """Writes server-sent events, `named` after their `type` for SDKs that dispatch on the name."""
    lines = []
    for event in events:
        if named:
            lines.append(f"event: {event['type']}\n")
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


def _array_items(text: str) -> Iterator[str]:
    decoder = json.JSONDecoder()
    end = 1
    while separator := _SEPARATOR.match(text, end):
        try:
            _, end = decoder.raw_decode(text, separator.end())
        except (ValueError, RecursionError):
            return
        yield text[separator.end() : end]
