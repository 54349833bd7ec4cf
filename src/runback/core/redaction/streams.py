"""Server-sent events, in which a model spells out a secret a few letters at a time."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from runback.core.codec import Tree, parse, serialise

may_hold_stream = re.compile(rb"data: ?\{").search
is_stream = re.compile(r"\s*+(?:(?:event|id|retry)?:.*+\s++)*+data: ?\{").match

_EVENT = re.compile(r"^(data: ?)(\{[^\r\n]*)", re.MULTILINE)
_TEXTS = (
    *("content", "text", "delta", "refusal", "transcript"),
    *("arguments", "partial_json", "stringValue"),
)
_THOUGHTS = ("thinking", "reasoning", "reasoning_content")
_PIECE = re.compile(rf'"(?:{"|".join(_TEXTS + _THOUGHTS)})": ?"((?:[^"\\]++|\\.)*+)"')
_GROWING = ("delta", "choices", "candidates")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')

Replacement = tuple[int, int, str]


class _Piece(NamedTuple):
    event: int
    holder: dict[str, Any]
    key: str


def joined_chunks(stream: str) -> str:
    """All of its pieces, still escaped. That is enough to tell that it holds no secret."""
    return "".join(_PIECE.findall(stream))


def is_bare_number(stream: str, start: int, end: int) -> bool:
    """Such as an event's time. A placeholder there would leave the event unreadable."""
    line = stream[stream.rfind("\n", 0, start) + 1 : start]
    return bool(
        stream[start:end].isdecimal() and _EVENT.match(line) and '"' not in _STRING.sub("", line)
    )


class Stream:
    def __init__(self, text: str) -> None:
        self._parts = _EVENT.split(text)
        self._events: dict[int, Tree] = {}
        self._threads: dict[tuple[object, ...], list[_Piece]] = {}
        for at in range(2, len(self._parts), 3):
            with suppress(msgspec.MsgspecError, ValueError, RecursionError):
                self._events[at] = parse(self._parts[at])
                self._gather(at, self._events[at], ())

    def contents(self) -> Iterator[Tree]:
        """Each event, and each text that the events add up to."""
        yield from self._events.values()
        yield from map(_joined, self._threads.values())

    def replaced(self, find: Callable[[str], Sequence[Replacement]]) -> str:
        """What replaces a part of a text goes whole into the piece in which that part begins."""
        for pieces in self._threads.values():
            text, start = _joined(pieces), 0
            found = find(text)
            for event, holder, key in pieces if found else ():
                end = start + len(holder[key])
                if (new := _cut(text, start, end, found)) != holder[key]:
                    holder[key] = new
                    self._parts[event] = serialise(self._events[event]).decode()
                start = end
        return "".join(self._parts)

    def _gather(self, event: int, tree: Tree, thread: tuple[object, ...]) -> None:
        """The pieces of one text have the same keys and the same indices on the way to them."""
        if type(tree) is list:
            for item in tree:
                self._gather(event, item, thread)
        elif type(tree) is dict:
            thread += tuple(v for k, v in tree.items() if k.endswith("index") and type(v) is int)
            for key, value in tree.items():
                if type(value) is not str:
                    self._gather(event, value, (*thread, key))
                elif key in _TEXTS + _THOUGHTS and any(k in _GROWING for k in (*thread, key)):
                    self._threads.setdefault((*thread, key), []).append(_Piece(event, tree, key))


def _joined(pieces: Sequence[_Piece]) -> str:
    return "".join(piece.holder[piece.key] for piece in pieces)


def _cut(text: str, start: int, end: int, replacements: Sequence[Replacement]) -> str:
    kept, done = [], start
    for first, last, new in replacements:
        if first < end and last > start:
            kept += [text[done:first], new] if first >= start else []
            done = last
    return "".join([*kept, text[done:end]])
