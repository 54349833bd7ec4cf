"""Lays out two values in full for a comparison, and marks where they differ."""

from __future__ import annotations

import difflib
from typing import NamedTuple

from runback.core.codec import Tree
from runback.core.compare.difference import ABSENT, first_difference
from runback.query import excerpts, formatting
from runback.query.editing import MAX_EDITED
from runback.query.excerpts import Piece

_SHORT = 160
_MAX_FIELDS = 20
_LINES_MATCHED = 1000


class Sides(NamedTuple):
    pieces: tuple[list[Piece], list[Piece]]
    fields: list[tuple[str, str, str]]
    """The first fields that differ, each with its path and both of its values in brief."""
    is_long: bool
    """Whether a summary on one line would leave something out."""
    is_cut: bool


def sides(one: Tree, other: Tree) -> Sides:
    """Formats both values. JSON inside text is formatted too, and compared field by field."""
    values = ["(nothing)" if value == ABSENT else value for value in (one, other)]
    shown = [excerpts.shown(value, 2 * MAX_EDITED) for value in values]
    left, right = ("".join(text for _, text in each.pieces) for each in shown)
    return Sides(
        pieces=_marked(left.splitlines(keepends=True), right.splitlines(keepends=True)),
        fields=_differing_fields(*map(excerpts.with_json_parsed, values)),
        is_long=max(len(left), len(right)) > _SHORT,
        is_cut=any(each.is_cut for each in shown),
    )


def _differing_fields(one: Tree, other: Tree) -> list[tuple[str, str, str]]:
    fields = []

    def collect(path: str, before: Tree, after: Tree) -> bool:
        if path:
            fields.append((path, *formatting.both_sides(before, after)))
        return len(fields) < _MAX_FIELDS

    first_difference(one, other, (), collect)
    return fields


def _marked(one: list[str], other: list[str]) -> tuple[list[Piece], list[Piece]]:
    start = excerpts.shared_length(one, other)
    end = excerpts.shared_length(one[start:][::-1], other[start:][::-1])
    left, right = one[start : len(one) - end], other[start : len(other) - end]
    pairs = [(one[:start], other[:start])]
    if max(len(left), len(right)) > _LINES_MATCHED:
        # Matching takes quadratic time, so all that lies between the differences is marked.
        pairs.append((left, right))
    else:
        blocks = difflib.SequenceMatcher(None, left, right).get_opcodes()
        pairs += [(left[a:b], right[c:d]) for _, a, b, c, d in blocks]
    pairs.append((one[len(one) - end :], other[len(other) - end :]))
    texts = [("".join(before), "".join(after)) for before, after in pairs]
    return (
        [piece for before, after in texts for piece in _against(before, after)],
        [piece for before, after in texts for piece in _against(after, before)],
    )


def _against(text: str, other: str) -> list[Piece]:
    """Marks the part of a text that lies between the start and the end that it shares."""
    start = excerpts.shared_length(text, other)
    end = len(text) - excerpts.shared_length(text[start:][::-1], other[start:][::-1])
    pieces = [("", text[:start]), ("mark", text[start:end]), ("", text[end:])]
    return [(kind, part) for kind, part in pieces if part]
