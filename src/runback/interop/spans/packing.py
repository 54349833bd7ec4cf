"""Keeps spans compressed until their trace is assembled, which is only after the last file."""

from __future__ import annotations

import json
from typing import NamedTuple

import zstandard
from msgspec.structs import replace

from runback.interop.spans.span import Span

# Unlike msgspec, `json` writes every value that it can read, including NaN.
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class PackedSpan(NamedTuple):
    bare: Span
    """The span without its attributes, and without the attributes and bodies of its events."""
    content: bytes


def pack(span: Span) -> PackedSpan:
    content = _encode([span.attributes, [(event.attributes, event.body) for event in span.events]])
    events = [replace(event, attributes={}, body=None) for event in span.events]
    # The result is copied, because zstd leaves it with enough memory for the whole text.
    compressed = memoryview(zstandard.compress(content.encode(errors="surrogatepass"), 1)).tobytes()
    return PackedSpan(replace(span, attributes={}, events=events), compressed)


def unpack(packed: PackedSpan) -> Span:
    attributes, contents = json.loads(zstandard.decompress(packed.content))
    events = [
        replace(event, attributes=fields, body=body)
        for event, (fields, body) in zip(packed.bare.events, contents, strict=True)
    ]
    return replace(packed.bare, attributes=attributes, events=events)
