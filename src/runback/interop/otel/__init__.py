"""Exports runs as OpenTelemetry traces, by the official SDK and the GenAI conventions."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.interop.errors import requires_otel

__all__ = ["export_spans"]


def export_spans(
    recordings: Iterable[Recording],
    *,
    file: str | os.PathLike[str] | None = None,
    endpoint: str | None = None,
    content: bool = False,
) -> int:
    """Sends each run as one trace to a file of OTLP JSON, to an OTLP/HTTP collector, or to both.

    Prompts, replies, arguments, results and error messages are left out unless `content` is set.
    Returns the number of spans.
    """
    if file is None and endpoint is None:
        raise Error(
            "The export of spans has no destination.", "Name a file, or a collector's endpoint."
        )
    with requires_otel("Export to OpenTelemetry"):
        from runback.interop.otel.destinations import collector, json_lines
        from runback.interop.otel.span_builder import SpanBuilder

    count = 0
    with ExitStack() as stack:
        destinations = []
        if file is not None:
            destinations.append(stack.enter_context(json_lines(Path(file))))
        if endpoint is not None:
            destinations.append(stack.enter_context(collector(endpoint)))
        builder = SpanBuilder(content=content)
        for recording in recordings:
            for batch in builder.batches(recording):
                for send in destinations:
                    send(batch)
                count += len(batch)
    return count
