"""Retention and erasure: decides which stage each run is due for, and reports what prevents
that."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import msgspec

from runback.core.log.retention import CONTENT, ERASED, STAGES, has_acted, stage_due
from runback.core.reports import Reportable
from runback.core.settings import Retention
from runback.experiments.plans import forget
from runback.maintenance.fork_trees import ForkTree, descendants, group_by_tree
from runback.maintenance.sweeping import sweep
from runback.runtime.base.clock import now
from runback.store import Store, maintenance
from runback.store.database import Conflict, Damaged
from runback.store.leases import is_held
from runback.store.reader import load
from runback.store.sql import RunRow

_TRIES = 3


class Pruned(msgspec.Struct, frozen=True):
    """A run that was pruned, or in a dry run would be."""

    run: str
    kept: str
    """`hashes`, `metadata` or `erased`; or `nothing`, for a damaged run that was deleted."""
    shared_with: tuple[str, ...] = ()
    """The forks that remain whole, and so still hold what they share with it."""


class Spared(msgspec.Struct, frozen=True):
    """A run that was due to be pruned, and was left as it is."""

    run: str
    reason: str


class Prune(Reportable, frozen=True):
    """The report of a prune."""

    dry_run: bool
    pruned: tuple[Pruned, ...]
    spared: tuple[Spared, ...]
    """The runs that were due, and were left as they are."""
    freed_bytes: int | None = None
    unfinished: tuple[str, ...] = ()
    """Why something that was to be deleted may still be on the disk."""


def prune(store: Store, rules: Retention, erase: Collection[str], *, dry_run: bool) -> Prune:
    pruner = _Pruner(store, rules, erase, dry_run)
    before = store.database.size()
    for tree in group_by_tree(store.runs({})):
        pruner.prune_tree(tree)
    report = Prune(dry_run, tuple(pruner.pruned), tuple(pruner.spared))
    unfinished = [
        f"Run {s.run} was not erased: {s.reason}." for s in report.spared if s.run in erase
    ]
    if dry_run or not before:
        return msgspec.structs.replace(report, unfinished=tuple(unfinished))
    forget(store, {row.id for row in store.runs({}) if row.stage == CONTENT})
    if obstacle := sweep(store, pruner.expired):
        unfinished.append(f"Files and large values were left: {obstacle}.")
    if obstacle := store.database.compact(is_erasure=bool(erase)):
        unfinished.append(f"Old pages were left: {obstacle}.")
    freed = max(before - store.database.size(), 0)
    return msgspec.structs.replace(report, freed_bytes=freed, unfinished=tuple(unfinished))


class _Pruner:
    def __init__(
        self, store: Store, rules: Retention, erase: Collection[str], dry_run: bool
    ) -> None:
        self._store = store
        self._rules = rules
        self._erase = erase
        self._is_dry = dry_run
        self.pruned: list[Pruned] = []
        self.spared: list[Spared] = []
        self.expired: set[bytes] = set()

    def prune_tree(self, tree: Sequence[RunRow]) -> None:
        for _ in range(_TRIES):
            try:
                self._try_to_prune(tree)
                return
            except Damaged:
                self._handle_damaged(tree)
                return
            except Conflict:
                # Another process changed the tree, so it has to be read again.
                trees = {rows[0].id: rows for rows in group_by_tree(self._store.runs({}))}
                tree = trees.get(tree[0].id, [])
        self.spared += [Spared(row.id, "it is in use") for row in tree if self._may_be_due(row)]

    def _try_to_prune(self, tree: Sequence[RunRow]) -> None:
        stages = {row.id: row.stage for row in tree}
        spared = []
        for row in filter(self._may_be_due, tree):
            stage = self._stage_due(row)
            if stage <= row.stage:
                continue
            if reason := self._reason_to_spare(row, tree):
                spared.append(Spared(row.id, reason))
            else:
                stages[row.id] = stage
        advancing = [row.id for row in tree if stages[row.id] != row.stage]
        if advancing and not self._is_dry:
            loaded = ForkTree(self._store, tree, stages)
            rewrites = list(loaded.rewrites(now()))
            held = [ref for each in rewrites for ref in loaded.values_held(each.seen.id)]
            maintenance.rewrite(self._store, rewrites, tree)
            self.expired.update(ref.digest for ref in held)
        self.spared += spared
        for run in advancing:
            unpruned_forks = (
                fork.id for fork in descendants(tree, run) if stages[fork.id] == CONTENT
            )
            self.pruned.append(Pruned(run, STAGES[stages[run]], tuple(unpruned_forks)))

    def _handle_damaged(self, tree: Sequence[RunRow]) -> None:
        """Deletes a damaged tree if all of it is to be erased. A run that cannot be read cannot be
        rewritten, so otherwise the tree is spared."""
        is_free = not any(self._reason_to_spare(row, tree) for row in tree)
        if is_free and all(row.id in self._erase for row in tree):
            for row in reversed(tree):
                if not self._is_dry:
                    maintenance.delete(self._store, row)
                self.pruned.append(Pruned(row.id, "nothing"))
            return
        reason = f"it or a related fork is damaged, so erase {tree[0].id} with `forks=True`"
        self.spared += [Spared(row.id, reason) for row in tree if self._may_be_due(row)]

    def _may_be_due(self, row: RunRow) -> bool:
        """Rules a run out from its row alone, without loading the run."""
        age = now() - (row.ended or row.started)
        stages = (stage_due(self._rules, age, has_acted=acted) for acted in (False, True))
        return row.id in self._erase or max(stages) > row.stage

    def _stage_due(self, row: RunRow) -> int:
        if row.id in self._erase:
            return ERASED
        recording = load(self._store, row.id)
        age = now() - max(row.started, row.ended or 0, recording.timeline.latest)
        return stage_due(self._rules, age, has_acted=has_acted(recording))

    def _reason_to_spare(self, row: RunRow, tree: Sequence[RunRow]) -> str | None:
        if is_held(row):
            return "it is running"
        if row.pinned:
            return "it is pinned"
        if row.status in ("waiting", "paused") and not (row.id in self._erase or row.home):
            return f"it is {row.status}"
        # An active fork may still replay any recorded result of its ancestors.
        for fork in descendants(tree, row.id):
            if is_held(fork):
                return f"its fork {fork.id} is running"
        return None


def to_erase(store: Store, runs: Sequence[str], *, with_forks: bool) -> set[str]:
    """Returns the ids of these runs, and if asked, those of their descendants."""
    if not with_forks:
        return set(runs)
    rows = sorted(store.runs({}), key=lambda row: row.key)
    return {*runs, *(fork.id for run in runs for fork in descendants(rows, run))}
