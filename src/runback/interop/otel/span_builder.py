"""Makes spans from recordings, with a private tracer provider that affects no other tracing."""

from __future__ import annotations

import os
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

from blake3 import blake3
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import (
    Link,
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    set_span_in_context,
)

from runback.core.errors import Error
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.interop.otel.attributes import SpanDescription, describe_run, describe_step

_MAX_SPANS = 512
_MAX_BYTES = 2 << 20
"""The size of a batch, unless one span is larger. Collectors refuse large requests."""
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)


class _Ids(IdGenerator):
    """Derives ids from the run and the step's number, so that a second export repeats them."""

    def __init__(self) -> None:
        self.run = ""
        self.number = 0

    def generate_trace_id(self) -> int:
        return int.from_bytes(blake3(self.run.encode()).digest(16))

    def generate_span_id(self) -> int:
        return self.of_step(self.number)

    def of_step(self, number: int) -> int:
        return int.from_bytes(blake3(f"{self.run} {number}".encode()).digest(8))


class SpanBuilder:
    """Makes each run a trace of its own, with links to the spans that the agent was in.

    If the run were put inside the agent's trace, its model calls would be counted twice.
    """

    def __init__(self, *, content: bool) -> None:
        self._content = content
        self._ids = _Ids()
        service = os.environ.get("OTEL_SERVICE_NAME") or "runback"
        unset = SpanLimits.UNSET
        # Sampling and limits in the environment are meant for live traffic, and would cut runs.
        provider = TracerProvider(
            sampler=ALWAYS_ON,
            resource=Resource.create({"service.name": service}),
            shutdown_on_exit=False,
            id_generator=self._ids,
            span_limits=SpanLimits(
                max_attributes=unset,
                max_links=unset,
                max_span_attributes=unset,
                max_attribute_length=unset,
                max_span_attribute_length=unset,
            ),
        )
        self._tracer = provider.get_tracer("runback", _own_version())

    def batches(self, recording: Recording) -> Iterator[list[ReadableSpan]]:
        batch: list[ReadableSpan] = []
        total = 0
        for span in self._spans(recording):
            size = sum(len(str(value)) for value in (span.attributes or {}).values())
            if batch and (len(batch) == _MAX_SPANS or total + size > _MAX_BYTES):
                yield batch
                batch = []
                total = 0
            batch.append(span)
            total += size
        yield batch

    def _spans(self, recording: Recording) -> Iterator[ReadableSpan]:
        opening = recording.opening
        steps = recording.every_step
        # The start time is included, because two stores can each have a run with the same id.
        self._ids.run = f"{recording.id} {opening.started}"
        times = [opening.started, *(time for s in steps for time in (s.started, s.ended) if time)]
        if recording.closing:
            times.append(recording.closing.ended)
        # A fork's earlier steps belong to its parent, and so do their links.
        own_steps = [step for step in steps if step.started >= opening.started]
        links = next((_links(step) for step in own_steps if "span_id" in step.facts), [])
        run = describe_run(recording, content=self._content)
        yield self._span(run, None, min(times), max(times), links)
        for step in steps:
            described = describe_step(recording, step, content=self._content)
            yield self._span(described, step, step.started, step.ended, _links(step))

    def _span(
        self,
        described: SpanDescription,
        step: StepRecord | None,
        started: int,
        ended: int | None,
        links: list[Link],
    ) -> ReadableSpan:
        self._ids.number = step.number if step else 0
        context = Context()
        if step:
            ids = self._ids.generate_trace_id(), self._ids.of_step(step.parent)
            parent = NonRecordingSpan(SpanContext(*ids, is_remote=False, trace_flags=_SAMPLED))
            context = set_span_in_context(parent, context)
        is_remote = step is not None and step.kind in ("model", "http")
        span = self._tracer.start_span(
            described.name,
            context,
            SpanKind.CLIENT if is_remote else SpanKind.INTERNAL,
            described.attributes,
            links,
            start_time=started * 1000,
        )
        if not isinstance(span, ReadableSpan):
            raise Error("The OpenTelemetry SDK is switched off.", "Unset OTEL_SDK_DISABLED.")
        if described.has_failed:
            span.set_status(StatusCode.ERROR, described.message)
        span.end((ended or started) * 1000)
        return span


def _links(step: StepRecord) -> list[Link]:
    if "span_id" not in step.facts:
        return []
    ids = int(step.facts["trace_id"], 16), int(step.facts["span_id"], 16)
    return [Link(SpanContext(*ids, is_remote=True))]


def _own_version() -> str | None:
    try:
        return version("runback")
    except PackageNotFoundError:
        return None
