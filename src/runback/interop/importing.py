"""Imports files and folders: finds the format of each file, and reports what became of it.

A bundle or a trajectory is stored as soon as its file has been read. The spans of one trace can be
spread over several files, so spans are collected, and assembled after the last file. A session
that may repeat another waits too, so that the steps they share go to the one that had them first.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from runback.core.errors import Error
from runback.core.settings import Settings
from runback.core.stored_names import stored_as
from runback.interop import bundles, documents, spans, trajectories
from runback.interop.documents import DamagedLine, Document
from runback.interop.errors import shape_errors_reported
from runback.interop.identity import id_of, id_prefix_of
from runback.interop.storing import store_trace
from runback.interop.traces import Trace
from runback.interop.trajectories import MalformedFile, lengths
from runback.interop.trajectories.repeats import SeenSteps, may_repeat
from runback.store import Store

Progress = Callable[[int, int, str], object]
"""A callback that is given the number done, the total, and the unit: `files` or `traces`."""

MAX_STEPS = 200_000

_TRACE_SUFFIXES = {".json", ".jsonl", ".ndjson", ".pb", ".binpb", ".otlp"}
_FORMATS = "The formats are listed by: runback import --help"
_NO_STEP = "no model call and no tool call"
_STEP_HINT = "Import a log in which the model has answered."
_MAX_KEYS = 6
_MAX_VERSIONS = 10


class ImportedRun(msgspec.Struct, frozen=True):
    """A run that was found in the imported files."""

    id: str
    format: str
    file: str | None
    """None for spans, which may come from several files."""
    is_new: bool
    other_versions: tuple[str, ...] = ()
    """The runs with the same id in their source but other content, as when a trace has grown."""
    warnings: tuple[str, ...] = ()


class LeftOut(msgspec.Struct, frozen=True):
    """A file that was not imported, or that has a trace that was not imported."""

    file: str
    reason: str
    hint: str = ""


class Import(msgspec.Struct, frozen=True):
    """The report of an import.

    Attributes:
        found: Every run in the files, whether it is new or was imported before.
        skipped: The files in a folder that are not traces.
        refused: The files that could not be imported, each with the reason.
        incomplete: The files of which a part was left out, such as a damaged line or a
            conversation with no step, each with the reason.
    """

    found: tuple[ImportedRun, ...]
    skipped: tuple[LeftOut, ...]
    refused: tuple[LeftOut, ...]
    incomplete: tuple[LeftOut, ...] = ()

    @property
    def runs(self) -> list[str]:
        """The id of every run in the files, new or not."""
        return [run.id for run in self.found]

    @property
    def added(self) -> list[str]:
        """The ids of the runs that this import added to the store."""
        return [run.id for run in self.found if run.is_new]

    def to_json(self) -> dict[str, Any]:
        """Returns the report as `runback import --json` prints it."""
        return {"runs": self.runs, "added": self.added, **msgspec.to_builtins(self)}


@stored_as("runback.exchange.importing:_NoTrace")
class _NotATrace(Error):
    """The file is not a trace. It is skipped if it was found in a folder, and refused if named."""


def import_files(
    store: Store,
    paths: Sequence[Path],
    tags: Mapping[str, str],
    settings: Settings,
    progress: Progress,
) -> Import:
    importer = _Importer(store, tags, settings)
    files = dict(found for path in paths for found in importer.files_in(path))
    for done, (path, is_named) in enumerate(files.items()):
        progress(done, len(files), "files")
        importer.import_file(path, is_named=is_named)
    importer.finish(progress)
    order = {str(path): index for index, path in enumerate(files)}
    found = sorted(importer.found.values(), key=lambda run: order.get(run.file or "", len(order)))
    return Import(
        tuple(found), tuple(importer.skipped), tuple(importer.refused), tuple(importer.incomplete)
    )


class _WaitingFile(NamedTuple):
    """A session that may repeat another. It sorts after its parent, which is usually shorter."""

    is_fork: bool
    step_count: int
    path: Path
    is_named: bool


class _Importer:
    def __init__(self, store: Store, tags: Mapping[str, str], settings: Settings) -> None:
        self._store = store
        self._tags = tags
        self._settings = settings
        self._spans: list[spans.PackedSpan] = []
        self._span_files: list[str] = []
        self._span_warnings: dict[str | None, list[str]] = {}
        """The warnings about damaged lines, by the id of each trace that they may affect."""
        self._waiting: list[_WaitingFile] = []
        self._seen = SeenSteps(store)
        self.incomplete: list[LeftOut] = []
        self.found: dict[str, ImportedRun] = {}
        self.skipped: list[LeftOut] = []
        self.refused: list[LeftOut] = []

    def files_in(self, path: Path) -> Iterator[tuple[Path, bool]]:
        """Yields each file, and whether the user named it.

        Hidden folders and links to folders are not entered.
        """
        if not os.path.isdir(path):
            yield path, True
            return

        def refuse(problem: OSError) -> None:
            self.refused.append(
                LeftOut(problem.filename, f"It cannot be read: {problem.strerror}.")
            )

        for folder, folders, names in os.walk(path, onerror=refuse):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for file in (Path(folder, name) for name in sorted(names)):
                if file.name.startswith(".") or not os.path.isfile(file):
                    self.skipped.append(LeftOut(str(file), "It is hidden, or not a regular file."))
                else:
                    yield file, False

    def import_file(self, path: Path, *, is_named: bool, may_wait: bool = True) -> None:
        damage: list[DamagedLine] = []
        try:
            if bundles.is_zip(path):
                self._import_bundle(path)
                return
            traces = self._read(path, damage)
        except MemoryError:
            hint = "Split it into several files, or allow the process more memory."
            self.refused.append(LeftOut(str(path), "It does not fit in memory.", hint))
            return
        except Error as error:
            if isinstance(error, _NotATrace | bundles.NotABundle) and not is_named:
                self.skipped.append(LeftOut(str(path), error.message))
            else:
                self.refused.append(LeftOut(str(path), error.message, error.hint))
            return
        # A file that waits is read again, which a pipe cannot be.
        if may_wait and any(may_repeat(each) for each in traces if each.steps) and path.is_file():
            is_fork = any("forked_from" in trace.tags for trace in traces)
            step_count = sum(len(trace.steps) for trace in traces)
            self._waiting.append(_WaitingFile(is_fork, step_count, path, is_named))
            return
        for line in damage:
            reason = f"It is damaged at line {line.number:,}, which is left out."
            self.incomplete.append(LeftOut(str(path), reason))
        empty_count = sum(not trace.steps for trace in traces)
        if empty_count and empty_count == len(traces) and is_named:
            lines = "".join(f" It is damaged at line {line.number:,}." for line in damage[:1])
            self.refused.append(LeftOut(str(path), f"It has {_NO_STEP}.{lines}", _STEP_HINT))
        elif empty_count:
            reason = f"Conversations with {_NO_STEP} are left out: {empty_count:,}."
            self.incomplete.append(LeftOut(str(path), reason))
        # A failure to store a trace is not the file's fault, so it ends the import.
        for trace in traces:
            if trace.steps:
                self._store_trace(trace, str(path))

    def finish(self, progress: Progress) -> None:
        """Stores the sessions that waited, and the traces that the spans of all files make."""
        for done, waiting in enumerate(sorted(self._waiting)):
            progress(done, len(self._waiting), "traces")
            self.import_file(waiting.path, is_named=waiting.is_named, may_wait=False)
        total = len({span.bare.trace_id for span in self._spans})
        file = self._span_files[0] if len(self._span_files) == 1 else None
        for done, trace in enumerate(self._assembled()):
            progress(done, total, "traces")
            trace.warnings += self._span_warnings.get(trace.source_id, ())
            self._store_trace(trace, file)

    def _assembled(self) -> Iterator[Trace]:
        try:
            yield from spans.assemble(self._spans)
        except Error as error:
            self.refused += [LeftOut(file, error.message, error.hint) for file in self._span_files]

    def _read(self, path: Path, damage: list[DamagedLine]) -> list[Trace]:
        """Returns the trajectories in a file, and adds its damaged lines to `damage`.

        Spans are kept for `finish` instead.
        """
        with _skipping_unless_named_as_trace(path):
            data = documents.read_bytes(path)
            found_spans = _read_otlp(data)
            if found_spans is not None:
                self._add_spans(found_spans, path)
                return []
            data = documents.as_utf8(data)
            lengths.check_one_document(data)
            rest = documents.parse(data)
            parsed = [next(rest)]
            if isinstance(parsed[0].value, DamagedLine):
                parsed += islice(rest, 1)
            # Spans are packed as they are parsed, but a trajectory is read as a whole.
            if not spans.has_spans(parsed[-1].value):
                lengths.check_line_count(data)
                documents.check_size(data)
                parsed += lengths.checked_lines(parsed[-1], rest)
        with shape_errors_reported("It"):
            found_spans = spans.read_documents(_intact_values(chain(parsed, rest), damage))
        if found_spans is None:
            return _trajectories_in(parsed)
        self._add_spans(found_spans, path)
        for trace_id in {span.bare.trace_id for span in found_spans}:
            self._span_warnings.setdefault(trace_id, []).extend(line.warning for line in damage)
        return []

    def _import_bundle(self, path: Path) -> None:
        if self._tags:
            raise Error("The runs in a bundle keep their own tags.", "Import it without `tags=`.")
        for run, is_new in bundles.restore(self._store, path):
            self.found.setdefault(run, ImportedRun(run, "bundle", str(path), is_new))

    def _add_spans(self, found: list[spans.PackedSpan], path: Path) -> None:
        if not found:
            raise _NotATrace("It holds no spans.")
        self._spans += found
        self._span_files.append(str(path))

    def _store_trace(self, trace: Trace, file: str | None) -> None:
        run = id_of(trace)
        if run in self.found:
            return
        if len(trace.steps) > MAX_STEPS:
            reason = f"A trace has {len(trace.steps):,} steps, and the limit is {MAX_STEPS:,}."
            self.refused.append(LeftOut(file or f"trace {trace.source_id}", reason))
            return
        # The id comes from the whole trace, so that it does not depend on the other files.
        own = self._seen.without_repeats(trace)
        if trace.steps and not own.steps and self._store.run(run) is None:
            self.incomplete.append(LeftOut(str(file), own.warnings[-1]))
            return
        trace = own
        earlier_run = id_of(trace.earlier_reading) if trace.earlier_reading else run
        if earlier_run != run and self._store.run(earlier_run):
            run = earlier_run
            reason = f"Run {run} stays as an earlier version of Runback read this file."
            self.incomplete.append(LeftOut(str(file), reason, "Import it into a new store."))
        is_new = store_trace(self._store, run, trace, self._tags, self._settings)
        prefix = id_prefix_of(trace)
        versions = self._store.runs_starting(prefix, _MAX_VERSIONS) if prefix else []
        others = tuple(row.id for row in versions if row.id != run)
        self.found[run] = ImportedRun(
            run, trace.format, file, is_new, others, tuple(trace.warnings)
        )


def _read_otlp(data: bytes) -> list[spans.PackedSpan] | None:
    """Returns the spans of binary OTLP, CSV or one OTLP JSON request, and None for other JSON."""
    first = documents.first_character(data)
    if not first:
        raise _NotATrace("It is empty.")
    may_be_json = first in "{[" or documents.has_whole_second_line(data)
    try:
        with shape_errors_reported("It"):
            found = spans.read_protobuf(data)
    except Error:
        # Protobuf can start with a line feed and a bracket, and so can JSON.
        if not may_be_json:
            raise
        found = None
    if found is None and not may_be_json:
        with shape_errors_reported("It"):
            found = spans.read_table(data)
    if found is not None:
        return found
    if not may_be_json:
        raise Error("It is neither JSON nor OTLP protobuf, judging by its first bytes.", _FORMATS)
    spans.check_span_count(data)
    return spans.read_request(data)


def _intact_values(found: Iterable[Document], damage: list[DamagedLine]) -> Iterator[Any]:
    for document in found:
        if isinstance(document.value, DamagedLine):
            damage.append(document.value)
        else:
            yield document.value


def _trajectories_in(found: list[Document]) -> list[Trace]:
    try:
        with shape_errors_reported("It"):
            traces = trajectories.read_documents([each.value for each in found])
    except MalformedFile as error:
        place = f"Line {found[error.document].line:,}: " if len(found) > 1 else ""
        raise Error(place + error.message, error.hint) from None
    if traces is None:
        shape = _shape(next(_intact_values(found, []), None))
        raise _NotATrace(f"It is JSON in no known format: {shape}.", _FORMATS)
    return traces


@contextmanager
def _skipping_unless_named_as_trace(path: Path) -> Iterator[None]:
    """Treats an unreadable file as not a trace, unless its suffix says that it is a trace."""
    try:
        yield
    except Error as error:
        if _TRACE_SUFFIXES.isdisjoint(suffix.lower() for suffix in path.suffixes):
            raise _NotATrace(error.message, error.hint) from None
        raise


def _shape(value: Any) -> str:
    if not isinstance(value, dict | list):
        return "a plain value"
    if not value:
        return "an empty object or list"
    if isinstance(value, list):
        return f"a list that starts with {_shape(value[0])}"
    keys = [key[:40] for key in list(value)[:_MAX_KEYS]]
    if len(value) > _MAX_KEYS:
        keys.append("...")
    return f"an object with the keys {', '.join(keys)}"
