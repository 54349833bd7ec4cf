"""Retention, erasure and checking."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from runback.core.errors import Error
from runback.core.log.retention import ERASED
from runback.core.records import Run
from runback.core.settings import Retention
from runback.core.settings_file import check_retention
from runback.journal.reading import Reading
from runback.runtime.base.configuration import find_settings
from runback.store import maintenance

if TYPE_CHECKING:
    from runback.maintenance.checking import Check
    from runback.maintenance.pruning import Prune


class Keeping(Reading):
    def prune(
        self, *, content: str | None = None, hashes: str | None = None, dry_run: bool = False
    ) -> Prune:
        """Removes what has been kept for long enough. `content` and `hashes` are spans of time,
        such as "30d", in place of those in `[retention]`; `[retention.effects]` still holds."""
        from runback.maintenance.pruning import prune

        rules = find_settings(os.getcwd()).retention
        check_retention(Retention(content, hashes), lambda key, _: f"`{key}`")
        rules = Retention(content or rules.content, hashes or rules.hashes, rules.effects)
        return prune(self._store, rules, (), dry_run=dry_run)

    def erase(
        self,
        runs: Run | str | Iterable[Run | str] = (),
        *,
        tags: Mapping[str, str] | None = None,
        forks: bool = False,
        dry_run: bool = False,
    ) -> Prune:
        """Takes the content, hashes and tags of these runs, and of those that have all the `tags`,
        off the disk now. A fork keeps what it shares, unless `forks` has it erased too."""
        from runback.maintenance.pruning import prune, to_erase

        named, tagged = self._find_all(runs), self.runs(tags=tags) if tags else []
        if not (named or tagged):
            what = "No run has those tags." if tags else "No run is named."
            hint = "List the runs with: runback runs"
            if erased := next((row for row in self._store.runs({}) if row.stage == ERASED), None):
                hint += (
                    "\nAn erased run has no tags. If an erasure was left unfinished, finish it "
                    f"with: runback prune --erase {shlex.quote(erased.id)}"
                )
            raise Error(f"{what} Nothing was erased.", hint)
        chosen = to_erase(self._store, [run.id for run in (*named, *tagged)], with_forks=forks)
        return prune(self._store, Retention(), chosen, dry_run=dry_run)

    def pin(self, run: Run | str) -> Run:
        """Keeps the run from being pruned or erased."""
        maintenance.pin(self._store, (found := self._find(run)).id, is_pinned=True)
        return self._find(found)

    def unpin(self, run: Run | str) -> Run:
        """Lets it be pruned or erased again."""
        maintenance.pin(self._store, (found := self._find(run)).id, is_pinned=False)
        return self._find(found)

    def check(self, *, progress: Callable[[int, int], object] | None = None) -> Check:
        """Verifies the whole store, and changes nothing. `progress` gets how many runs are done,
        and how many there are."""
        from runback.maintenance.checking import check

        return check(self._store, progress or max)
