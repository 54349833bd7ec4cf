"""The methods of `Journal` that move runs into a store and out of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Unpack

from runback.core.records import Run
from runback.journal.methods.base import FilePath, JournalBase
from runback.query import selection
from runback.query.selection import FilterOptions
from runback.runtime.base.labels import checked_tags

if TYPE_CHECKING:
    from runback.interop.collector import CollectedRun, Collector
    from runback.interop.copying import CopyReport
    from runback.interop.exporting import Export
    from runback.interop.importing import Import, Progress


class TransferMethods(JournalBase):
    """Imports, collects, exports and copies runs."""

    def import_(
        self,
        paths: FilePath | Iterable[FilePath],
        *,
        tags: Mapping[str, str] | None = None,
        progress: Progress | None = None,
    ) -> Import:
        """Imports bundles, and traces that other tools recorded, as runs.

        Args:
            paths: Files or folders. The format of each file is detected.
            tags: Tags for each new run.
            progress: Called with the number done, the total, and `"files"` or `"traces"`.

        Returns:
            The report. A bad file is listed in `refused`, and does not stop the others.

        Raises:
            Error: None of the files holds a run.
        """
        from runback.journal import transfer

        return transfer.import_traces(self._store, paths, checked_tags(tags), progress)

    def collect(
        self,
        *,
        port: int = 4318,
        tags: Mapping[str, str] | None = None,
        on_run: Callable[[CollectedRun], object] | None = None,
        on_problem: Callable[[str], object] | None = None,
    ) -> Collector:
        """Starts to receive OTLP over HTTP on loopback, and to store each trace as a run.

        Args:
            port: The port, or 0 for a free one.
            tags: Tags for each run.
            on_run: Called, in another thread, each time that a run is stored or has grown.
            on_problem: Called with the reason for a refusal. The default logs a warning.

        Returns:
            The collector, which serves at its `endpoint` until it is closed.

        Raises:
            Error: The port is taken, or the store cannot be written.
        """
        from runback.journal import transfer

        return transfer.collect(self._store, port, checked_tags(tags), on_run, on_problem)

    def export(
        self,
        runs: Run | str | Iterable[Run | str],
        file: FilePath | None = None,
        *,
        format: str | None = None,
        endpoint: str | None = None,
        content: bool = False,
        files: bool = False,
        **conditions: Unpack[FilterOptions],
    ) -> Export:
        """Writes runs to a file, or sends them to an OpenTelemetry collector.

        Args:
            runs: One run or several.
            file: The file to write.
            format: `"bundle"`, `"receipts"` or `"otlp"`. The default is `"receipts"` for a
                `.jsonl` file, `"otlp"` for an endpoint, and otherwise `"bundle"`.
            endpoint: The URL of an OTLP/HTTP collector, instead of a file.
            content: Include inputs and outputs in receipts or spans. A bundle always has them.
            files: Include the workspace's snapshots in a bundle. They are not redacted.
            **conditions: Also export the runs that these select, as for `runs`.

        Returns:
            What was exported, and where to.

        Raises:
            Error: The options do not fit the format, or the destination cannot be written.
        """
        from runback.journal import transfer

        selected = selection.list_if_filtered(self._store, selection.filter_of(conditions))
        found = self._find_all([*self._find_all(runs), *selected])
        return transfer.export_runs(
            self._store, found, file, format=format, endpoint=endpoint, content=content, files=files
        )

    def copy(
        self,
        runs: Run | str | Iterable[Run | str],
        to: JournalBase | FilePath,
        *,
        stay: bool = False,
    ) -> CopyReport:
        """Copies runs, with their files, to another store.

        A run can be resumed or rolled back in only one store, which becomes the other store. In
        both, it can be read, replayed and forked.

        Args:
            runs: One run or several.
            to: The other store: a `Journal`, a folder or a URL.
            stay: Keep this store as the one where the runs can be resumed or rolled back.

        Returns:
            The copied runs, each with the store in which it can be resumed.

        Raises:
            Error: No run is named, or the runs cannot be stored there.
        """
        from runback.journal import transfer

        target = to._store if isinstance(to, JournalBase) else to
        return transfer.copy_runs(self._store, self._find_all(runs), target, stay=stay)
