"""One span, whatever envelope it came in."""

from __future__ import annotations

from typing import Any

from msgspec import UNSET, Struct


class Event(Struct, kw_only=True):
    name: str
    attributes: dict[str, Any] = {}
    body: Any = None
    time: int | None = None
    place: int = 0
    """A log record's place in its batch, which tells a message said twice from one sent twice."""


class Summary(Struct, kw_only=True):
    """What an envelope says of a trace as a whole."""

    name: str | None = None
    input: Any = UNSET
    output: Any = UNSET
    tags: dict[str, str] = {}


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
    events: list[Event] = []
    lacks: list[str] = []
    scope: str | None = None
    """The instrumentation that wrote it."""
    service: str | None = None
    summary: Summary | None = None
    is_log: bool = False
    """Whether it only carries events for the span of this id, which may be in another file."""
