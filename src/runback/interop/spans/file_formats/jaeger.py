"""The JSON that Jaeger's query API returns and its web interface downloads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec import Struct, field

from runback.interop.spans.file_formats.fields import (
    Microseconds,
    OptionalSpanId,
    OptionalTraceId,
    SpanId,
    TraceId,
    convert,
    dropped,
    is_error,
    items,
)
from runback.interop.spans.span import Span, SpanEvent
from runback.providers.loose import as_count, as_dict, as_str, first, objects


class _Tag(Struct):
    key: str | None = None
    value: Any = None


class _Log(Struct):
    fields: list[_Tag] | None = None


class _Process(Struct, rename="camel"):
    service_name: str | None = None


class _Reference(Struct, rename="camel"):
    ref_type: Any = None
    trace_id: OptionalTraceId = field(name="traceID", default=OptionalTraceId())
    span_id: OptionalSpanId = field(name="spanID", default=OptionalSpanId())


class _Span(Struct, rename="camel"):
    trace_id: TraceId = field(name="traceID")
    span_id: SpanId = field(name="spanID")
    parent_id: OptionalSpanId = field(name="parentSpanID", default=OptionalSpanId())
    process_id: str | None = field(name="processID", default=None)
    process: _Process | None = None
    references: list[_Reference] | None = None
    operation_name: str | None = None
    start_time: Microseconds = Microseconds()
    duration: Microseconds | None = None
    tags: list[_Tag] | None = None
    logs: list[_Log] | None = None


class _Trace(Struct):
    spans: list[_Span] | None = None
    processes: dict[str, _Process | None] | None = None


def recognises(record: Any) -> bool:
    traces = objects(first(record, "data")) or [as_dict(record)]
    return any(trace.keys() >= {"traceID", "spans"} for trace in traces)


def read(record: Any, position: str) -> Iterator[Span]:
    listed = items(record, ["data"], position) if "data" in record else [(record, position)]
    for fields, trace_position in listed:
        trace = convert(fields, _Trace, trace_position)
        processes = trace.processes or {}
        for span in trace.spans or ():
            process = processes.get(span.process_id) if span.process_id else span.process
            yield _span(span, process or _Process())


def _span(span: _Span, process: _Process) -> Span:
    tags = _tags(span.tags)
    started = span.start_time.value
    ended = None
    if started and span.duration is not None:
        ended = started + (span.duration.value or 0)
    logs = [_tags(log.fields) for log in span.logs or ()]
    return Span(
        format="jaeger",
        trace_id=span.trace_id.value,
        id=span.span_id.value,
        parent=_parent_of(span),
        name=span.operation_name or "",
        started=started,
        ended=ended,
        has_failed=tags.get("error") in (True, "true") or is_error(tags.get("otel.status_code")),
        message=as_str(tags.get("otel.status_description")) or None,
        attributes=tags,
        events=[SpanEvent(name=as_str(log.pop("event", None)), attributes=log) for log in logs],
        lacks=dropped(
            as_count(tags.get("otel.dropped_attributes_count")),
            as_count(tags.get("otel.dropped_events_count")),
        ),
        scope=as_str(tags.get("otel.scope.name") or tags.get("otel.library.name")) or None,
        service=process.service_name or None,
    )


def _parent_of(span: _Span) -> str | None:
    # A link to another trace is a reference too, but does not name a parent.
    references = [
        reference
        for reference in span.references or ()
        if reference.trace_id.value in (span.trace_id.value, None)
    ]
    references.sort(key=lambda reference: reference.ref_type != "CHILD_OF")
    return references[0].span_id.value if references else span.parent_id.value


def _tags(tags: list[_Tag] | None) -> dict[str, Any]:
    return {tag.key or "": tag.value for tag in tags or ()}
