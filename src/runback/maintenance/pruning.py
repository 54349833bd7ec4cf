"""Retention and erasure: which runs come to which stage, and what stands in the way."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import msgspec

from runback.core.log.retention import CONTENT, ERASED, STAGES, has_acted, stage_due
from runback.core.reports import Reportable
from runback.core.settings import Retention
from runback.experiments.plans import forget
from runback.maintenance.fork_trees import ForkTree, descendants, families
from runback.maintenance.sweeping import sweep
from runback.runtime.base.clock import now
from runback.store import Store, maintenance
from runback.store.database import Conflict, Damaged
from runback.store.leases import is_held
from runback.store.reader import load
from runback.store.sql import RunRow

_TRIES = 3


class Pruned(msgspec.Struct, frozen=True):
    run: str
    kept: str
    """`hashes` or `metadata`; `erased`; or `nothing`, of a damaged run."""
    shared_with: tuple[str, ...] = ()
    """The forks that remain whole, and so still hold what they share with it."""


class Spared(msgspec.Struct, frozen=True):
    run: str
    reason: str


class Prune(Reportable, frozen=True):
    """The report of a prune."""

    dry_run: bool
    pruned: tuple[Pruned, ...]
    spared: tuple[Spared, ...]
    """Those that were due, and are left as they are."""
    freed_bytes: int | None = None
    unfinished: tuple[str, ...] = ()
    """Why something that was to go may still be on the disk."""


def prune(store: Store, rules: Retention, erase: Collection[str], *, dry_run: bool) -> Prune:
    pruner = _Pruner(store, rules, erase, dry_run)
    before = store.database.size()
    for family in families(store.runs({})):
        pruner.see_to(family)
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
    def __init__(self, store: Store, rules: Retention, erase: Collection[str], dry: bool) -> None:
        self._store, self._rules, self._erase, self._is_dry = store, rules, erase, dry
        self.pruned: list[Pruned] = []
        self.spared: list[Spared] = []
        self.expired: set[bytes] = set()

    def see_to(self, family: Sequence[RunRow]) -> None:
        for _ in range(_TRIES):
            try:
                return self._prune(family)
            except Conflict:
                again = families(self._store.runs({}))
                family = next((rows for rows in again if rows[0].id == family[0].id), [])
            except Damaged:
                return self._give_up(family)
        self.spared += [Spared(row.id, "it is in use") for row in family if self._may_be_due(row)]
        return None

    def _prune(self, family: Sequence[RunRow]) -> None:
        stages, spared = {row.id: row.stage for row in family}, []
        for row in filter(self._may_be_due, family):
            if (stage := self._stage_due(row)) <= row.stage:
                continue
            if reason := self._reason_to_spare(row, family):
                spared.append(Spared(row.id, reason))
            else:
                stages[row.id] = stage
        moving = [row.id for row in family if stages[row.id] != row.stage]
        if moving and not self._is_dry:
            loaded = ForkTree(self._store, family, stages)
            rewrites = list(loaded.rewrites(now()))
            held = [ref for each in rewrites for ref in loaded.holdings(each.seen.id)]
            maintenance.rewrite(self._store, rewrites, family)
            self.expired.update(ref.digest for ref in held)
        self.spared += spared
        for run in moving:
            whole = (fork.id for fork in descendants(family, run) if stages[fork.id] == CONTENT)
            self.pruned.append(Pruned(run, STAGES[stages[run]], tuple(whole)))

    def _give_up(self, family: Sequence[RunRow]) -> None:
        """What cannot be read cannot be rewritten, but a family can go as one."""
        is_free = not any(self._reason_to_spare(row, family) for row in family)
        if is_free and all(row.id in self._erase for row in family):
            for row in reversed(family):
                if not self._is_dry:
                    maintenance.delete(self._store, row)
                self.pruned.append(Pruned(row.id, "nothing"))
            return
        reason = f"there is damage in or around it, so erase {family[0].id} with --forks"
        self.spared += [Spared(row.id, reason) for row in family if self._may_be_due(row)]

    def _may_be_due(self, row: RunRow) -> bool:
        """Without reading the run."""
        age = now() - (row.ended or row.started)
        stages = (stage_due(self._rules, age, has_acted=acted) for acted in (False, True))
        return row.id in self._erase or max(stages) > row.stage

    def _stage_due(self, row: RunRow) -> int:
        if row.id in self._erase:
            return ERASED
        recording = load(self._store, row.id)
        age = now() - max(row.started, row.ended or 0, recording.timeline.latest)
        return stage_due(self._rules, age, has_acted=has_acted(recording))

    def _reason_to_spare(self, row: RunRow, family: Sequence[RunRow]) -> str | None:
        if is_held(row):
            return "it is running"
        if row.pinned:
            return "it is pinned"
        if row.status in ("waiting", "paused") and not (row.id in self._erase or row.home):
            return f"it is {row.status}"
        # A fork that is going may yet be served any of its ancestors' answers.
        going = next(filter(is_held, descendants(family, row.id)), None)
        return f"its fork {going.id} is running" if going else None


def to_erase(store: Store, runs: Sequence[str], *, with_forks: bool) -> set[str]:
    if not with_forks:
        return set(runs)
    rows = sorted(store.runs({}), key=lambda row: row.key)
    return {*runs, *(fork.id for run in runs for fork in descendants(rows, run))}
