"""Keeps spans small until their trace is put together, which is only after the last file."""

from __future__ import annotations

import json
from typing import NamedTuple

import zstandard
from msgspec.structs import replace

from runback.interop.spans.span import Span

# Unlike msgspec, `json` gives back all that it has read, NaN included.
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class Packed(NamedTuple):
    bare: Span
    """Without its attributes, and without those and the bodies of its events."""
    content: bytes


def pack(span: Span) -> Packed:
    content = _encode([span.attributes, [(event.attributes, event.body) for event in span.events]])
    events = [replace(event, attributes={}, body=None) for event in span.events]
    # Copied, because zstd's result keeps the room that it would need for the whole text.
    compressed = memoryview(zstandard.compress(content.encode(errors="surrogatepass"), 1)).tobytes()
    return Packed(replace(span, attributes={}, events=events), compressed)


def unpack(packed: Packed) -> Span:
    attributes, contents = json.loads(zstandard.decompress(packed.content))
    events = [
        replace(event, attributes=fields, body=body)
        for event, (fields, body) in zip(packed.bare.events, contents, strict=True)
    ]
    return replace(packed.bare, attributes=attributes, events=events)
