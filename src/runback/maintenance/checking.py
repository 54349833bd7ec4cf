"""Verifies chains, hashes and references, and says what is damaged and what is still usable."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from runback.core.errors import Error
from runback.core.log.entries import ContentPruned, RunEnded, RunResumed, RunStarted, StepRecord
from runback.core.log.recording import Recording
from runback.core.records import ASKED
from runback.core.values.hashing import Ref
from runback.maintenance.references import snapshots_of, values_of
from runback.store import Store, maintenance
from runback.store.database import Damaged
from runback.store.objects import Objects, is_sound
from runback.store.packs import refs_of
from runback.store.reader import load_stored
from runback.store.sql import RunRow, RunSource
from runback.workspace import ReachableObjects

_VALUE_FIELDS = ("asked", "input", "output", "error", "printed", "edits", "schema")
_ENTRY_NAMES: dict[type, str] = {
    RunStarted: "its start",
    RunEnded: "its end",
    RunResumed: "the start of a resume",
    ContentPruned: "what pruning kept",
}


class Damage(msgspec.Struct, frozen=True):
    """One finding of a check: `what` is wrong, and which parts are still `usable`."""

    run: str | None
    """None for damage that belongs to no single run."""
    what: str
    usable: str
    steps: tuple[int, ...] = ()


class Check(msgspec.Struct, frozen=True):
    """The report of a check."""

    runs: int
    entries: int
    values: int
    damage: tuple[Damage, ...]
    intact: tuple[str, ...]
    """The runs in which nothing is wrong."""

    @property
    def ok(self) -> bool:
        return not self.damage

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **msgspec.to_builtins(self)}


def check(store: Store, progress: Callable[[int, int], object]) -> Check:
    checker = RunChecker(store)
    damage: list[Damage] = []
    rows: list[RunRow] = []
    try:
        damage += [
            Damage(None, what, "the runs not named here") for what in store.database.faults()
        ]
        rows = store.runs({})
        tags = maintenance.tags_by_run(store)
        for digest, data, matches_checksum in maintenance.blobs(store):
            if not (matches_checksum and is_sound(digest, data)):
                checker.altered.add(digest)
        for done, row in enumerate(rows):
            progress(done, len(rows))
            damage += checker.of_run(row) or _check_stored_rows(store, row, tags.get(row.key, {}))
            if loss := store.lost_tail(row):
                damage.append(Damage(row.id, loss, "its earlier steps, but it cannot be resumed"))
        if lost := maintenance.lost_runs(store) or store.lost_runs():
            damage.append(Damage(None, f"{lost} of its runs are missing from its list", "the rest"))
    except Damaged as problem:
        damage.append(Damage(None, problem.what, "unknown"))
        return Check(len(rows), checker.entries, checker.values, tuple(damage), ())
    if unreachable := checker.altered - checker.reached:
        what = f"{len(unreachable)} of its blobs, which no run can reach, have been altered"
        damage.append(Damage(None, what, "the runs not named here"))
    intact = tuple(row.id for row in rows if all(each.run != row.id for each in damage))
    return Check(len(rows), checker.entries, checker.values, tuple(damage), intact)


def _check_stored_rows(store: Store, row: RunRow, tags: dict[str, str]) -> list[Damage]:
    """Finds the damage that leaves every value readable and correct."""
    try:
        places = maintenance.altered_contents(store, row.key)
        steps = maintenance.altered_spools(store, row.key)
    except Damaged as problem:
        return [Damage(row.id, problem.what, "all of its steps")]
    found = [
        *(f"the stored form of entry {place + 1} has been altered" for place in places),
        *(f"what step {step} had streamed has been altered" for step in steps),
    ]
    # A run that was pruned during the check has other tags by now, which is no damage.
    if tags != row.tags and store.run(row.id) == row:
        found.append("the index of tags does not match it")
    return [Damage(row.id, what, "all of its steps") for what in found]


class RunChecker:
    """Checks runs one at a time, and counts the entries and values that it has seen."""

    def __init__(self, source: RunSource) -> None:
        self._source = source
        self._objects = Objects(source, keeps=False)
        self.entries = self.values = 0
        self.altered: set[bytes] = set()
        """The blobs that are known not to be as they were written."""
        self.reached: set[bytes] = set()
        self._sound_files: set[bytes] = set()

    def of_run(self, row: RunRow) -> list[Damage]:
        try:
            stored = load_stored(self._source, row.id)
        except Damaged as problem:
            return [Damage(row.id, problem.what, "none of it, nor any fork made after that entry")]
        recording = stored.recording
        refs = {ref.digest: ref for ref in values_of(recording)}
        self.entries += recording.length
        self.values += len(refs)
        self.reached.update(refs)
        bad = {
            d for d, ref in refs.items() if d in self.altered or not _is_readable(stored.read, ref)
        }
        return [
            *_describe_bad_values(recording, bad),
            *self._check_files(recording),
            *_check_listing(row, recording),
        ]

    def _check_files(self, recording: Recording) -> Iterator[Damage]:
        files = ReachableObjects(self._objects)
        try:
            files.add(snapshots_of(recording))
            for digest in files.found - self._sound_files:
                if digest in self.altered:
                    raise Damaged(self._source.place, "a part of a workspace snapshot is altered")
                self._objects.read(digest, "a file in a workspace snapshot")
                self._sound_files.add(digest)
        except Damaged as problem:
            yield Damage(recording.id, problem.what, "its steps, but not all of its files")
        self.reached |= files.found


def _is_readable(read: Callable[[Ref], bytes], ref: Ref) -> bool:
    try:
        read(ref)
    except Error:
        return False
    return True


def _describe_bad_values(recording: Recording, bad: set[bytes]) -> Iterator[Damage]:
    if not bad:
        return
    damaged_steps = [step for step in recording.every_step if _bad_fields(step, bad)]
    others = (entry for entry in recording.entries if not isinstance(entry, StepRecord))
    names = [
        f"the {' and '.join(_bad_fields(step, bad))} of step {step.number}"
        for step in damaged_steps[:3]
    ]
    if len(damaged_steps) > 3:
        names.append(f"{len(damaged_steps) - 3} more steps")
    names += dict.fromkeys(
        _ENTRY_NAMES.get(type(entry), "its notes")
        for entry in others
        if any(ref.digest in bad for ref in refs_of(entry))
    )
    where = ", ".join(names) or "an earlier request"
    total = len(recording.every_step)
    intact = total - len(damaged_steps)
    yield Damage(
        recording.id,
        f"a value is missing or does not match its hash: {where}",
        f"its step records, and the content of {intact} of its {total} steps",
        tuple(step.number for step in damaged_steps),
    )


def _bad_fields(step: StepRecord, bad: set[bytes]) -> list[str]:
    return [part for part in _VALUE_FIELDS if (ref := getattr(step, part)) and ref.digest in bad]


def _check_listing(row: RunRow, recording: Recording) -> Iterator[Damage]:
    """Compares a run's row in the list of runs with its entries."""
    opening, closing = recording.opening, recording.closing
    parent = opening.branch.run if opening.branch else None
    recorded = opening.name, opening.started, opening.tags, parent
    is_right = recorded == (row.name, row.started, row.tags, row.parent)
    if closing and row.status != "running" and not recording.timeline.rollback:
        status = "ok" if row.status == ASKED else row.status
        is_right = is_right and (closing.status, closing.ended) == (status, row.ended)
    # A run that was pruned while it was being checked is no damage.
    if not is_right and row.stage == (recording.pruning.stage if recording.pruning else 0):
        yield Damage(row.id, "the list of runs does not match it", "all of its steps")
