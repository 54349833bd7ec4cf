"""Redacts server-sent events, in which a model sends a secret a few letters at a time.

No single event holds such a secret. So the chunks of each streamed text are joined and searched,
and the replacements are then cut back into the chunks.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from runback.core.redaction.encodings import Replacement
from runback.core.values.nodes import Tree, parse, serialise

may_hold_stream = re.compile(rb"data: ?\{").search
is_stream = re.compile(r"\s*+(?:(?:event|id|retry)?:.*+\s++)*+data: ?\{").match

_EVENT = re.compile(r"^(data: ?)(\{[^\r\n]*)", re.MULTILINE)
_CHUNK_KEYS = (
    *("content", "text", "delta", "refusal", "transcript"),
    *("arguments", "partial_json", "stringValue"),
    *("thinking", "reasoning", "reasoning_content"),
    *("input", "generation", "outputText", "completion"),
)
_CHUNK = re.compile(rf'"(?:{"|".join(_CHUNK_KEYS)})": ?"((?:[^"\\]++|\\.)*+)"')
_INCREMENTAL_KEYS = (
    *("delta", "choices", "candidates"),
    *("generation", "outputs", "outputText", "completion"),
)
"""A string is a chunk of a longer text only at or below one of these keys."""
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')


class _Chunk(NamedTuple):
    """The string at `parent[key]`, inside the event with this index."""

    event: int
    parent: dict[str, Any]
    key: str


def joined_chunks(stream: str) -> str:
    """Joins all chunks, still escaped. That is enough to tell that the stream holds no secret."""
    return "".join(_CHUNK.findall(stream))


def is_bare_number(stream: str, start: int, end: int) -> bool:
    """Whether the span is a JSON number in an event, where a placeholder would be invalid JSON."""
    if not stream[start:end].isdecimal():
        return False
    line_before = stream[stream.rfind("\n", 0, start) + 1 : start]
    return bool(_EVENT.match(line_before)) and '"' not in _STRING.sub("", line_before)


class EventStream:
    def __init__(self, text: str) -> None:
        self._segments = _EVENT.split(text)
        """The stream's text, split so that every third segment is an event's JSON."""
        self._events: dict[int, Tree] = {}
        """The parsed events, by the index of their segment."""
        self._texts: dict[tuple[object, ...], list[_Chunk]] = {}
        """The chunks of each streamed text. They share the keys and `index` fields above them."""
        for index in range(2, len(self._segments), 3):
            with suppress(msgspec.MsgspecError, ValueError, RecursionError):
                self._events[index] = parse(self._segments[index])
                self._collect_chunks(index, self._events[index], ())

    def contents(self) -> Iterator[Tree]:
        """Yields each event, and then each text that the events add up to."""
        yield from self._events.values()
        yield from map(_join, self._texts.values())

    def replace(self, find: Callable[[str], Sequence[Replacement]]) -> str:
        """Returns the stream with the replacements that `find` gives for each streamed text."""
        for chunks in self._texts.values():
            text = _join(chunks)
            replacements = find(text)
            if not replacements:
                continue
            start = 0
            for event, parent, key in chunks:
                end = start + len(parent[key])
                new = _replace_in_chunk(text, start, end, replacements)
                if new != parent[key]:
                    parent[key] = new
                    self._segments[event] = serialise(self._events[event]).decode()
                start = end
        return "".join(self._segments)

    def _collect_chunks(self, event: int, tree: Tree, path: tuple[object, ...]) -> None:
        if type(tree) is list:
            for item in tree:
                self._collect_chunks(event, item, path)
        elif type(tree) is dict:
            for key, value in tree.items():
                if key.endswith(("index", "Index")) and type(value) is int:
                    path += (value,)
            for key, value in tree.items():
                child_path = (*path, key)
                if type(value) is not str:
                    self._collect_chunks(event, value, child_path)
                elif key in _CHUNK_KEYS and any(step in _INCREMENTAL_KEYS for step in child_path):
                    self._texts.setdefault(child_path, []).append(_Chunk(event, tree, key))


def _join(chunks: Sequence[_Chunk]) -> str:
    return "".join(chunk.parent[chunk.key] for chunk in chunks)


def _replace_in_chunk(text: str, start: int, end: int, replacements: Sequence[Replacement]) -> str:
    """Returns the new `text[start:end]`. A replacement goes into the chunk where it starts."""
    pieces = []
    position = start
    for old_start, old_end, new in replacements:
        if old_start < end and old_end > start:
            if old_start >= start:
                pieces += [text[position:old_start], new]
            position = old_end
    pieces.append(text[position:end])
    return "".join(pieces)
