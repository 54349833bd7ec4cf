"""Export, and copying to another store."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Self

from runback.core.errors import Error
from runback.core.records import Run
from runback.journal.reading import Reading
from runback.store import open_store

if TYPE_CHECKING:
    from runback.interop.copying import CopyReport
    from runback.interop.exporting import Export


class Exporting(Reading):
    def export(
        self,
        runs: Run | str | Iterable[Run | str],
        file: str | os.PathLike[str] | None = None,
        *,
        format: str | None = None,
        endpoint: str | None = None,
        content: bool = False,
        files: bool = False,
    ) -> Export:
        """Writes a `bundle`; or `records`, the default for a `.jsonl` file; or `otlp` spans, which
        can also go to a collector's `endpoint`. A bundle always has the content, and with `files`
        the workspace's snapshots, which are not redacted. The others have it only if asked."""
        from runback.interop import exporting

        path = None if file is None else Path(file).expanduser()
        if path and not format and path.suffix.lower() in (".html", ".htm"):
            raise Error("Only the command writes a page.", f"Use: runback export RUN -o {path}")
        format = exporting.format_of(format, path, endpoint)
        found = self._find_all(runs)
        if not found:
            raise Error("There is no run to export.", "Name one, or list them: runback runs")
        if files and format != "bundle":
            raise Error("Only a bundle holds files.", "Leave --files out.")
        if path and format == "bundle":
            return exporting.to_bundle(self._store, found, path, with_files=files)
        if path and format == "receipts":
            return exporting.to_receipts(self._store, found, path, content=content)
        return exporting.to_spans(self._store, found, path, endpoint, content=content)

    def copy(
        self,
        runs: Run | str | Iterable[Run | str],
        to: Self | str | os.PathLike[str],
        *,
        stay: bool = False,
    ) -> CopyReport:
        """Copies runs, with their files, to another store, where they go on from now on. With
        `stay` they go on here. In the other place a run can be read, replayed and forked."""
        from runback.interop.copying import copy

        if not (found := [run.id for run in self._find_all(runs)]):
            raise Error("There is no run to copy.", "Name one, or list them: runback runs")
        if not to:
            raise Error("No store is named to copy to.", "Give --to a folder or a URL.")
        target = to._store if isinstance(to, Reading) else open_store(to)
        return copy(self._store, target, found, stay=stay)
