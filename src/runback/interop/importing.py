"""Imports files and folders: finds each file's format, and reports what became of it."""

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
from runback.interop.identity import family_of, id_of
from runback.interop.refusing import blaming
from runback.interop.storing import store_trace
from runback.interop.traces import Trace
from runback.interop.trajectories import Malformed
from runback.store import Store

Progress = Callable[[int, int, str], object]
"""Gets how many files or traces are done, how many there are, and which of the two they are."""

MAX_STEPS = 200_000

_TRACE_SUFFIXES = {".json", ".jsonl", ".ndjson", ".pb", ".binpb", ".otlp"}
_FORMATS = "The formats are listed by: runback import --help"
_MAX_KEYS = 6


class ImportedRun(msgspec.Struct, frozen=True):
    id: str
    format: str
    file: str | None
    """None for spans, which may come from several files."""
    is_new: bool
    other_versions: tuple[str, ...] = ()
    """Runs with the same id in their source and other content, as when a trace has grown."""
    warnings: tuple[str, ...] = ()


class LeftOut(msgspec.Struct, frozen=True):
    """A file that was not imported, or one of whose traces was not."""

    file: str
    reason: str
    hint: str = ""


class Import(msgspec.Struct, frozen=True):
    """The report of an import."""

    found: tuple[ImportedRun, ...]
    skipped: tuple[LeftOut, ...]
    """Files in a folder that are no traces."""
    refused: tuple[LeftOut, ...]

    @property
    def runs(self) -> list[str]:
        """The id of every run in the files, new or not."""
        return [run.id for run in self.found]

    @property
    def added(self) -> list[str]:
        return [run.id for run in self.found if run.is_new]

    def to_json(self) -> dict[str, Any]:
        return {"runs": self.runs, "added": self.added, **msgspec.to_builtins(self)}


@stored_as("runback.exchange.importing:_NoTrace")
class _NoTrace(Error):
    """In a folder, such a file is passed over."""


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
        importer.take(path, is_named=is_named)
    importer.finish(progress)
    return Import(tuple(importer.found.values()), (*importer.skipped,), (*importer.refused,))


class _Importer:
    def __init__(self, store: Store, tags: Mapping[str, str], settings: Settings) -> None:
        self._store, self._tags, self._settings = store, tags, settings
        self._spans: list[spans.Packed] = []
        self._span_files: list[str] = []
        self.found: dict[str, ImportedRun] = {}
        self.skipped: list[LeftOut] = []
        self.refused: list[LeftOut] = []

    def files_in(self, path: Path) -> Iterator[tuple[Path, bool]]:
        """Each file, and whether the user named it. Hidden folders and links to folders are not
        entered."""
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
                    self.skipped.append(LeftOut(str(file), "It is hidden, or no ordinary file."))
                else:
                    yield file, False

    def take(self, path: Path, *, is_named: bool) -> None:
        """A store that fails is no fault of the file's, and ends the import."""
        try:
            traces = [] if self._took_bundle(path) else self._read(path)
        except Error as error:
            is_skipped = isinstance(error, _NoTrace | bundles.NoBundle) and not is_named
            left_out = self.skipped if is_skipped else self.refused
            left_out.append(LeftOut(str(path), error.message, "" if is_skipped else error.hint))
            return
        for trace in traces:
            self._keep(trace, str(path))

    def finish(self, progress: Progress) -> None:
        """A trace's spans can be spread over files, so they are put together last."""
        total = len({span.bare.trace_id for span in self._spans})
        for done, trace in enumerate(self._assembled()):
            progress(done, total, "traces")
            self._keep(trace, self._span_files[0] if len(self._span_files) == 1 else None)

    def _assembled(self) -> Iterator[Trace]:
        try:
            yield from spans.assemble(self._spans)
        except Error as error:
            self.refused += [LeftOut(file, error.message, error.hint) for file in self._span_files]

    def _read(self, path: Path) -> list[Trace]:
        with _skipping_unless_named_as_trace(path):
            data = documents.read_bytes(path)
            first = documents.first_character(data)
            if not first:
                raise _NoTrace("It is empty.")
            # A protobuf message can start with a line feed and a bracket.
            may_be_json = first in "{["
            may_be_protobuf = data.startswith(b"\n") or not may_be_json
            if may_be_protobuf and self._took_protobuf(data, path, may_be_json=may_be_json):
                return []
            if not may_be_json:
                raise Error(
                    "It is neither JSON nor OTLP protobuf, from its first byte on.", _FORMATS
                )
            if self._took(spans.read_request(data), path):
                return []
            rest = documents.parse(data)
            found = [next(rest)]
            # Spans are packed as they come, and other formats are read as a whole.
            if not spans.holds(found[0].value):
                found += rest
        with blaming("It"):
            if self._took(spans.read_documents(each.value for each in chain(found, rest)), path):
                return []
        return _trajectories_in(found)

    def _took_bundle(self, path: Path) -> bool:
        if not bundles.is_zip(path):
            return False
        if self._tags:
            raise Error("The runs in a bundle keep their own tags.", "Import it without --tag.")
        for run, is_new in bundles.restore(self._store, path):
            self.found.setdefault(run, ImportedRun(run, "bundle", str(path), is_new))
        return True

    def _took_protobuf(self, data: bytes, path: Path, *, may_be_json: bool) -> bool:
        try:
            with blaming("It"):
                return self._took(spans.read_protobuf(data), path)
        except Error:
            if may_be_json:
                return False
            raise

    def _took(self, found: list[spans.Packed] | None, path: Path) -> bool:
        if found == []:
            raise _NoTrace("It holds no spans.")
        if found:
            self._spans += found
            self._span_files.append(str(path))
        return bool(found)

    def _keep(self, trace: Trace, file: str | None) -> None:
        run, family = id_of(trace), family_of(trace)
        if run in self.found:
            return
        if len(trace.steps) > MAX_STEPS:
            reason = f"A trace has {len(trace.steps):,} steps, and the limit is {MAX_STEPS:,}."
            self.refused.append(LeftOut(file or f"trace {trace.source_id}", reason))
            return
        is_new = self._store.run(run) is None and store_trace(
            self._store, run, trace, self._tags, self._settings
        )
        versions = self._store.runs_starting(family, 10) if family else []
        others = tuple(row.id for row in versions if row.id != run)
        self.found[run] = ImportedRun(run, trace.format, file, is_new, others, (*trace.warnings,))


def _trajectories_in(found: list[documents.Document]) -> list[Trace]:
    try:
        with blaming("It"):
            traces = trajectories.read_documents([each.value for each in found])
    except Malformed as error:
        place = f"Line {found[error.document].line:,}: " if len(found) > 1 else ""
        raise Error(place + error.message, error.hint) from None
    if traces is None:
        raise _NoTrace(f"It is JSON in no known format: {_shape(found[0].value)}.", _FORMATS)
    return traces


@contextmanager
def _skipping_unless_named_as_trace(path: Path) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if _TRACE_SUFFIXES.isdisjoint(suffix.lower() for suffix in path.suffixes):
            raise _NoTrace(error.message, error.hint) from None
        raise


def _shape(value: Any) -> str:
    if isinstance(value, dict) and value:
        keys = ", ".join(key[:40] for key in list(value)[:_MAX_KEYS])
        return f"an object with the keys {keys}{', ...' * (len(value) > _MAX_KEYS)}"
    if isinstance(value, list) and value:
        return f"a list that starts with {_shape(value[0])}"
    return "an empty object or list" if isinstance(value, dict | list) else "a plain value"
