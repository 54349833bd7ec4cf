"""The requests and responses of OTLP over HTTP, in protobuf and in JSON."""

from __future__ import annotations

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from werkzeug.exceptions import BadRequest, RequestEntityTooLarge, UnsupportedMediaType

from runback.core.errors import Error
from runback.interop import documents
from runback.interop.errors import requires_otel, shape_errors_reported
from runback.interop.spans.file_formats import otlp
from runback.interop.spans.span import Span
from runback.providers.loose import Object, as_list, first, objects

JSON = "application/json"
PROTOBUF = "application/x-protobuf"
MAX_BYTES = 32 << 20
MAX_RECORDS = 20_000


class Signal(NamedTuple):
    """The keys of a request, from the outermost list to the list of records."""

    batches: tuple[str, ...]
    scopes: tuple[str, ...]
    records: tuple[str, ...]


TRACES = Signal(("resourceSpans", "resource_spans"), ("scopeSpans", "scope_spans"), ("spans",))
LOGS = Signal(
    ("resourceLogs", "resource_logs"), ("scopeLogs", "scope_logs"), ("logRecords", "log_records")
)


def too_large() -> RequestEntityTooLarge:
    return RequestEntityTooLarge(
        f"The request is over the limit of {MAX_BYTES >> 20} MB or {MAX_RECORDS:,} records. "
        "Lower the exporter's batch size, as with OTEL_BSP_MAX_EXPORT_BATCH_SIZE."
    )


def decompressed(body: bytes, encoding: str) -> bytes:
    if encoding in ("", "identity"):
        return body
    if encoding != "gzip":
        raise UnsupportedMediaType("The request's compression is not supported. Use gzip, or none.")
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as problem:
        raise BadRequest(f"The request is not valid gzip ({problem}).") from None
    if len(content) > MAX_BYTES:
        raise too_large()
    return content


def read_request(body: bytes, content_type: str, signal: Signal) -> tuple[list[Span], int]:
    """Returns a request's spans or events, and the number of log records that belong to no span."""
    try:
        with shape_errors_reported("The request"):
            if content_type == JSON:
                request = _from_json(body, signal)
            else:
                request = _from_protobuf(body, signal)
            count = sum(map(len, _record_lists(request, signal)))
            if count > MAX_RECORDS:
                raise too_large()
            spans = list(otlp.read(request, "$"))
    except Error as error:
        raise BadRequest(f"The request is not valid OTLP. {error.message}") from None
    return spans, max(count - len(spans), 0)


def success(content_type: str, rejected_logs: int) -> bytes:
    if not rejected_logs:
        return b"{}" if content_type == JSON else b""
    reason = "Runback stores a log record only if it is a named event of a span."
    if content_type == JSON:
        partial = {"rejectedLogRecords": str(rejected_logs), "errorMessage": reason}
        return json.dumps({"partialSuccess": partial}).encode()
    from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

    response = ExportLogsServiceResponse()
    response.partial_success.rejected_log_records = rejected_logs
    response.partial_success.error_message = reason
    return bytes(response.SerializeToString())


def failure(content_type: str, message: str) -> tuple[bytes, str]:
    """Returns a `google.rpc.Status` in the request's encoding if possible, and its content type."""
    if content_type == PROTOBUF:
        try:
            from google.rpc.status_pb2 import Status
        except ImportError:
            pass
        else:
            return Status(message=message).SerializeToString(), PROTOBUF
    return json.dumps({"message": message}).encode(), JSON


def _record_lists(request: Object, signal: Signal) -> Iterator[list[Any]]:
    for batch in objects(first(request, *signal.batches)):
        for scope in objects(first(batch, *signal.scopes)):
            yield as_list(first(scope, *signal.records))


def _from_json(body: bytes, signal: Signal) -> Object:
    found = [document.value for document in documents.parse(body)]
    if len(found) != 1 or not isinstance(found[0], dict):
        raise Error("Its body is not one JSON object.")
    request = {key: found[0][key] for key in signal.batches if key in found[0]}
    # A request with only unknown fields is valid, but its sender would take it for stored.
    if found[0] and not request:
        raise Error(f"It has no `{signal.batches[0]}`.")
    return request


def _from_protobuf(body: bytes, signal: Signal) -> Object:
    try:
        with requires_otel("Receiving protobuf"):
            from google.protobuf.json_format import MessageToDict
            from google.protobuf.message import DecodeError
            from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
            from opentelemetry.proto.trace.v1.trace_pb2 import TracesData
    except Error as error:
        raise UnsupportedMediaType(f"{error.message} {error.hint}") from None
    try:
        message = (TracesData if signal is TRACES else LogsData).FromString(body)
    except DecodeError:
        raise Error("Its protobuf is cut off or damaged.") from None
    # The records are counted first, because converting them is what takes time.
    batches = getattr(message, signal.batches[-1])
    scopes = [scope for batch in batches for scope in getattr(batch, signal.scopes[-1])]
    count = sum(len(getattr(scope, signal.records[-1])) for scope in scopes)
    if max(count, len(scopes), len(batches)) > MAX_RECORDS:
        raise too_large()
    return dict(MessageToDict(message))
