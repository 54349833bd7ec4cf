"""Spans as programs dump them, one object each.

The SDK's console exporter, Logfire, Strands and any-agent write such files, and so do programs that
save the JavaScript SDK's spans. No specification covers them,
so each field has several spellings.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from runback.interop.spans.file_formats import otlp
from runback.interop.spans.file_formats.fields import (
    AnyTime,
    Integer,
    OptionalSpanId,
    OptionalTraceId,
    SpanId,
    TraceId,
    convert,
    dropped,
    is_error,
    items,
    renamed,
)
from runback.interop.spans.span import Span, SpanEvent, TraceSummary
from runback.providers.loose import Object, as_dict, as_str, first, objects

_TRACE_ID = ("trace_id", "traceId", "context.trace_id")
_SPAN_ID = ("span_id", "spanId", "context.span_id")
_CONTEXT = ("context", "spanContext", "_spanContext")
_NAME = ("name", "span_name")
_START = ("start_time", "startTime", "start_timestamp", "startTimeUnixNano", "start_time_unix_nano")
_END = ("end_time", "endTime", "end_timestamp", "endTimeUnixNano", "end_time_unix_nano")
_SPAN_SPELLINGS = {
    "parent_id": ("parent_span_id", "parentSpanId", "parent_id", "parentId"),
    "name": _NAME,
    "start_time": _START,
    "end_time": _END,
    "status": ("status", "status_code", "otel_status_code"),
    "status_message": ("status_message", "otel_status_message"),
    "dropped_attributes_count": ("dropped_attributes_count", "droppedAttributesCount"),
    "dropped_events_count": ("dropped_events_count", "droppedEventsCount"),
}
_EVENT_SPELLINGS = {
    "name": ("name", "event_name"),
    "body": ("body",),
    "timestamp": ("timestamp", "observed_timestamp", "time"),
}


class _Span(Struct):
    trace_id: TraceId
    span_id: SpanId
    parent_id: OptionalSpanId = OptionalSpanId()
    name: str = ""
    start_time: AnyTime = AnyTime()
    end_time: AnyTime = AnyTime()
    status: Any = None
    status_message: str | None = None
    dropped_attributes_count: Integer = Integer()
    dropped_events_count: Integer = Integer()


class _Event(Struct):
    name: str = ""
    body: Any = None
    timestamp: AnyTime = AnyTime()


class _LogIds(Struct):
    trace_id: OptionalTraceId = OptionalTraceId()
    span_id: OptionalSpanId = OptionalSpanId()


def recognises(record: Any) -> bool:
    return any(map(_is_span, (record, *objects(first(record, "spans")))))


def read(record: Any, position: str) -> Iterator[Span]:
    if "spans" not in record:
        yield from _read_record(record, position, None)
        return
    summary = TraceSummary()
    if record.get("final_output") is not None:
        summary.output = record["final_output"]
    if session := as_str(record.get("session_id")):
        summary.tags["session"] = session
    for span, span_position in items(record, ["spans"], position):
        yield from _read_record(convert(span, Object, span_position), span_position, summary)


def _is_span(value: object) -> bool:
    keys = as_dict(value).keys() | as_dict(first(value, *_CONTEXT)).keys()
    return not any(keys.isdisjoint(names) for names in (_TRACE_ID, _SPAN_ID, (*_NAME, "body")))


def _has_span_id(value: object) -> bool:
    return not as_dict(value).keys().isdisjoint(_SPAN_ID)


def _read_record(record: Object, position: str, summary: TraceSummary | None) -> Iterator[Span]:
    is_log = "body" in record and record.keys().isdisjoint(_START)
    if not is_log:
        yield read_span(record, position, summary, format="spans")
        return
    log_ids = convert(_ids(record), _LogIds, position)
    trace_id = log_ids.trace_id.value
    span_id = log_ids.span_id.value
    if trace_id and span_id:
        events = [_event(record, position)]
        yield Span(format="spans", trace_id=trace_id, id=span_id, events=events, is_log=True)


def _ids(record: Object) -> Object:
    context = first(record, *_CONTEXT)
    return renamed(
        context if _has_span_id(context) else record, {"trace_id": _TRACE_ID, "span_id": _SPAN_ID}
    )


def read_span(record: Object, position: str, summary: TraceSummary | None, *, format: str) -> Span:
    fields = _ids(record) | renamed(record, _SPAN_SPELLINGS)
    parent = first(record, "parent", "parentSpanContext")
    if _has_span_id(parent):
        fields["parent_id"] = first(parent, *_SPAN_ID)
    status = fields.get("status")
    if isinstance(status, dict):
        fields["status"] = first(status, "code", "status_code")
        fields["status_message"] = first(status, "description", "message")
    span = convert(fields, _Span, position)
    scope = first(record, "scope", "instrumentation_scope", "instrumentationScope")
    resource = first(record.get("resource"), "attributes")
    events = items(record, ["events", "span_events"], position)
    return Span(
        format=format,
        trace_id=span.trace_id.value,
        id=span.span_id.value,
        parent=span.parent_id.value,
        name=span.name,
        started=span.start_time.value,
        ended=span.end_time.value,
        has_failed=is_error(span.status),
        message=span.status_message or None,
        attributes=_attributes(record, position),
        events=[_event(event, event_position) for event, event_position in events],
        lacks=dropped(span.dropped_attributes_count.value, span.dropped_events_count.value),
        scope=as_str(first(scope, "name")) or None,
        service=as_str(first(resource, "service.name")) or None,
        summary=summary,
    )


def _event(record: Any, position: str) -> SpanEvent:
    event = convert(renamed(record, _EVENT_SPELLINGS), _Event, position)
    attributes = _attributes(record, position)
    return SpanEvent(
        name=event.name or as_str(attributes.get("event.name")),
        attributes=attributes,
        body=event.body,
        time=event.timestamp.value,
    )


def _attributes(record: Any, position: str) -> Object:
    """Attributes are an object, or OTLP's list of keys and values."""
    attributes = first(record, "attributes")
    position += ".attributes"
    if attributes is None:
        return {}
    if isinstance(attributes, list):
        pairs = convert(otlp.normalised(attributes), list[otlp.KeyValue], position)
        return otlp.attributes_of(pairs)
    return convert(attributes, Object, position)
