"""Keeps spans compressed until their trace is assembled, which is only after the last file."""

from __future__ import annotations

import marshal
from typing import NamedTuple

import zstandard
from msgspec.structs import replace

from runback.interop.spans.span import Span

_MARSHAL_VERSION = 2
"""The last version that writes equal values as equal bytes. The bytes never leave this process."""
_SMALL_BYTES = 512
"""Compression would save too little on content up to this size."""
_ZSTD = b"\x28\xb5\x2f\xfd"


class PackedSpan(NamedTuple):
    bare: Span
    """The span without its attributes, and without the attributes and bodies of its events."""
    content: bytes
    is_beeai: bool
    """BeeAI's spans are regrouped before they are read, and this tells so without unpacking."""


def pack(span: Span) -> PackedSpan:
    values = [span.attributes, [(event.attributes, event.body) for event in span.events]]
    content = marshal.dumps(values, _MARSHAL_VERSION)
    if len(content) > _SMALL_BYTES:
        # The result is copied, because zstd leaves it with enough memory for the whole text.
        content = memoryview(zstandard.compress(content, 1)).tobytes()
    events = [replace(event, attributes={}, body=None) for event in span.events]
    bare = replace(span, attributes={}, events=events)
    return PackedSpan(bare, content, is_beeai="beeai.version" in span.attributes)


def unpack(packed: PackedSpan) -> Span:
    content = packed.content
    if content.startswith(_ZSTD):
        content = zstandard.decompress(content)
    attributes, contents = marshal.loads(content)
    events = [
        replace(event, attributes=fields, body=body)
        for event, (fields, body) in zip(packed.bare.events, contents, strict=True)
    ]
    return replace(packed.bare, attributes=attributes, events=events)
