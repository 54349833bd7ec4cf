"""LangSmith's runs and feedback: exported, listed by the API, or as the SDK sends them.

A run's fields become attributes under `langsmith.run.`. A patch or a piece of feedback becomes an
update to its run, which may be in another file.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from runback.interop.spans.file_formats.fields import AnyTime, convert, items, renamed
from runback.interop.spans.span import Span
from runback.interop.traces import TraceScore, microseconds
from runback.providers.loose import Object, as_dict, as_list, as_str, first, objects, structured

_SPELLINGS = {
    "id": ("id", "run_id"),
    **{
        name: (name,)
        for name in ("trace_id", "parent_run_id", "dotted_order", "name", "status", "error")
    },
    "start_time": ("start_time",),
    "end_time": ("end_time",),
}
_NOT_ATTRIBUTES = {*_SPELLINGS, "run_id", "operation", "child_runs", "feedback", "feedback_stats"}
_BATCH_KEYS = ("post", "patch", "runs")


class _Run(Struct):
    id: str
    trace_id: str = ""
    parent_run_id: str = ""
    dotted_order: str = ""
    name: str = ""
    status: str = ""
    error: str = ""
    start_time: AnyTime = AnyTime()
    end_time: AnyTime = AnyTime()


def recognises(record: Any) -> bool:
    listed = (each for key in _BATCH_KEYS for each in objects(first(record, key)))
    return _is_feedback(as_dict(record)) or _is_run(as_dict(record)) or any(map(_is_run, listed))


def read(record: Any, position: str) -> Iterator[Span]:
    if _is_feedback(record):
        scores = list(_feedback_scores(record))
        run = as_str(record["run_id"])
        yield Span(format="langsmith", trace_id="", id=run, scores=scores, is_update=True)
    elif _is_run(record):
        yield from _read_run(record, position, as_str(record.get("operation")), None)
    else:
        for key in _BATCH_KEYS:
            for run_record, run_position in items(record, [key], position):
                yield from _read_run(run_record, run_position, key, None)


def _is_run(record: Object) -> bool:
    if record.keys().isdisjoint(_SPELLINGS["id"]):
        return False
    is_operation = record.get("operation") == "patch" and "trace_id" in record
    return "run_type" in record or "dotted_order" in record or is_operation


def _is_feedback(record: Object) -> bool:
    return record.keys() >= {"run_id", "key"} and not record.keys().isdisjoint(("score", "value"))


def _read_run(record: Any, position: str, operation: str, parent: Span | None) -> Iterator[Span]:
    run = convert(renamed(record, _SPELLINGS), _Run, position)
    # Each part of the dotted order is a time, a `Z` and a run's id, from the root down.
    path = [part.partition("Z")[2] for part in run.dotted_order.split(".") if part]
    if not path:
        path = [*map(as_str, as_list(record.get("parent_run_ids"))), run.id]
    if parent and len(path) == 1:
        path = [parent.trace_id, parent.id, run.id]
    span = Span(
        format="langsmith",
        trace_id=run.trace_id or path[0],
        id=run.id,
        parent=run.parent_run_id or "".join(path[-2:-1]) or None,
        name=run.name,
        started=run.start_time.value,
        ended=run.end_time.value,
        has_failed=bool(run.error) or run.status.lower() == "error",
        message=run.error or None,
        attributes={
            f"langsmith.run.{key}": structured(value)
            for key, value in record.items()
            if key not in _NOT_ATTRIBUTES and value is not None
        },
        scores=_scores(record),
        is_update=operation == "patch",
    )
    yield span
    for child, child_position in items(record, ["child_runs"], position):
        yield from _read_run(child, child_position, operation, span)


def _scores(record: Object) -> list[TraceScore]:
    """Returns a run's feedback. For a key with no single pieces, it returns LangSmith's summary."""
    pieces = objects(record.get("feedback"))
    scores = [score for piece in pieces for score in _feedback_scores(piece)]
    names = {score.name for score in scores}
    for name, summary in as_dict(structured(record.get("feedback_stats"))).items():
        labels = list(as_dict(first(summary, "values")))
        average = first(summary, "avg")
        if name in names:
            continue
        if isinstance(average, int | float):
            scores.append(TraceScore(name=name, value=float(average)))
        elif labels:
            scores.append(TraceScore(name=name, value=", ".join(sorted(labels))))
    return scores


def _feedback_scores(feedback: Object) -> Iterator[TraceScore]:
    value = first(feedback, "score", "value")
    source = feedback.get("feedback_source")
    if isinstance(value, int | float | str):
        yield TraceScore(
            name=as_str(feedback.get("key")),
            value=value if isinstance(value, str) else float(value),
            by=as_str(first(source, "user_name", "user_id", "type")) or None,
            reason=as_str(feedback.get("comment")) or None,
            time=microseconds(first(feedback, "modified_at", "created_at")),
        )
