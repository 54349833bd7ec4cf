"""Checks the arguments of import, export and copy, and carries them out.

The importers and exporters are slow to import, so each is loaded only when it is called.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from runback.core.errors import Error
from runback.core.records import Run
from runback.runtime.base.configuration import find_settings
from runback.store import Store, open_store

if TYPE_CHECKING:
    from runback.interop.collector import CollectedRun, Collector
    from runback.interop.copying import CopyReport
    from runback.interop.exporting import Export
    from runback.interop.importing import Import, Progress

_REASONS_SHOWN = 10


def import_traces(
    store: Store,
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    tags: dict[str, str],
    progress: Progress | None,
) -> Import:
    from runback.interop.importing import import_files

    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not all(map(os.fspath, given)):
        raise Error("A path to import is empty.", "Name a file or a folder.")
    places = [Path(os.path.expanduser(path)) for path in given]
    settings = find_settings(os.getcwd())
    report = import_files(store, places, tags, settings, progress or (lambda *_: None))
    if not report.found:
        raise _nothing_imported(report, places)
    return report


def _nothing_imported(report: Import, places: list[Path]) -> Error:
    left_out = report.refused or (*report.incomplete, *report.skipped)
    reasons = [f"{each.file}: {each.reason}" for each in left_out[:_REASONS_SHOWN]]
    if len(report.refused) == 1:
        return Error(reasons[0], left_out[0].hint)
    if len(left_out) > _REASONS_SHOWN:
        reasons.append(f"And {len(left_out) - _REASONS_SHOWN:,} more files.")
    summary = f"There is no trace to import in {', '.join(map(str, places[:3])) or 'no files'}."
    return Error("\n".join([summary, *reasons]), "See the formats with: runback import --help")


def collect(
    store: Store,
    port: int,
    tags: dict[str, str],
    on_run: Callable[[CollectedRun], object] | None,
    on_problem: Callable[[str], object] | None,
) -> Collector:
    import logging

    from runback.interop.collector import Collector

    on_problem = on_problem or logging.getLogger("runback.collector").warning
    settings = find_settings(os.getcwd())
    return Collector(store, port, tags, settings, on_run or (lambda _: None), on_problem)


def export_runs(
    store: Store,
    runs: list[Run],
    file: str | os.PathLike[str] | None,
    *,
    format: str | None,
    endpoint: str | None,
    content: bool,
    files: bool,
) -> Export:
    from runback.interop import exporting

    path = None if file is None else Path(file).expanduser()
    if path and not format and path.suffix.lower() in (".html", ".htm"):
        raise Error("Only the command writes a page.", f"Use: runback export RUN -o {path}")
    format = exporting.format_of(format, path, endpoint)
    if not runs:
        raise Error("There is no run to export.", "Name one, or list them: runback runs")
    if files and format != "bundle":
        raise Error("Only a bundle holds files.", "Leave `files=True` out.")
    if path and format == "bundle":
        return exporting.to_bundle(store, runs, path, with_files=files)
    if path and format == "receipts":
        return exporting.to_receipts(store, runs, path, content=content)
    return exporting.to_spans(store, runs, path, endpoint, content=content)


def copy_runs(
    store: Store, runs: list[Run], to: Store | str | os.PathLike[str], *, stay: bool
) -> CopyReport:
    from runback.interop.copying import copy

    if not runs:
        raise Error("There is no run to copy.", "Name one, or list them: runback runs")
    if not to:
        raise Error("No store is named to copy to.", "Give `to=` a folder or a URL.")
    target = open_store(to) if isinstance(to, str | os.PathLike) else to
    return copy(store, target, [run.id for run in runs], stay=stay)
