"""A span, independent of the file format that it came in."""

from __future__ import annotations

from typing import Any

from msgspec import UNSET, Struct

from runback.interop.traces import TraceScore


class SpanEvent(Struct, kw_only=True):
    name: str
    attributes: dict[str, Any] = {}
    body: Any = None
    time: int | None = None
    index: int = 0
    """A log record's index in its batch. It tells a repeated message from a duplicated record."""


class TraceSummary(Struct, kw_only=True):
    """What a file says about a trace as a whole."""

    name: str | None = None
    input: Any = UNSET
    output: Any = UNSET
    tags: dict[str, str] = {}
    scores: list[TraceScore] = []


class Span(Struct, kw_only=True):
    format: str
    trace_id: str
    id: str
    parent: str | None = None
    name: str = ""
    started: int | None = None
    """Microseconds since 1970."""
    ended: int | None = None
    has_failed: bool = False
    message: str | None = None
    attributes: dict[str, Any] = {}
    events: list[SpanEvent] = []
    lacks: list[str] = []
    scope: str | None = None
    """The instrumentation that wrote the span."""
    service: str | None = None
    summary: TraceSummary | None = None
    is_log: bool = False
    """Whether this is a log record: events for the span with this id, which may be elsewhere."""
    is_update: bool = False
    """Whether this only adds fields or scores to the span with this id, which may be elsewhere."""
    scores: list[TraceScore] = []
    """They become the scores of the span's step, or of the run if the span is not a step."""
