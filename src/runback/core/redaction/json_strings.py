"""Edits the strings inside an encoded value, without parsing the rest of the value.

Bytes are stored as base64 and may be compressed. They are unpacked here, so that they can be
searched and edited like any other string.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from runback.core.redaction.encodings import as_bytes, decompress
from runback.core.redaction.placeholders import PLACEHOLDER, has_encoded_marker
from runback.core.values.nodes import parse, serialise

_BASE64_NODE = rb'"\$runback":"(?:bytes|bytearray|str)","value":(?!"RUNBACK-)'
"""A redaction path may have replaced the base64 with a placeholder, which is an ordinary string."""
_STRING = re.compile(rb"(" + _BASE64_NODE + rb')?("(?:[^"\\]++|\\.)*+")')
"""Group 2 is a string literal. Group 1 is set if that literal holds base64."""
_MAX_FIELD_NAME = 64

has_base64_node = re.compile(_BASE64_NODE).search


class Edit(NamedTuple):
    """Replaces the string literal between two offsets, including its quotes."""

    start: int
    end: int
    literal: bytes


def strings_in(data: bytes) -> Iterator[str]:
    return map(_text_of, _STRING.finditer(data))


def find_edits(data: bytes, start: int, change: Callable[[str, str], str]) -> Iterator[Edit]:
    """Yields an edit for each string that `change` alters, or that holds a placeholder.

    `change` receives a string and the name of the string's field. In a command line, the name is
    the option that the string follows.
    """
    previous = ""
    previous_end = start
    for match in _STRING.finditer(data, start):
        is_base64, literal = match.groups()
        if is_base64:
            old, compress = decompress(base64.b64decode(literal))
        else:
            old, compress = parse(literal), None
        separator = data[previous_end : match.start()].strip()
        previous_end = match.end()
        if separator == b",{" and old == "value":
            # A change to memory is stored as `[name, {"value": ...}]`, and `name` is its field.
            continue
        is_field_value = separator == b":" or (is_base64 and separator == b":{")
        is_option_value = separator == b"," and previous.startswith("--")
        new = change(old, previous if is_field_value or is_option_value else "")
        previous = old[-_MAX_FIELD_NAME:]
        if new == old:
            if PLACEHOLDER.search(old) or has_encoded_marker(old):
                yield Edit(*match.span(2), literal)
        elif is_base64:
            raw = as_bytes(new)
            yield Edit(*match.span(2), serialise(compress(raw) if compress else raw))
        else:
            yield Edit(*match.span(2), serialise(new))


def apply_edits(data: bytes, edits: list[Edit]) -> bytes:
    if not edits:
        return data
    pieces = []
    position = 0
    for start, end, literal in edits:
        pieces += [data[position:start], literal]
        position = end
    pieces.append(data[position:])
    return b"".join(pieces)


def edit_and_decompress(data: bytes, change: Callable[[str], str]) -> bytes:
    """Applies `change` to every string, and leaves all bytes decompressed."""
    edits = []
    for match in _STRING.finditer(data):
        old = _text_of(match)
        new = change(old)
        if match[1]:
            edits.append(Edit(*match.span(2), serialise(as_bytes(new))))
        elif new != old:
            edits.append(Edit(*match.span(2), serialise(new)))
    return apply_edits(data, edits)


def _text_of(match: re.Match[bytes]) -> str:
    is_base64, literal = match.groups()
    if is_base64:
        return decompress(base64.b64decode(literal)).text
    return str(parse(literal))
