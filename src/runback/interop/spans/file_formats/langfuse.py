"""Langfuse's downloads, API responses and exports of observations.

An observation's fields become the attributes under which Langfuse's SDK sends them, so one
convention reads both these files and the SDK's spans.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from runback.interop.spans.file_formats.fields import (
    AnyTime,
    OptionalSpanId,
    SpanId,
    TraceId,
    convert,
    format_error,
    items,
    renamed,
)
from runback.interop.spans.span import Span, TraceSummary
from runback.interop.spans.values import unquoted
from runback.interop.traces import TraceScore, microseconds
from runback.providers.loose import (
    Object,
    as_dict,
    as_list,
    as_str,
    first,
    objects,
    structured,
    without,
)

_SPELLINGS = {
    "id": ("id",),
    "traceId": ("traceId", "trace_id"),
    "parentObservationId": ("parentObservationId", "parent_observation_id"),
    "name": ("name",),
    "startTime": ("startTime", "start_time"),
    "endTime": ("endTime", "end_time"),
    "level": ("level",),
    "statusMessage": ("statusMessage", "status_message"),
}
_ATTRIBUTE_SPELLINGS = {
    "type": ("type",),
    "input": ("input",),
    "output": ("output",),
    "model.name": ("model", "providedModelName", "provided_model_name"),
    "model.parameters": ("modelParameters", "model_parameters"),
    "usage_details": ("usageDetails", "usage_details", "usage"),
}


class _Observation(Struct, rename="camel"):
    id: SpanId
    trace_id: TraceId
    parent_observation_id: OptionalSpanId = OptionalSpanId()
    name: str = ""
    start_time: AnyTime = AnyTime()
    end_time: AnyTime = AnyTime()
    level: str = ""
    status_message: str = ""


def recognises(record: Any) -> bool:
    candidates = (as_dict(record), *objects(first(record, "data")))
    return any(_is_observation(each) or _is_trace(each) for each in candidates)


def read(record: Any, position: str) -> Iterator[Span]:
    listed = items(record, ["data"], position) if "data" in record else [(record, position)]
    for item, item_position in listed:
        if as_dict(item).keys().isdisjoint(("trace", "observations")):
            yield _span(item, item_position, None)
        else:
            yield from _read_trace(item, item_position)


def _is_observation(value: Object) -> bool:
    required = (["id"], ["type"], _SPELLINGS["traceId"], _SPELLINGS["startTime"])
    return not any(value.keys().isdisjoint(spellings) for spellings in required)


def _is_trace(value: Object) -> bool:
    trace = as_dict(value.get("trace")) or value
    observations = objects(value.get("observations") or trace.get("observations"))
    if any(map(_is_observation, observations)):
        return True
    return trace.keys() >= {"id", "projectId"} and "observations" in {*value, *trace}


def _read_trace(record: Object, position: str) -> Iterator[Span]:
    """The trace's fields are beside its observations, or under the key `trace`."""
    trace = record.get("trace", record)
    if "observations" in record:
        observations = list(items(record, ["observations"], position))
    else:
        position += ".trace"
        observations = list(items(trace, ["observations"], position))
    if any(isinstance(observation, str) for observation, _ in observations):
        raise format_error(
            f"{position}.observations",
            "names the trace's observations, but does not hold them",
            "Download the trace itself from Langfuse, or export its observations.",
        )
    summary = _summary(as_dict(trace))
    spans = [_span(each, each_position, summary) for each, each_position in observations]
    by_id = {as_str(each["id"]): span for (each, _), span in zip(observations, spans, strict=True)}
    for fields in objects(record.get("scores") or as_dict(trace).get("scores")):
        observation = as_str(first(fields, "observationId", "observation_id"))
        if score := _score(fields):
            by_id.get(observation, summary).scores.append(score)
    yield from spans


def _score(fields: Object) -> TraceScore | None:
    """A boolean score has the value 1 or 0, and a categorical one has its label beside a number."""
    value = fields.get("value")
    if first(fields, "dataType", "data_type") not in ("NUMERIC", "BOOLEAN"):
        value = first(fields, "stringValue", "string_value") or value
    if not isinstance(value, int | float | str):
        return None
    return TraceScore(
        name=as_str(fields.get("name")),
        value=value if isinstance(value, str) else float(value),
        by=as_str(first(fields, "authorUserId", "author_user_id", "source")) or None,
        reason=as_str(fields.get("comment")) or None,
        time=microseconds(fields.get("timestamp")),
    )


def _summary(trace: Object) -> TraceSummary:
    tags = {tag: "true" for tag in as_list(trace.get("tags")) if isinstance(tag, str)}
    if session := as_str(first(trace, "sessionId", "session_id")):
        tags["session"] = session
    summary = TraceSummary(name=as_str(trace.get("name")) or None, tags=tags)
    if trace.get("input") is not None:
        summary.input = structured(unquoted(trace["input"]))
    if trace.get("output") is not None:
        summary.output = structured(unquoted(trace["output"]))
    return summary


def _span(record: Any, position: str, summary: TraceSummary | None) -> Span:
    observation = convert(renamed(record, _SPELLINGS), _Observation, position)
    metadata = as_dict(structured(unquoted(record.get("metadata"))))
    attributes = dict(as_dict(structured(metadata.get("attributes"))))
    for name, value in renamed(record, _ATTRIBUTE_SPELLINGS).items():
        if value != {}:
            attributes[f"langfuse.observation.{name}"] = value
    if rest := without(metadata, "attributes", "resourceAttributes", "scope"):
        attributes["langfuse.observation.metadata"] = rest
    scope = structured(metadata.get("scope"))
    resource = structured(metadata.get("resourceAttributes"))
    return Span(
        format="langfuse",
        trace_id=observation.trace_id.value,
        id=observation.id.value,
        parent=observation.parent_observation_id.value,
        name=observation.name,
        started=observation.start_time.value,
        ended=observation.end_time.value,
        has_failed=observation.level == "ERROR",
        message=observation.status_message or None,
        attributes=attributes,
        scope=as_str(first(scope, "name")) or None,
        service=as_str(first(resource, "service.name")) or None,
        summary=summary,
    )
