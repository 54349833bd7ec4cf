"""The JSON that Jaeger's query API gives and its interface downloads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from runback.interop.spans.file_formats.nodes import SPAN_ID, TRACE_ID, Node, dropped, is_error
from runback.interop.spans.span import Event, Span
from runback.providers.loose import as_count, as_dict, as_str, objects


def holds(node: Node) -> bool:
    document = as_dict(node.value)
    traces = objects(document.get("data")) or [document]
    return any(trace.keys() >= {"traceID", "spans"} for trace in traces)


def read(node: Node) -> Iterator[Span]:
    for trace in node.get("data").items() if node.has("data") else [node]:
        for span in trace.get("spans").items():
            process = span.get("process")
            if process_id := span.get("processID").text():
                process = trace.get("processes").get(process_id)
            yield _span(span, process.get("serviceName").text())


def _span(node: Node, service: str | None) -> Span:
    tags = _tags(node.get("tags"))
    trace_id = node.get("traceID").own_id(TRACE_ID)
    # A link to another trace is a reference too.
    references = [
        each
        for each in node.get("references").items()
        if each.get("traceID").id(TRACE_ID) in (trace_id, None)
    ]
    references.sort(key=lambda each: each.get("refType").value != "CHILD_OF")
    parent = references[0].get("spanID") if references else node.get("parentSpanID")
    started, duration = node.get("startTime").time(1), node.get("duration")
    logs = [_tags(log.get("fields")) for log in node.get("logs").items()]
    return Span(
        format="jaeger",
        trace_id=trace_id,
        id=node.get("spanID").own_id(SPAN_ID),
        parent=parent.id(SPAN_ID),
        name=node.get("operationName").text() or "",
        started=started,
        ended=started + (duration.time(1) or 0) if started and duration.value is not None else None,
        has_failed=tags.get("error") in (True, "true") or is_error(tags.get("otel.status_code")),
        message=as_str(tags.get("otel.status_description")) or None,
        attributes=tags,
        events=[Event(name=as_str(log.pop("event", None)), attributes=log) for log in logs],
        lacks=dropped(
            as_count(tags.get("otel.dropped_attributes_count")),
            as_count(tags.get("otel.dropped_events_count")),
        ),
        scope=as_str(tags.get("otel.scope.name") or tags.get("otel.library.name")) or None,
        service=service,
    )


def _tags(node: Node) -> dict[str, Any]:
    return {tag.get("key").text() or "": tag.get("value").value for tag in node.items()}
