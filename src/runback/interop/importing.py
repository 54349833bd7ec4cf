"""Imports files and folders: finds the format of each file, and reports what became of it.

A bundle or a trajectory is stored as soon as its file has been read. The spans of one trace can be
spread over several files, so spans are collected, and assembled after the last file.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from runback.core.errors import Error
from runback.core.settings import Settings
from runback.core.stored_names import stored_as
from runback.interop import bundles, documents, spans, trajectories
from runback.interop.errors import shape_errors_reported
from runback.interop.identity import id_of, id_prefix_of
from runback.interop.storing import store_trace
from runback.interop.traces import Trace
from runback.interop.trajectories import MalformedFile
from runback.store import Store

Progress = Callable[[int, int, str], object]
"""A callback that is given the number done, the total, and the unit: `files` or `traces`."""

MAX_STEPS = 200_000

_TRACE_SUFFIXES = {".json", ".jsonl", ".ndjson", ".pb", ".binpb", ".otlp"}
_FORMATS = "The formats are listed by: runback import --help"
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
    """

    found: tuple[ImportedRun, ...]
    skipped: tuple[LeftOut, ...]
    refused: tuple[LeftOut, ...]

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
    return Import(tuple(importer.found.values()), tuple(importer.skipped), tuple(importer.refused))


class _Importer:
    def __init__(self, store: Store, tags: Mapping[str, str], settings: Settings) -> None:
        self._store = store
        self._tags = tags
        self._settings = settings
        self._spans: list[spans.PackedSpan] = []
        self._span_files: list[str] = []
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

    def import_file(self, path: Path, *, is_named: bool) -> None:
        try:
            if bundles.is_zip(path):
                self._import_bundle(path)
                return
            traces = self._read(path)
        except Error as error:
            if isinstance(error, _NotATrace | bundles.NotABundle) and not is_named:
                self.skipped.append(LeftOut(str(path), error.message))
            else:
                self.refused.append(LeftOut(str(path), error.message, error.hint))
            return
        # A failure to store a trace is not the file's fault, so it ends the import.
        for trace in traces:
            self._store_trace(trace, str(path))

    def finish(self, progress: Progress) -> None:
        """Assembles the spans of all files into traces, and stores the traces."""
        total = len({span.bare.trace_id for span in self._spans})
        file = self._span_files[0] if len(self._span_files) == 1 else None
        for done, trace in enumerate(self._assembled()):
            progress(done, total, "traces")
            self._store_trace(trace, file)

    def _assembled(self) -> Iterator[Trace]:
        try:
            yield from spans.assemble(self._spans)
        except Error as error:
            self.refused += [LeftOut(file, error.message, error.hint) for file in self._span_files]

    def _read(self, path: Path) -> list[Trace]:
        """Returns the trajectories in a file. Spans are kept for `finish` instead."""
        with _skipping_unless_named_as_trace(path):
            data = documents.read_bytes(path)
            found_spans = _read_otlp(data)
            if found_spans is not None:
                self._add_spans(found_spans, path)
                return []
            rest = documents.parse(data)
            parsed = [next(rest)]
            # Spans are packed as they are parsed, but a trajectory is read as a whole.
            if not spans.has_spans(parsed[0].value):
                parsed += rest
        with shape_errors_reported("It"):
            found_spans = spans.read_documents(each.value for each in chain(parsed, rest))
        if found_spans is None:
            return _trajectories_in(parsed)
        self._add_spans(found_spans, path)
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
        is_new = store_trace(self._store, run, trace, self._tags, self._settings)
        prefix = id_prefix_of(trace)
        versions = self._store.runs_starting(prefix, _MAX_VERSIONS) if prefix else []
        others = tuple(row.id for row in versions if row.id != run)
        self.found[run] = ImportedRun(
            run, trace.format, file, is_new, others, tuple(trace.warnings)
        )


def _read_otlp(data: bytes) -> list[spans.PackedSpan] | None:
    """Returns the spans of binary OTLP or of one OTLP JSON request, and None for other JSON."""
    first = documents.first_character(data)
    if not first:
        raise _NotATrace("It is empty.")
    may_be_json = first in "{["
    try:
        with shape_errors_reported("It"):
            found = spans.read_protobuf(data)
    except Error:
        # Protobuf can start with a line feed and a bracket, and so can JSON.
        if not may_be_json:
            raise
        found = None
    if found is not None:
        return found
    if not may_be_json:
        raise Error("It is neither JSON nor OTLP protobuf, judging by its first bytes.", _FORMATS)
    return spans.read_request(data)


def _trajectories_in(found: list[documents.Document]) -> list[Trace]:
    try:
        with shape_errors_reported("It"):
            traces = trajectories.read_documents([each.value for each in found])
    except MalformedFile as error:
        place = f"Line {found[error.document].line:,}: " if len(found) > 1 else ""
        raise Error(place + error.message, error.hint) from None
    if traces is None:
        raise _NotATrace(f"It is JSON in no known format: {_shape(found[0].value)}.", _FORMATS)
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
