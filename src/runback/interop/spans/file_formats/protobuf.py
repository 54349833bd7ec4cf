"""Binary OTLP: one request, or a collector's file, which puts its length before each request."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from runback.core.errors import Error
from runback.interop.extras import needing_otel
from runback.interop.spans.file_formats import otlp
from runback.interop.spans.file_formats.nodes import Node
from runback.interop.spans.packing import Packed, pack

_FIRST_FIELD, _SECOND_FIELD = b"\x0a", b"\x12"
_ZSTD = b"\x28\xb5\x2f\xfd"
_PREFIX = 4


def read_protobuf(data: bytes) -> list[Packed] | None:
    """The spans in binary OTLP. None if it is something else."""
    # The first field's tag is also a line feed. No text holds the second's.
    if data[:1] == _FIRST_FIELD and _SECOND_FIELD in data[:1024]:
        requests: Iterable[tuple[int, bytes]] = [(0, data)]
    elif data[:1] < b"\x08" and data[_PREFIX:].startswith((_FIRST_FIELD, _ZSTD)):
        requests = _framed(data)
    else:
        return None
    return [
        pack(span)
        for offset, request in requests
        for span in otlp.read(Node(_decoded(request, offset), f"the request at byte {offset}: $"))
    ]


def _framed(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(data):
        start = offset + _PREFIX
        end = start + int.from_bytes(data[offset:start])
        if end > len(data):
            raise Error(
                f"The OTLP request at byte {offset} is cut off.",
                "Copy the file again once the collector has stopped writing it.",
            )
        if data.startswith(_ZSTD, start):
            raise Error(
                f"The OTLP request at byte {offset} is compressed with zstd.",
                "Take `compression` out of the collector's file exporter. A gzipped file is fine.",
            )
        yield offset, data[start:end]
        offset = end


def _decoded(request: bytes, offset: int) -> dict[str, Any]:
    """Nothing in the bytes names their signal, but only spans have both ids in these fields."""
    with needing_otel("Reading binary OTLP"):
        from google.protobuf.json_format import MessageToDict
        from google.protobuf.message import DecodeError
        from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
        from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    with suppress(DecodeError, UnicodeError):
        traces = TracesData.FromString(request)
        groups = [group for batch in traces.resource_spans for group in batch.scope_spans]
        sizes = {(len(span.trace_id), len(span.span_id)) for each in groups for span in each.spans}
        if (16, 8) in sizes:
            return dict(MessageToDict(traces))
    try:
        return dict(MessageToDict(LogsData.FromString(request)))
    except (DecodeError, UnicodeError):
        raise Error(
            f"The OTLP request at byte {offset} is cut off, damaged, or neither traces nor logs.",
            "Export the trace again.",
        ) from None
