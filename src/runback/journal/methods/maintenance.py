"""The methods of `Journal` that remove old data and check the store."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from runback.core.records import Run
from runback.journal.methods.base import JournalBase
from runback.query import indexing
from runback.runtime.base.labels import checked_tags
from runback.store import reader

if TYPE_CHECKING:
    from runback.maintenance.checking import Check
    from runback.maintenance.pruning import Prune


class MaintenanceMethods(JournalBase):
    """Prunes, erases, pins and checks."""

    def prune(
        self, *, content: str | None = None, hashes: str | None = None, dry_run: bool = False
    ) -> Prune:
        """Removes data that is older than its retention period. This cannot be undone.

        Args:
            content: How long to keep content, such as `"30d"`, instead of `[retention]`.
                `[retention.effects]` still applies.
            hashes: How long to keep hashes, likewise.
            dry_run: Only report what would be removed.

        Returns:
            The runs that were pruned, and the runs that were spared.

        Raises:
            Error: A period is not valid.
        """
        from runback.journal import retention

        return retention.prune_expired(self._store, content, hashes, dry_run=dry_run)

    def erase(
        self,
        runs: Run | str | Iterable[Run | str] = (),
        *,
        tags: Mapping[str, str] | None = None,
        forks: bool = False,
        dry_run: bool = False,
    ) -> Prune:
        """Removes the content, hashes and tags of runs now. This cannot be undone.

        Args:
            runs: One run or several.
            tags: Also erase the runs that have all these tags.
            forks: Also erase their forks, which otherwise keep the content that they share.
            dry_run: Only report what would be removed.

        Returns:
            The runs that were erased, and the runs that were spared.

        Raises:
            Error: No run is named, and none has the tags.
        """
        from runback.journal import retention

        found = self._find_all(runs)
        if tags:
            # An erasure cannot be undone, so `1.10` does not select `1.1` as it does in a list.
            found += reader.list_runs(self._store, checked_tags(tags), None, None)
        return retention.erase(self._store, found, by_tag=bool(tags), forks=forks, dry_run=dry_run)

    def pin(self, run: Run | str) -> Run:
        """Protects a run from being pruned or erased.

        Args:
            run: The run.

        Returns:
            The pinned run.

        Raises:
            Error: There is no such run.
        """
        from runback.store import maintenance

        id = self._find(run).id
        maintenance.pin(self._store, id, is_pinned=True)
        return self._find(id)

    def unpin(self, run: Run | str) -> Run:
        """Lets a pinned run be pruned or erased again.

        Args:
            run: The run.

        Returns:
            The run, no longer pinned.

        Raises:
            Error: There is no such run.
        """
        from runback.store import maintenance

        id = self._find(run).id
        maintenance.pin(self._store, id, is_pinned=False)
        return self._find(id)

    def check(
        self, *, reindex: bool = False, progress: Callable[[int, int], object] | None = None
    ) -> Check:
        """Checks the whole store for damage, and changes no run.

        Args:
            reindex: First discard the search index, and build it again from the runs.
            progress: Called with the number of runs checked, and the total.

        Returns:
            The report. Its `ok` is false if anything is damaged.
        """
        from runback.maintenance.checking import check

        if reindex:
            indexing.rebuild(self._store)
        return check(self._store, progress or (lambda done, total: None))
