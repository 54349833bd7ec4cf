"""The destinations of exported spans: a file of OTLP JSON, or a collector."""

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
from runback.interop.atomic_write import atomic_write

Send = Callable[[Sequence[ReadableSpan]], object]

_SECRETS = re.compile(r"\?\S+|(?<=://)[^/\s]+@")
"""The parts of a URL that may hold a credential."""
_EXAMPLE = "http://localhost:4318"


@contextmanager
def json_lines(path: Path) -> Iterator[Send]:
    """Writes one OTLP request on each line, as a collector's file exporter does."""
    with atomic_write(path) as file:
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


class _WarningLog(logging.Handler):
    """Collects the exporter's warnings, because its result does not say why it failed."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def collector(endpoint: str) -> Iterator[Send]:
    """Sends spans to an OTLP/HTTP collector.

    Headers, certificates and the timeout come from the `OTEL_EXPORTER_OTLP_*` variables.
    """
    client = _CollectorClient(_address(endpoint))
    logger = logging.getLogger(OTLPSpanExporter.__module__)
    logger.addHandler(client.warnings)
    try:
        yield client.send
    finally:
        logger.removeHandler(client.warnings)
        client.exporter.shutdown()


class _CollectorClient:
    """Wraps the SDK's exporter, so that every failure to deliver spans raises an error."""

    def __init__(self, url: str) -> None:
        self.warnings = _WarningLog()
        self._name = f"The collector at {_SECRETS.sub('', url)}"
        self._sent = 0
        self._failures: list[Error] = []
        session = requests.Session()
        session.hooks["response"].append(self._check_response)
        try:
            self.exporter: Any = OTLPSpanExporter(endpoint=url, session=session)
        except (ValueError, OSError) as error:
            raise Error(
                f"The exporter could not be set up: {error}.",
                "Check the variables that start with OTEL_EXPORTER_OTLP_.",
            ) from None

    def send(self, spans: Sequence[ReadableSpan]) -> None:
        reasons = self.warnings.messages
        reasons.clear()
        try:
            result = self.exporter.export(spans)
            if self._failures:
                raise self._failures[0]
            if result is SpanExportResult.SUCCESS:
                self._sent += len(spans)
                return
        except OSError as error:
            # Older exporters let a connection's error through.
            reasons.append(str(error))
        reason = _SECRETS.sub("", reasons[0]) if reasons else "no reason given"
        raise Error(
            f"{self._name} could not be reached, or refused the spans, after taking "
            f"{self._sent}: {reason}",
            f"Check that it listens there for OTLP over HTTP, as at {_EXAMPLE}. "
            "A key goes in OTEL_EXPORTER_OTLP_HEADERS.",
        )

    def _check_response(self, response: requests.Response, **_: Any) -> None:
        """The exporter takes any status under 400 for success, and ignores the response's body."""
        if 300 <= response.status_code < 400:
            # Older exporters would follow the redirect, with the spans and their headers.
            location = _SECRETS.sub("", response.headers.pop("location", "another address"))
            error = Error(
                f"{self._name} answered with a redirect ({response.status_code}) "
                f"to {location}, after taking {self._sent} spans.",
                "Give the collector's own address. If that is a sign-in page, put a key in "
                "OTEL_EXPORTER_OTLP_HEADERS.",
            )
            self._failures.append(error)
        elif response.ok:
            partial = _partial_success(response)
            if partial.rejected_spans:
                error = Error(
                    f"{self._name} rejected {partial.rejected_spans} spans of a request, after "
                    f"taking {self._sent}: {partial.error_message or 'no reason given'}",
                    "It kept the request's other spans, and nothing further was sent. "
                    "Check its limits and its log.",
                )
                self._failures.append(error)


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
