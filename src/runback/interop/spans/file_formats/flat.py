"""Spans as programs dump them, one object each: the SDK's console exporter, Logfire's records,
Strands, any-agent. No specification covers these, so each field has several names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from runback.interop.spans.file_formats import otlp
from runback.interop.spans.file_formats.nodes import SPAN_ID, TRACE_ID, Node, dropped, is_error
from runback.interop.spans.span import Event, Span, Summary
from runback.providers.loose import as_dict, as_str, objects

_TRACE = ("trace_id", "traceId", "context.trace_id")
_SPAN = ("span_id", "spanId", "context.span_id")
_PARENT = ("parent_span_id", "parentSpanId", "parent_id", "parentId")
_NAME = ("name", "span_name")
_START = ("start_time", "startTime", "start_timestamp", "startTimeUnixNano", "start_time_unix_nano")
_END = ("end_time", "endTime", "end_timestamp", "endTimeUnixNano", "end_time_unix_nano")


def holds(node: Node) -> bool:
    return any(map(_is_record, (node.value, *objects(as_dict(node.value).get("spans")))))


def read(node: Node) -> Iterator[Span]:
    if not node.has("spans"):
        yield from _record(node, None)
        return
    summary = Summary()
    if (output := node.get("final_output").value) is not None:
        summary.output = output
    if session := as_str(node.get("session_id").value):
        summary.tags["session"] = session
    for each in node.get("spans").items():
        yield from _record(each, summary)


def _is_record(value: object) -> bool:
    fields = as_dict(value).keys() | as_dict(as_dict(value).get("context")).keys()
    return not any(fields.isdisjoint(names) for names in (_TRACE, _SPAN, (*_NAME, "body")))


def _record(node: Node, summary: Summary | None) -> Iterator[Span]:
    ids = node.get("context") if node.get("context").has(*_SPAN) else node
    if node.has("body") and not node.has(*_START):
        trace_id, span_id = ids.get(*_TRACE).id(TRACE_ID), ids.get(*_SPAN).id(SPAN_ID)
        if trace_id and span_id:
            yield Span(
                format="spans", trace_id=trace_id, id=span_id, events=[_event(node)], is_log=True
            )
        return
    parent = node.get("parent").get(*_SPAN) if node.get("parent").has(*_SPAN) else None
    status = node.get("status", "status_code", "otel_status_code")
    message = node.get("status_message", "otel_status_message")
    if isinstance(status.value, dict):
        status, message = status.get("code", "status_code"), status.get("description", "message")
    scope = as_dict(node.get("scope", "instrumentation_scope").value)
    resource = as_dict(as_dict(node.get("resource").value).get("attributes"))
    yield Span(
        format="spans",
        trace_id=ids.get(*_TRACE).own_id(TRACE_ID),
        id=ids.get(*_SPAN).own_id(SPAN_ID),
        parent=(parent or node.get(*_PARENT)).id(SPAN_ID),
        name=node.get(*_NAME).text() or "",
        started=node.get(*_START).any_time(),
        ended=node.get(*_END).any_time(),
        has_failed=is_error(status.value),
        message=message.text(),
        attributes=_attributes(node),
        events=[_event(each) for each in node.get("events", "span_events").items()],
        lacks=dropped(
            node.get("dropped_attributes_count", "droppedAttributesCount").whole(),
            node.get("dropped_events_count", "droppedEventsCount").whole(),
        ),
        scope=as_str(scope.get("name")) or None,
        service=as_str(resource.get("service.name")) or None,
        summary=summary,
    )


def _event(node: Node) -> Event:
    attributes = _attributes(node)
    return Event(
        name=node.get("name", "event_name").text() or as_str(attributes.get("event.name")),
        attributes=attributes,
        body=node.get("body").value,
        time=node.get("timestamp", "observed_timestamp").any_time(),
    )


def _attributes(node: Node) -> dict[str, Any]:
    given = node.get("attributes")
    return otlp.attributes_of(node) if isinstance(given.value, list) else given.fields()
