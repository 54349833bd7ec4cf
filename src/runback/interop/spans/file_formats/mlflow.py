"""MLflow's traces as `Trace.to_json` writes them in versions 2 and 3, with their assessments."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from runback.interop.spans.file_formats import flat, otlp
from runback.interop.spans.file_formats.fields import (
    SPAN_ID_DIGITS,
    TRACE_ID_DIGITS,
    convert,
    format_error,
    items,
)
from runback.interop.spans.span import Span, TraceSummary
from runback.interop.traces import TraceScore, microseconds
from runback.providers.loose import Object, as_dict, as_str, first, objects, structured

_IDS = {"trace_id": TRACE_ID_DIGITS, "span_id": SPAN_ID_DIGITS, "parent_span_id": SPAN_ID_DIGITS}
_VERDICTS = {"yes": True, "no": False}
"""MLflow's judges answer with these words, which it counts as pass and fail."""


def recognises(record: Any) -> bool:
    trace = _unwrapped(record)
    has_id = first(trace.get("info"), "trace_id", "request_id") is not None
    return has_id and "spans" in as_dict(trace.get("data"))


def read(record: Any, position: str) -> Iterator[Span]:
    trace = _unwrapped(record)
    info = trace["info"]
    summary = _summary(info)
    spans = []
    for item, item_position in items(trace["data"], ["spans"], f"{position}.data"):
        fields = _with_hex_ids(convert(item, Object, item_position))
        spans.append(flat.read_span(fields, item_position, summary, format="mlflow"))
    if not spans:
        raise format_error(
            f"{position}.data.spans", "is empty", "Export the trace again, with its spans."
        )
    _drop_name_counters(spans)
    by_id: dict[Any, Span | TraceSummary] = {span.id: span for span in spans}
    for assessment in objects(info.get("assessments")):
        if score := _score(assessment):
            by_id.get(as_str(assessment.get("span_id")), summary).scores.append(score)
    yield from spans


def _unwrapped(record: Any) -> Object:
    """A row of the table from `search_traces` has the whole trace in one column."""
    return as_dict(structured(first(record, "trace"))) or as_dict(record)


def _with_hex_ids(span: Object) -> Object:
    """Version 3 writes ids in base64, except that 3.5.0 writes `tr-` and hexadecimal digits."""
    fields = dict(span)
    for key, digits in _IDS.items():
        if text := as_str(span.get(key)):
            fields[key] = otlp.as_hex(text.removeprefix("tr-"), digits)
    return fields


def _drop_name_counters(spans: list[Span]) -> None:
    """Until version 3.1, spans that share a name are renamed `NAME_1`, `NAME_2` and so on."""
    names = {span.name for span in spans}
    for span in spans:
        name, _, counter = span.name.rpartition("_")
        is_own_name = span.attributes.get("mlflow.spanFunctionName") == f'"{span.name}"'
        if counter.isdecimal() and {f"{name}_1", f"{name}_2"} <= names and not is_own_name:
            span.name = name


def _summary(info: Object) -> TraceSummary:
    given = as_dict(info.get("tags"))
    tags = {key: as_str(value) for key, value in given.items() if not key.startswith("mlflow.")}
    metadata = first(info, "trace_metadata", "request_metadata")
    if session := as_str(first(metadata, "mlflow.trace.session")):
        tags["session"] = session
    return TraceSummary(name=as_str(given.get("mlflow.traceName")) or None, tags=tags)


def _score(assessment: Object) -> TraceScore | None:
    """Returns None for an expectation, a judge's failure, and feedback that was overridden."""
    value = first(assessment.get("feedback"), "value")
    if assessment.get("valid") is False or not isinstance(value, int | float | str):
        return None
    source = as_dict(assessment.get("source"))
    by = as_str(source.get("source_id"))
    if by in ("", "default"):
        by = as_str(source.get("source_type"))
    return TraceScore(
        name=as_str(first(assessment, "assessment_name", "name")),
        value=_VERDICTS.get(value.lower(), value) if isinstance(value, str) else float(value),
        by=by or None,
        reason=as_str(assessment.get("rationale")) or None,
        time=microseconds(first(assessment, "last_update_time", "create_time")),
    )
