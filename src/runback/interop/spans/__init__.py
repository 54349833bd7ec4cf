"""Traces made of spans. Envelopes give spans, and dialects say what their attributes mean.

An envelope is strict, and names the position of what is malformed. A dialect accepts anything:
what it cannot make out stays in the step's `raw`, and is named in its `lacks`.
"""

from runback.interop.spans.assembly import assemble
from runback.interop.spans.file_formats import holds, read_documents, read_request
from runback.interop.spans.file_formats.protobuf import read_protobuf
from runback.interop.spans.packing import Packed

__all__ = ["Packed", "assemble", "holds", "read_documents", "read_protobuf", "read_request"]
