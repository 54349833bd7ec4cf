"""Holds the spans that arrive, and keeps one run for each trace.

A trace arrives in pieces, and nothing says which is the last. So its run is made at once from the
spans so far, and is replaced under the same id when more arrive. A run that somebody has used is
never replaced: the trace continues in a new run, as when a file that has grown is imported.
"""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count

import msgspec
import zstandard
from blake3 import blake3

from runback.core.errors import Error
from runback.core.settings import Settings
from runback.interop.collector.redacting import SpanRedactor, check_settings
from runback.interop.errors import shape_errors_reported
from runback.interop.identity import id_prefix
from runback.interop.importing import MAX_STEPS
from runback.interop.spans.assembly import assemble_one
from runback.interop.spans.packing import pack
from runback.interop.spans.span import Span
from runback.interop.storing import trace_statements
from runback.store import Store, held_spans
from runback.store.database import Conflict, Statement
from runback.store.held_spans import NewSpan

HOLD_SECONDS = 24 * 3600
HOLD_SECONDS_WITHOUT_ROOT = 7 * HOLD_SECONDS
NO_ROOT = "Its root span has not arrived, so it may be incomplete."

_SECONDS_BEFORE_ANSWER = 2
"""How long a request may spend on assembling. Exporters give up after ten seconds."""
_SMALL_TRACE = 32
_MAX_REDACTORS = 256
_MAX_VERSIONS = 1000


class CollectedRun(msgspec.Struct, frozen=True):
    """A run that the collector has just stored or replaced."""

    id: str
    name: str
    steps: int
    is_new: bool
    has_root: bool
    warnings: tuple[str, ...]


class RunKeeper:
    def __init__(
        self,
        store: Store,
        tags: Mapping[str, str],
        settings: Settings,
        on_run: Callable[[CollectedRun], object],
        on_problem: Callable[[str], object],
    ) -> None:
        check_settings(settings)
        self._store = store
        self._tags = tags
        self._settings = settings
        self._on_run = on_run
        self._on_problem = on_problem
        self._lock = threading.Lock()
        """Guards the redactors, and keeps two threads from assembling one trace."""
        self._redactor_of = lru_cache(_MAX_REDACTORS)(lambda trace: SpanRedactor(settings))

    def receive(self, spans: Sequence[Span]) -> None:
        """Stores spans durably, and brings their runs up to date where that is quick."""
        by_trace: dict[str, list[Span]] = defaultdict(list)
        for span in spans:
            by_trace[id_prefix(span.trace_id)].append(span)
        new = []
        with self._lock:
            for trace, members in by_trace.items():
                encoded = self._redactor_of(trace).encode(members)
                for span, data in zip(members, encoded, strict=True):
                    digest = blake3(data).digest(16)
                    new.append(
                        NewSpan(trace, digest, int(_is_root(span)), zstandard.compress(data))
                    )
        held_spans.add(self._store, new)
        deadline = time.monotonic() + _SECONDS_BEFORE_ANSWER
        # The spans are safe now. What fails or has to wait here is left to `catch_up`.
        with suppress(Error):
            for trace, members in by_trace.items():
                if time.monotonic() < deadline and self._is_due(trace, members):
                    self._assemble(trace)

    def catch_up(self, quiet_seconds: int) -> None:
        """Assembles each trace that has pending spans and has been quiet for this long."""
        for trace in held_spans.pending_traces(self._store, quiet_seconds):
            self._assemble(trace)

    def expire(self) -> None:
        with self._lock:
            held_spans.expire(self._store, HOLD_SECONDS, HOLD_SECONDS_WITHOUT_ROOT)

    def _is_due(self, trace: str, new_spans: list[Span]) -> bool:
        """A long trace waits until it has grown by a quarter, so that the work stays linear."""
        pending, total = held_spans.counts(self._store, trace)
        if not pending:
            return False
        return total <= _SMALL_TRACE or pending * 5 >= total or any(map(_is_root, new_spans))

    def _assemble(self, key: str) -> None:
        # After a conflict with another process the spans are still pending, and get another turn.
        with self._lock, suppress(Conflict):
            # The runs are read first, so that none of them has a span that is not read here.
            versions = {row.id: row for row in self._store.runs_starting(key, _MAX_VERSIONS)}
            held = held_spans.of_trace(self._store, key)
            spans, new_data = self._decoded(key, held)
            current = next((span.run for span in held if span.run), None)
            old = None
            if current and current in versions:
                old = held_spans.replaceable(self._store, versions[current])
            run = old.row.id if old else _unused_id(key, versions)
            try:
                report, statements = self._new_run(run, spans, is_new=old is None)
            except Error as error:
                # The spans stop being pending, or this trace would be tried again without end.
                self._on_problem(error.message)
                report, statements = None, []
            if report:
                current = run
            if report and old:
                statements = held_spans.replacement_statements(self._store, old, statements)
            statements += held_spans.assembled_statements(key, held, current, new_data)
            self._store.database.write(statements)
            if report:
                self._on_run(report)

    def _decoded(
        self, key: str, held: list[held_spans.HeldSpan]
    ) -> tuple[list[Span], dict[bytes, bytes]]:
        """Returns the spans, and new data for those with a secret that a later request revealed."""
        redactor = self._redactor_of(key)
        spans = []
        new_data = {}
        for each in held:
            try:
                data = zstandard.decompress(each.data)
                redacted = redactor.redact(data)
                spans.append(msgspec.json.decode(redacted, type=Span))
            except (zstandard.ZstdError, msgspec.MsgspecError) as problem:
                self._on_problem(f"A held span is damaged, and is left out of its run: {problem}.")
                continue
            if redacted != data:
                new_data[each.digest] = zstandard.compress(redacted)
        return spans, new_data

    def _new_run(
        self, run: str, spans: list[Span], *, is_new: bool
    ) -> tuple[CollectedRun | None, list[Statement]]:
        """Returns a run and the statements that store it, or nothing if there is no agent yet."""
        trace = assemble_one(list(map(pack, spans)))
        if trace is None:
            return None, []
        if len(trace.steps) > MAX_STEPS:
            raise Error(f"Trace {trace.source_id} is over the limit of {MAX_STEPS:,} steps.")
        has_root = any(map(_is_root, spans))
        if not has_root:
            trace.warnings.append(NO_ROOT)
        with shape_errors_reported(f"Trace {trace.source_id}"):
            statements = trace_statements(run, trace, self._tags, self._settings)
        warnings = tuple(trace.warnings)
        return CollectedRun(
            run, trace.name, len(trace.steps), is_new, has_root, warnings
        ), statements


def _unused_id(prefix: str, taken: Container[str]) -> str:
    ids = (f"{prefix}c{number:05}" for number in count(1))
    return next(run for run in ids if run not in taken)


def _is_root(span: Span) -> bool:
    return span.parent is None and not span.is_log
