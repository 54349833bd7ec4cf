"""Exports runs as a bundle, as receipts or as OpenTelemetry spans."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from runback.core.errors import Error
from runback.core.records import Run
from runback.core.reports import Reportable
from runback.interop import bundles
from runback.interop.atomic_write import atomic_write
from runback.query.description import describe_step
from runback.query.files import WorkspaceFiles
from runback.store import Store
from runback.store.reader import load

FORMATS = ("bundle", "receipts", "otlp")

_CONTENT = (
    "asked",
    "input",
    "output",
    "error",
    "schema",
    "printed",
    "edited",
    "partial_output",
    "settings",
    "reply",
)


class Export(Reportable, frozen=True):
    """The report of an export.

    Attributes:
        format: `bundle`, `receipts` or `otlp`.
        to: The file or the collector's endpoint.
        runs: The ids of the exported runs. A bundle includes the ancestors of its forks.
        has_content: Whether the inputs and outputs of the steps were exported.
        files_left_out: The runs in a bundle whose workspace snapshots were left out.
    """

    format: str
    to: str
    runs: tuple[str, ...]
    has_content: bool
    files_left_out: tuple[str, ...] = ()


def format_of(format: str | None, file: Path | None, endpoint: str | None) -> str:
    """Checks the requested format against the destination, or chooses a format for it."""
    if (file is None) == (endpoint is None):
        raise Error(
            "An export needs exactly one destination.",
            "Give `file=FILE`, or for spans, `endpoint=URL`.",
        )
    format = (format or _default_format(file)).lower()
    if format not in FORMATS:
        raise Error(f"{format!r} is not a format.", f"Use one of: {', '.join(FORMATS)}.")
    if endpoint and format != "otlp":
        raise Error(f"A collector takes spans, not {format}.", "Give `file=FILE` instead.")
    return format


def _default_format(file: Path | None) -> str:
    if file is None:
        return "otlp"
    return "receipts" if file.suffix.lower() in (".jsonl", ".ndjson") else "bundle"


def to_bundle(store: Store, runs: Sequence[Run], file: Path, *, with_files: bool) -> Export:
    with replacing(file, store) as output:
        held = bundles.write(store, [run.id for run in runs], output, with_files=with_files)
    left_out = () if with_files else tuple(run for run in held if load(store, run).workspace)
    return Export("bundle", str(file), tuple(held), True, left_out)


def to_receipts(store: Store, runs: Sequence[Run], file: Path, *, content: bool) -> Export:
    with replacing(file, store) as output:
        for run in runs:
            files = WorkspaceFiles(run._recording, store)
            for step in run.steps:
                described = describe_step(step, files)
                record = {k: v for k, v in described.items() if content or k not in _CONTENT}
                output.write(json.dumps(record).encode() + b"\n")
    return Export("receipts", str(file), tuple(run.id for run in runs), content)


def to_spans(
    store: Store, runs: Sequence[Run], file: Path | None, endpoint: str | None, *, content: bool
) -> Export:
    from runback.interop.otel import export_spans

    if file:
        _require_outside(file, store)
    export_spans([run._recording for run in runs], file=file, endpoint=endpoint, content=content)
    return Export("otlp", str(file or endpoint), tuple(run.id for run in runs), content)


def _require_outside(file: Path, store: Store) -> None:
    if file.resolve().parent == Path(store.place).resolve() and file.name.startswith("journal.db"):
        raise Error(f"{file} is the store itself.", "Choose another file.")


@contextmanager
def replacing(file: Path, store: Store) -> Iterator[IO[bytes]]:
    """Writes a file atomically, and refuses to overwrite the store's database."""
    _require_outside(file, store)
    with atomic_write(file) as output:
        yield output
