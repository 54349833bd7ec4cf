"""OTLP as JSON: traces and logs, as the specification, protobuf's printers and Tempo write them."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from contextlib import suppress
from math import isfinite
from typing import Any, TypeVar

from msgspec import Raw, Struct, field
from msgspec.json import decode

from runback.interop.documents import parse_one
from runback.interop.spans.file_formats.fields import (
    HEX,
    NUMBER,
    SPAN_ID_DIGITS,
    TRACE_ID_DIGITS,
    Field,
    Integer,
    Nanoseconds,
    convert,
    dropped,
    is_error,
    items,
    read_id,
    required_id,
    should_be,
)
from runback.interop.spans.span import Span, SpanEvent
from runback.interop.spans.values import camel_case
from runback.providers.loose import as_dict, as_str, first

T = TypeVar("T")

_SPAN_BATCHES = ("resourceSpans", "resource_spans", "batches")
_LOG_BATCHES = ("resourceLogs", "resource_logs")
_OTHER_SIGNALS = ("resourceMetrics", "resource_metrics", "resourceProfiles", "resource_profiles")
_SCOPES = (
    "scopeSpans",
    "scope_spans",
    "scopeLogs",
    "scope_logs",
    "instrumentationLibrarySpans",
    "instrumentation_library_spans",
)
_LOG_RECORDS = ("logRecords", "log_records")


def as_hex(raw: Any, digits: int) -> Any:
    """The specification asks for hexadecimal ids, but protobuf's own printers write base64."""
    if not isinstance(raw, str) or not raw or HEX.fullmatch(raw):
        return raw
    padded = raw.replace("-", "+").replace("_", "/") + "=" * (-len(raw) % 4)
    with suppress(ValueError):
        decoded = base64.b64decode(padded, validate=True).hex()
        if len(decoded) == digits:
            return decoded
    raise should_be(f"an id of {digits // 2} bytes, in hexadecimal or base64", raw)


class _TraceId(Field[str]):
    def read(self, raw: Any) -> str:
        return required_id(as_hex(raw, TRACE_ID_DIGITS), TRACE_ID_DIGITS)


class _SpanId(Field[str]):
    def read(self, raw: Any) -> str:
        return required_id(as_hex(raw, SPAN_ID_DIGITS), SPAN_ID_DIGITS)


class _ParentId(Field[str | None]):
    def read(self, raw: Any) -> str | None:
        return read_id(as_hex(raw, SPAN_ID_DIGITS), SPAN_ID_DIGITS)


class _Value(Struct, rename="camel"):
    string_value: Any = None
    bytes_value: Any = None
    bool_value: Any = None
    double_value: Any = None
    int_value: Integer | None = None
    array_value: _Array | None = None
    kvlist_value: _KeyValueList | None = None


class KeyValue(Struct, rename="camel"):
    key: str = ""
    value: _Value = field(default_factory=_Value)
    key_strindex: Any = None


class _Array(Struct):
    values: list[_Value] = []


class _KeyValueList(Struct):
    values: list[KeyValue] = []


class _Resource(Struct):
    attributes: list[KeyValue] = []


class _Scope(Struct):
    name: str = ""


class _Status(Struct):
    code: Any = None
    message: str = ""


class _Event(Struct, rename="camel"):
    name: str = ""
    attributes: list[KeyValue] = []
    dropped_attributes_count: Integer = Integer()


class _Span(Struct, rename="camel"):
    trace_id: _TraceId
    span_id: _SpanId
    parent_span_id: _ParentId = _ParentId()
    name: str = ""
    start_time_unix_nano: Nanoseconds = Nanoseconds()
    end_time_unix_nano: Nanoseconds = Nanoseconds()
    status: _Status = field(default_factory=_Status)
    attributes: list[KeyValue] = []
    events: list[_Event] = []
    dropped_attributes_count: Integer = Integer()
    dropped_events_count: Integer = Integer()


class _LogRecord(Struct, rename="camel"):
    trace_id: Any = None
    span_id: Any = None
    event_name: str = ""
    time_unix_nano: Nanoseconds = Nanoseconds()
    observed_time_unix_nano: Nanoseconds = Nanoseconds()
    attributes: list[KeyValue] = []
    body: _Value = field(default_factory=_Value)
    dropped_attributes_count: Integer = Integer()


def recognises(record: Any) -> bool:
    request, _ = _unwrapped(record, "")
    return not request.keys().isdisjoint((*_SPAN_BATCHES, *_LOG_BATCHES, *_OTHER_SIGNALS))


def read(record: Any, position: str) -> Iterator[Span]:
    request, position = _unwrapped(record, position)
    format = "tempo" if "batches" in request else "otlp"
    for keys in (_SPAN_BATCHES, _LOG_BATCHES):
        for batch, batch_position in items(request, keys, position):
            yield from _read_batch(batch, batch_position, format)


def outline(data: bytes) -> dict[str, Any] | None:
    """Parses a request but leaves its spans and log records raw. Another object gives None."""
    fields = decode(data, type=dict[str, Raw])
    if fields.keys().isdisjoint((*_SPAN_BATCHES, *_LOG_BATCHES)):
        return None
    return _outlined(fields)


def normalised(value: Any) -> Any:
    """Returns protobuf's JSON with keys in camel case and without nulls, as the structs need it.

    The format allows snake case too, and gives null the same meaning as an absent field.
    """
    if type(value) is list:
        return [{} if item is None else normalised(item) for item in value]
    if type(value) is not dict:
        return value
    fields = {}
    for key, item in value.items():
        if item is not None:
            name = camel_case(key) if "_" in key else key
            fields[name] = item if type(item) is str else normalised(item)
    return fields


def attributes_of(pairs: list[KeyValue]) -> dict[str, Any]:
    # Only profiles name a key by its index in a table, and other signals must ignore such a pair.
    return {pair.key: _value(pair.value) for pair in pairs if pair.key or not pair.key_strindex}


def _outlined(fields: dict[str, Raw]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for key, raw in fields.items():
        if key in (*_SPAN_BATCHES, *_LOG_BATCHES, *_SCOPES):
            parsed[key] = [_outlined(each) for each in decode(raw, type=list[dict[str, Raw]])]
        elif key in ("spans", *_LOG_RECORDS):
            parsed[key] = decode(raw, type=list[Raw])
        else:
            parsed[key] = parse_one(bytes(raw))
    return parsed


def _unwrapped(record: Any, position: str) -> tuple[dict[str, Any], str]:
    """The second version of Tempo's API and the third of Jaeger's wrap the request in a field."""
    for key in ("trace", "result"):
        request = as_dict(first(record, key))
        if not request.keys().isdisjoint(_SPAN_BATCHES):
            return request, f"{position}.{key}"
    return as_dict(record), position


def _convert(value: Any, shape: type[T], position: str) -> T:
    if isinstance(value, Raw):
        value = parse_one(bytes(value))
    return convert({} if value is None else normalised(value), shape, position)


def _read_batch(batch: Any, position: str, format: str) -> Iterator[Span]:
    resource = _convert(first(batch, "resource"), _Resource, f"{position}.resource")
    service = as_str(attributes_of(resource.attributes).get("service.name")) or None
    for group, group_position in items(batch, _SCOPES, position):
        scope_fields = first(group, "scope", "instrumentationLibrary")
        scope = _convert(scope_fields, _Scope, f"{group_position}.scope").name or None
        for span, span_position in items(group, ["spans"], group_position):
            yield _span(_convert(span, _Span, span_position), format, scope, service)
        records = items(group, _LOG_RECORDS, group_position)
        for index, (record, record_position) in enumerate(records):
            if log := _log(_convert(record, _LogRecord, record_position), index):
                yield log


def _span(span: _Span, format: str, scope: str | None, service: str | None) -> Span:
    dropped_attributes = span.dropped_attributes_count.value
    dropped_attributes += sum(event.dropped_attributes_count.value for event in span.events)
    return Span(
        format=format,
        trace_id=span.trace_id.value,
        id=span.span_id.value,
        parent=span.parent_span_id.value,
        name=span.name,
        started=span.start_time_unix_nano.value,
        ended=span.end_time_unix_nano.value,
        has_failed=is_error(span.status.code),
        message=span.status.message or None,
        attributes=attributes_of(span.attributes),
        events=[
            SpanEvent(name=event.name, attributes=attributes_of(event.attributes))
            for event in span.events
        ],
        lacks=dropped(dropped_attributes, span.dropped_events_count.value),
        scope=scope,
        service=service,
    )


def _log(record: _LogRecord, index: int) -> Span | None:
    """Returns None for a record that is not an event of a span."""
    try:
        trace_id = _TraceId(record.trace_id).value
        span_id = _SpanId(record.span_id).value
    except ValueError:
        # The specification says that a log record with an invalid id belongs to no span.
        return None
    attributes = attributes_of(record.attributes)
    name = record.event_name or as_str(attributes.get("event.name"))
    if not name:
        return None
    event = SpanEvent(
        name=name,
        attributes=attributes,
        body=_value(record.body),
        time=record.time_unix_nano.value or record.observed_time_unix_nano.value,
        index=index,
    )
    lacks = dropped(record.dropped_attributes_count.value)
    return Span(
        format="otlp", trace_id=trace_id, id=span_id, events=[event], lacks=lacks, is_log=True
    )


def _value(value: _Value) -> Any:
    for scalar in (value.string_value, value.bytes_value, value.bool_value):
        if scalar is not None:
            return scalar
    if value.int_value is not None:
        return value.int_value.value
    if value.array_value is not None:
        return [_value(item) for item in value.array_value.values]
    if value.kvlist_value is not None:
        return attributes_of(value.kvlist_value.values)
    number = value.double_value
    # A number may be in quotes. NaN and the infinities stay text, because JSON cannot hold them.
    if isinstance(number, str) and NUMBER.fullmatch(number) and isfinite(float(number)):
        return float(number)
    return number
