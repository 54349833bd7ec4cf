"""Langfuse's downloads, API answers and exports of observations.

An observation's own fields become the attributes under which Langfuse's SDK sends them, so one
dialect reads both.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from runback.interop.spans.file_formats.nodes import SPAN_ID, TRACE_ID, Node
from runback.interop.spans.span import Span, Summary
from runback.interop.spans.values import structured, unquoted
from runback.providers.loose import as_dict, as_list, as_str, objects, without

_TRACE = ("traceId", "trace_id")
_START = ("startTime", "start_time")
_FIELDS = {
    "type": ("type",),
    "input": ("input",),
    "output": ("output",),
    "model.name": ("model", "providedModelName", "provided_model_name"),
    "model.parameters": ("modelParameters", "model_parameters"),
    "usage_details": ("usageDetails", "usage_details", "usage"),
}


def holds(node: Node) -> bool:
    document = as_dict(node.value)
    return any(
        _is_observation(each) or _is_trace(each)
        for each in (document, *objects(document.get("data")))
    )


def read(node: Node) -> Iterator[Span]:
    for each in node.get("data").items() if node.has("data") else [node]:
        if not each.has("trace", "observations"):
            yield _span(each, None)
            continue
        trace = each.get("trace") if each.has("trace") else each
        listed = (each if each.has("observations") else trace).get("observations")
        if any(isinstance(item.value, str) for item in listed.items()):
            raise listed.error(
                "names the trace's observations, but does not hold them",
                "Download the trace itself from Langfuse, or export its observations.",
            )
        summary = _summary(trace)
        yield from (_span(item, summary) for item in listed.items())


def _is_observation(value: dict[str, Any]) -> bool:
    names = ({"id"}, {"type"}, _TRACE, _START)
    return not any(value.keys().isdisjoint(each) for each in names)


def _is_trace(value: dict[str, Any]) -> bool:
    trace = as_dict(value.get("trace")) or value
    observations = objects(value.get("observations") or trace.get("observations"))
    return any(map(_is_observation, observations)) or (
        trace.keys() >= {"id", "projectId"} and "observations" in {*value, *trace}
    )


def _summary(trace: Node) -> Summary:
    labels = [tag for tag in as_list(trace.get("tags").value) if isinstance(tag, str)]
    summary = Summary(name=trace.get("name").text(), tags=dict.fromkeys(labels, "true"))
    if session := trace.get("sessionId", "session_id").text():
        summary.tags["session"] = session
    for side in ("input", "output"):
        if (value := trace.get(side).value) is not None:
            setattr(summary, side, structured(unquoted(value)))
    return summary


def _span(node: Node, summary: Summary | None) -> Span:
    metadata = as_dict(structured(unquoted(node.get("metadata").value)))
    attributes = dict(as_dict(structured(metadata.get("attributes"))))
    for name, keys in _FIELDS.items():
        if (value := node.get(*keys).value) not in (None, {}):
            attributes[f"langfuse.observation.{name}"] = value
    if rest := without(metadata, "attributes", "resourceAttributes", "scope"):
        attributes["langfuse.observation.metadata"] = rest
    resource = as_dict(structured(metadata.get("resourceAttributes")))
    return Span(
        format="langfuse",
        trace_id=node.get(*_TRACE).own_id(TRACE_ID),
        id=node.get("id").own_id(SPAN_ID),
        parent=node.get("parentObservationId", "parent_observation_id").id(SPAN_ID),
        name=node.get("name").text() or "",
        started=node.get(*_START).any_time(),
        ended=node.get("endTime", "end_time").any_time(),
        has_failed=node.get("level").text() == "ERROR",
        message=node.get("statusMessage", "status_message").text(),
        attributes=attributes,
        scope=as_str(as_dict(structured(metadata.get("scope"))).get("name")) or None,
        service=as_str(resource.get("service.name")) or None,
        summary=summary,
    )
