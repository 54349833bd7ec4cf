"""Binary OTLP: one request, or a collector's file, in which each request follows its length."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from runback.core.errors import Error
from runback.interop.errors import requires_otel
from runback.interop.spans.file_formats import otlp
from runback.interop.spans.file_formats.fields import check_counts
from runback.interop.spans.packing import PackedSpan, pack

_FIRST_FIELD_TAG = b"\x0a"
_SECOND_FIELD_TAG = b"\x12"
_ZSTD = b"\x28\xb5\x2f\xfd"
_LENGTH_BYTES = 4


def read_protobuf(data: bytes) -> list[PackedSpan] | None:
    """Returns the spans in binary OTLP, or None if the data is something else."""
    # The first field's tag is also a line feed, but the second field's tag occurs in no text.
    if data[:1] == _FIRST_FIELD_TAG and _SECOND_FIELD_TAG in data[:1024]:
        requests: Iterable[tuple[int, bytes]] = [(0, data)]
    elif data[:1] < b"\x08" and data.startswith((_FIRST_FIELD_TAG, _ZSTD), _LENGTH_BYTES):
        requests = _framed(data)
    else:
        return None
    return [
        pack(span)
        for offset, request in requests
        for span in otlp.read(_decoded(request, offset), f"the request at byte {offset}: $")
    ]


def _framed(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(data):
        start = offset + _LENGTH_BYTES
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
    """Decodes traces or logs. The bytes do not say which, so the sizes of the ids decide."""
    with requires_otel("Reading binary OTLP"):
        from google.protobuf.json_format import MessageToDict
        from google.protobuf.message import DecodeError
        from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
        from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    with suppress(DecodeError, UnicodeError):
        traces = TracesData.FromString(request)
        groups = [group for batch in traces.resource_spans for group in batch.scope_spans]
        sizes = {(len(span.trace_id), len(span.span_id)) for each in groups for span in each.spans}
        if (16, 8) in sizes:
            check_counts(Counter(span.trace_id for each in groups for span in each.spans).values())
            return dict(MessageToDict(traces))
    try:
        return dict(MessageToDict(LogsData.FromString(request)))
    except (DecodeError, UnicodeError):
        raise Error(
            f"The OTLP request at byte {offset} is cut off, damaged, or neither traces nor logs.",
            "Export the trace again.",
        ) from None
