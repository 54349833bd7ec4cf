"""The two ways a response is streamed: server-sent events, and a JSON array sent piece by piece.

Either may have been cut off anywhere. The events that arrived whole are read and the rest is not.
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
    """Server-sent events, `named` after their `type` for the SDKs that dispatch on the name."""
    return "".join(
        (f"event: {event['type']}\n" if named else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    )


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
