"""The file formats that hold spans."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from types import ModuleType
from typing import Any

import msgspec

from runback.core.errors import Error
from runback.interop.spans.file_formats import flat, jaeger, langfuse, otlp
from runback.interop.spans.file_formats.nodes import Node
from runback.interop.spans.packing import Packed, pack

_ENVELOPES = (otlp, jaeger, langfuse, flat)
_STRANGE = "is neither a span nor a batch of spans, unlike the rest of the file"


def holds(document: Any) -> bool:
    return any(map(_envelope_of, _records([document])))


def read_documents(documents: Iterable[Any]) -> list[Packed] | None:
    """The spans in the JSON documents of one file. None if they are not a span format."""
    spans: list[Packed] = []
    stranger, has_envelope = None, False
    for node in _records(documents):
        if envelope := _envelope_of(node):
            has_envelope = True
        elif node.value != {}:
            # An empty object is OTLP's request that carries nothing.
            stranger = stranger or node
        if stranger and has_envelope:
            raise stranger.error(_STRANGE)
        try:
            spans += map(pack, envelope.read(node) if envelope else ())
        except RecursionError:
            raise node.error("is nested too deeply") from None
    return spans if has_envelope else None


def read_request(data: bytes) -> list[Packed] | None:
    """The spans of a file that is one sound request in OTLP JSON, parsed one by one so that the
    file is never in memory as objects. None for any other: `read_documents` says what is wrong."""
    with suppress(Error, ValueError, msgspec.MsgspecError, RecursionError):
        if request := otlp.outline(data):
            return read_documents([request])
    return None


def _envelope_of(node: Node) -> ModuleType | None:
    return next((each for each in _ENVELOPES if each.holds(node)), None)


def _records(documents: Iterable[Any]) -> Iterator[Node]:
    rest = iter(documents)
    head = list(islice(rest, 2))
    for number, document in enumerate(chain(head, rest), 1):
        root = Node(document, f"document {number}: $" if len(head) > 1 else "$")
        yield from root.items() if isinstance(document, list) else [root]
