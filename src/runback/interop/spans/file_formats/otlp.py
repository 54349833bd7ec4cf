"""OTLP as JSON: traces and logs, as the specification, protobuf's printers and Tempo write them."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import Raw
from msgspec.json import decode

from runback.core.errors import Error
from runback.interop.documents import parse_one
from runback.interop.spans.file_formats.nodes import HEX, SPAN_ID, TRACE_ID, Node, dropped, is_error
from runback.interop.spans.span import Event, Span
from runback.providers.loose import as_str

_SPANS = ("resourceSpans", "resource_spans", "batches")
_LOGS = ("resourceLogs", "resource_logs")
_OTHER_SIGNALS = ("resourceMetrics", "resource_metrics", "resourceProfiles", "resource_profiles")
_SCOPES = (
    *("scopeSpans", "scope_spans", "scopeLogs", "scope_logs"),
    *("instrumentationLibrarySpans", "instrumentation_library_spans"),
)
_RECORDS = ("logRecords", "log_records")
_VALUES = {
    kind + suffix: kind
    for kind in ("string", "bytes", "bool", "double", "int", "array", "kvlist")
    for suffix in ("Value", "_value")
}


def holds(node: Node) -> bool:
    return _unwrapped(node).has(*_SPANS, *_LOGS, *_OTHER_SIGNALS)


def read(node: Node) -> Iterator[Span]:
    node = _unwrapped(node)
    format = "tempo" if node.has("batches") else "otlp"
    for batch in (*node.get(*_SPANS).items(), *node.get(*_LOGS).items()):
        service = as_str(attributes_of(batch.get("resource")).get("service.name")) or None
        for group in batch.get(*_SCOPES).items():
            scope = group.get("scope", "instrumentationLibrary").get("name").text()
            for each in group.get("spans").parsed_items():
                yield _span(each, format, scope, service)
            for place, record in enumerate(group.get(*_RECORDS).parsed_items()):
                yield from _logged(record, place)


def outline(data: bytes) -> dict[str, Any] | None:
    """A request whose spans and log records are left unparsed. None for another object."""
    fields = decode(data, type=dict[str, Raw])
    return None if fields.keys().isdisjoint((*_SPANS, *_LOGS)) else _outlined(fields)


def _outlined(fields: dict[str, Raw]) -> dict[str, Any]:
    def value(key: str, raw: Raw) -> Any:
        if key in (*_SPANS, *_LOGS, *_SCOPES):
            return list(map(_outlined, decode(raw, type=list[dict[str, Raw]])))
        return decode(raw, type=list[Raw]) if key in ("spans", *_RECORDS) else parse_one(bytes(raw))

    return {key: value(key, raw) for key, raw in fields.items()}


def attributes_of(node: Node, field: str = "attributes") -> dict[str, Any]:
    # Only profiles name a key by its index in a table, and other signals are to ignore such a pair.
    pairs = ((pair.get("key").text(), pair) for pair in node.get(field).items())
    return {
        key or "": _value(pair.get("value"))
        for key, pair in pairs
        if key or not pair.get("keyStrindex", "key_strindex").value
    }


def _unwrapped(node: Node) -> Node:
    """The second version of Tempo's API, and the third of Jaeger's, put a field around it."""
    for key in ("trace", "result"):
        if node.has(key) and node.get(key).has(*_SPANS):
            return node.get(key)
    return node


def _span(node: Node, format: str, scope: str | None, service: str | None) -> Span:
    status, events = node.get("status"), node.get("events").items()
    lost = sum(
        each.get("droppedAttributesCount", "dropped_attributes_count").whole() or 0
        for each in (node, *events)
    )
    return Span(
        format=format,
        trace_id=_hex(node.get("traceId", "trace_id"), TRACE_ID).own_id(TRACE_ID),
        id=_hex(node.get("spanId", "span_id"), SPAN_ID).own_id(SPAN_ID),
        parent=_hex(node.get("parentSpanId", "parent_span_id"), SPAN_ID).id(SPAN_ID),
        name=node.get("name").text() or "",
        started=node.get("startTimeUnixNano", "start_time_unix_nano").time(1000),
        ended=node.get("endTimeUnixNano", "end_time_unix_nano").time(1000),
        has_failed=is_error(status.get("code").value),
        message=status.get("message").text(),
        attributes=attributes_of(node),
        events=[
            Event(name=each.get("name").text() or "", attributes=attributes_of(each))
            for each in events
        ],
        lacks=dropped(lost, node.get("droppedEventsCount", "dropped_events_count").whole()),
        scope=scope,
        service=service,
    )


def _logged(node: Node, place: int) -> Iterator[Span]:
    attributes = attributes_of(node)
    name = node.get("eventName", "event_name").text() or as_str(attributes.get("event.name"))
    try:
        trace_id = _hex(node.get("traceId", "trace_id"), TRACE_ID).id(TRACE_ID)
        span_id = _hex(node.get("spanId", "span_id"), SPAN_ID).id(SPAN_ID)
    except Error:
        # To the specification, a log record with an invalid id is one that belongs to no span.
        return
    if name and trace_id and span_id:
        time = node.get("timeUnixNano", "time_unix_nano").time(1000)
        time = time or node.get("observedTimeUnixNano", "observed_time_unix_nano").time(1000)
        body = _value(node.get("body"))
        yield Span(
            format="otlp",
            trace_id=trace_id,
            id=span_id,
            events=[Event(name=name, attributes=attributes, body=body, time=time, place=place)],
            lacks=dropped(node.get("droppedAttributesCount", "dropped_attributes_count").whole()),
            is_log=True,
        )


def _hex(node: Node, digits: int) -> Node:
    """The specification asks for hexadecimal ids, but protobuf's own printers write base64."""
    if not isinstance(text := node.value, str) or not text or HEX.fullmatch(text):
        return node
    with suppress(ValueError):
        padded = text.replace("-", "+").replace("_", "/") + "=" * (-len(text) % 4)
        if len(decoded := base64.b64decode(padded, validate=True).hex()) == digits:
            node.value = decoded
            return node
    raise node.is_not(f"an id of {digits // 2} bytes, in hexadecimal or base64")


def _value(node: Node) -> Any:
    """A field that is null or has an unknown name counts as absent."""
    for key, given in node.fields().items():
        match None if given is None else _VALUES.get(key):
            case "string" | "bytes" | "bool":
                return given
            case "double":
                return node.get(key).real()
            case "int":
                return node.get(key).whole()
            case "array":
                return [_value(each) for each in node.get(key).get("values").items()]
            case "kvlist":
                return attributes_of(node.get(key), "values")
    return None
