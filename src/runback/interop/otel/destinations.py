"""Where spans go: a file of OTLP JSON, or a collector."""

from __future__ import annotations

import base64
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests
from google.protobuf.json_format import MessageToDict, Parse, ParseError
from google.protobuf.message import DecodeError
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult

from runback.core.errors import Error
from runback.interop.atomic_write import drafted

Send = Callable[[Sequence[ReadableSpan]], object]

_SECRETS = re.compile(r"\?\S+|(?<=://)[^/\s]+@")
"""The parts of a URL that may hold a credential."""
_EXAMPLE = "http://localhost:4318"


@contextmanager
def json_lines(path: Path) -> Iterator[Send]:
    """One request a line, as a collector writes them."""
    with drafted(path) as file:
        yield lambda spans: file.write(_as_json(spans).encode() + b"\n")


def _as_json(spans: Sequence[ReadableSpan]) -> str:
    """OTLP departs from protobuf's own JSON in two ways: numbers for enums, hexadecimal for ids."""
    request = MessageToDict(encode_spans(spans), use_integers_for_enums=True)
    for batch in request["resourceSpans"]:
        for span in (span for group in batch["scopeSpans"] for span in group["spans"]):
            for holder in (span, *span.get("links", ())):
                for key in holder.keys() & {"traceId", "spanId", "parentSpanId"}:
                    holder[key] = base64.b64decode(holder[key]).hex()
    return json.dumps(request, ensure_ascii=False, separators=(",", ":"))


class _Complaints(logging.Handler):
    """The exporter returns only that it failed, and logs why."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.said: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.said.append(record.getMessage())


@contextmanager
def collector(endpoint: str) -> Iterator[Send]:
    """Headers, certificates and the timeout come from the `OTEL_EXPORTER_OTLP_*` variables."""
    url = _address(endpoint)
    shown = _SECRETS.sub("", url)
    sent = 0

    def check(response: requests.Response, **_: Any) -> None:
        """The exporter takes any status under 400 for success, and reads no answer."""
        if 300 <= response.status_code < 400:
            place = _SECRETS.sub("", response.headers.get("location", "another address"))
            failures.append(
                Error(
                    f"The collector at {shown} answered with a redirect ({response.status_code}) "
                    f"to {place}, after taking {sent} spans.",
                    "Give the collector's own address. If that is a sign-in page, put a key in "
                    "OTEL_EXPORTER_OTLP_HEADERS.",
                )
            )
            # Older exporters would follow it, with the spans and their headers.
            response.headers.pop("location", None)
        elif response.ok and (partial := _partial_success(response)).rejected_spans:
            failures.append(
                Error(
                    f"The collector at {shown} rejected {partial.rejected_spans} spans of a "
                    f"request, after taking {sent}: {partial.error_message or 'no reason given'}",
                    "It kept the request's other spans, and nothing further was sent. "
                    "Check its limits and its log.",
                )
            )

    failures: list[Error] = []
    session = requests.Session()
    session.hooks["response"].append(check)
    try:
        exporter: Any = OTLPSpanExporter(endpoint=url, session=session)
    except (ValueError, OSError) as error:
        raise Error(
            f"The exporter could not be set up: {error}.",
            "Check the variables that start with OTEL_EXPORTER_OTLP_.",
        ) from None
    complaints, logger = _Complaints(), logging.getLogger(OTLPSpanExporter.__module__)

    def send(spans: Sequence[ReadableSpan]) -> None:
        nonlocal sent
        complaints.said.clear()
        try:
            result = exporter.export(spans)
            if failures:
                raise failures[0]
            if result is SpanExportResult.SUCCESS:
                sent += len(spans)
                return
        except OSError as error:
            # Older exporters let a connection's error through.
            complaints.said.append(str(error))
        reason = _SECRETS.sub("", complaints.said[0]) if complaints.said else "no reason given"
        raise Error(
            f"The collector at {shown} could not be reached, or refused the spans, after taking "
            f"{sent}: {reason}",
            f"Check that it listens there for OTLP over HTTP, as at {_EXAMPLE}. "
            "A key goes in OTEL_EXPORTER_OTLP_HEADERS.",
        )

    logger.addHandler(complaints)
    try:
        yield send
    finally:
        logger.removeHandler(complaints)
        exporter.shutdown()


def _partial_success(response: requests.Response) -> Any:
    answer = ExportTraceServiceResponse()
    with suppress(DecodeError, ParseError, UnicodeError):
        if response.content.lstrip(b" ").startswith(b"{"):
            Parse(response.content, answer, ignore_unknown_fields=True)
        else:
            answer.ParseFromString(response.content)
    return answer.partial_success


def _address(endpoint: str) -> str:
    try:
        url = urlsplit(endpoint)
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise Error("The endpoint is not an HTTP address.", f"Give one such as {_EXAMPLE}.")
    if not url.path.rstrip("/").endswith("/traces"):
        url = url._replace(path=f"{url.path.rstrip('/')}/v1/traces")
    return url.geturl()
