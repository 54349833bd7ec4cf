"""Shortens recorded values for a page, and splits them into pieces for highlighting."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import islice, takewhile
from operator import eq
from typing import NamedTuple

from runback.core.codec import Tree
from runback.core.compare.difference import ABSENT
from runback.core.log.recording import Recording
from runback.core.values.hashing import Ref

MAX_SHOWN = 20_000
MAX_PARSED = 8_000_000
_MAX_DEPTH = 40
_CONTEXT = 160
_DIFFERING = 2_000
_WORD = re.compile(r"\w+|\s+|.", re.DOTALL)
_JSON_START = re.compile(r'\s*[\[{"]')
_WORDS_MATCHED = 400
_ACCIDENTAL_MATCH = 2

Piece = tuple[str, str]
"""A kind (`key`, `string`, `literal`, `note`, `mark` or empty) and a text."""


class Shown(NamedTuple):
    pieces: list[Piece]
    is_cut: bool = False
    is_text: bool = False
    size: int | None = None
    availability: str = "present"


def stored(recording: Recording, ref: Ref) -> Shown:
    availability = recording.availability(ref)
    if not recording.has(ref):
        return Shown([], availability=availability)
    if ref.size > MAX_PARSED:
        start = recording.read(ref)[:MAX_SHOWN].decode(errors="ignore")
        return Shown([("", start)], is_cut=True, size=ref.size, availability=availability)
    return shown(recording.tree(ref))._replace(size=ref.size, availability=availability)


def shown(tree: Tree, limit: int = MAX_SHOWN) -> Shown:
    """Formats a value. Text that holds a JSON object or list, as tool results may, is parsed."""
    tree = with_json_parsed(tree)
    if isinstance(tree, str) and tree:
        return Shown([("", tree[:limit])], len(tree) > limit, is_text=True)
    pieces = []
    left = limit
    for kind, text in _pieces(tree, 0, limit, is_for_reading=True):
        pieces.append((kind, text[:left]))
        left -= len(text)
        if left < 0:
            break
    return Shown(pieces, left < 0)


def with_json_parsed(tree: Tree) -> Tree:
    """Returns the object or list that a text holds as JSON, or else the value as it is.

    A text stays as it is if parsing would lose a part of it, since a person may approve what they
    are shown.
    """
    parsed = tree
    with suppress(ValueError, ArithmeticError, RecursionError):
        # A result that was encoded twice is a string in quotes.
        while isinstance(parsed, str) and len(parsed) <= MAX_PARSED and _JSON_START.match(parsed):
            parsed = json.loads(parsed, object_pairs_hook=_whole_object, parse_float=_exact_float)
    return parsed if isinstance(parsed, dict | list) else tree


def _whole_object(pairs: list[tuple[str, Tree]]) -> dict[str, Tree]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError
    return fields


def _exact_float(text: str) -> float:
    number = float(text)
    # Seventeen digits are how some programs write any float.
    if Decimal(text) not in (Decimal(repr(number)), Decimal(f"{number:.17g}")):
        raise ValueError
    return number


def _pieces(tree: Tree, depth: int, limit: int, *, is_for_reading: bool = False) -> Iterator[Piece]:
    """For reading, JSON inside a string is formatted too, and a line break is not escaped."""
    if is_for_reading and isinstance(tree, str):
        parsed = with_json_parsed(tree)
        if parsed is tree:
            lines = (json.dumps(line, ensure_ascii=False) for line in tree[:limit].split("\n"))
            yield "string", '"' + "\n".join(line[1:-1] for line in lines) + '"'
            return
        yield "note", "JSON text"
        tree = parsed
    if not (tree and isinstance(tree, dict | list | tuple)):
        is_string = isinstance(tree, str)
        text = json.dumps(tree[:limit] if is_string else tree, ensure_ascii=False)
        yield "string" if is_string else "literal", text
        return
    opening, closing = "{}" if isinstance(tree, dict) else "[]"
    if depth == _MAX_DEPTH:
        yield "", f"{opening}…{closing}"
        return
    for index, item in enumerate(tree):
        yield "", f"{',' if index else opening}\n{'  ' * (depth + 1)}"
        if isinstance(tree, dict):
            yield "key", json.dumps(item[:limit], ensure_ascii=False)
            yield "", ": "
        inner = tree[item] if isinstance(tree, dict) else item
        yield from _pieces(inner, depth + 1, limit, is_for_reading=is_for_reading)
    yield "", f"\n{'  ' * depth}{closing}"


def shared_length(one: Iterable[object], other: Iterable[object]) -> int:
    """Returns the length of the common prefix."""
    return sum(takewhile(bool, map(eq, one, other)))


def marked(one: str, other: str) -> tuple[list[Piece], list[Piece]]:
    """Returns the part of each text around the differences, with differing words as a `mark`."""
    start = shared_length(one, other)
    end = shared_length(one[start:][::-1], other[start:][::-1])
    cut_before = max(start - _CONTEXT, 0)
    cut_after = max(end - _CONTEXT, 0)
    texts = [text[cut_before : len(text) - cut_after] for text in (one, other)]
    words = [_WORD.findall(text[:_DIFFERING]) for text in texts]
    is_long = len(words[1]) > _WORDS_MATCHED
    matcher = difflib.SequenceMatcher(None, words[0], words[1], autojunk=is_long)
    # Texts that share only a word here and there read best as wholly different.
    blocks = matcher.get_matching_blocks()
    shared = [b for b in blocks if b.size > _ACCIDENTAL_MATCH or b in (blocks[0], *blocks[-2:])]

    def side(index: int) -> list[Piece]:
        own = words[index]
        pieces = [("", "…" if cut_before else "")]
        position = 0
        for block in shared:
            start = block[index]
            if start > position:
                pieces.append(("mark", "".join(own[position:start])))
            position = start + block.size
            pieces.append(("", "".join(own[start:position])))
        is_cut = cut_after or len(texts[index]) > _DIFFERING
        return [*pieces, ("", "…" if is_cut else "")]

    return side(0), side(1)


def sides(one: Tree, other: Tree) -> tuple[list[Piece], list[Piece]]:
    """Returns two different values, shortened to the place where they differ."""
    if isinstance(one, str) and isinstance(other, str):
        size = 1 << 16
        starts = range(0, max(len(one), len(other)), size)
        # Whole blocks compare far faster than characters do.
        at = next((n for n in starts if one[n : n + size] != other[n : n + size]), 0)
        at = max(at - 2 * _CONTEXT, 0)
        return marked(one[at : at + 2 * size], other[at : at + 2 * size])
    return marked(_flat(one), _flat(other))


def _flat(tree: Tree) -> str:
    if tree == ABSENT:
        return "(nothing)"
    return "".join(text for _, text in islice(_pieces(tree, 0, _DIFFERING), MAX_SHOWN))
