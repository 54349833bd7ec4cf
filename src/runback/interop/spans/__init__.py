"""Imports traces that are made of spans.

A file format gives spans, a convention says what their attributes mean, and `assemble` makes steps
of them. A file format is strict, and names the position of whatever is malformed. A convention
accepts anything: what it cannot understand stays in the step's `raw`, and is named in the step's
`lacks`.
"""

from runback.interop.spans.assembly import assemble
from runback.interop.spans.file_formats import (
    check_span_count,
    has_spans,
    read_documents,
    read_request,
    read_table,
)
from runback.interop.spans.file_formats.protobuf import read_protobuf
from runback.interop.spans.packing import PackedSpan

__all__ = [
    "PackedSpan",
    "assemble",
    "check_span_count",
    "has_spans",
    "read_documents",
    "read_protobuf",
    "read_request",
    "read_table",
]
