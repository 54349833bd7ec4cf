"""Verifies chains, hashes and references, and says what is damaged and what is still usable."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from runback.core.errors import Error
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.values.hashing import Ref
from runback.maintenance.references import snapshots_of, values_of
from runback.store import Store, maintenance
from runback.store.database import Damaged
from runback.store.objects import Objects, is_sound
from runback.store.packs import refs_of
from runback.store.reader import load_stored
from runback.store.sql import RunRow, RunSource
from runback.workspace import ReachableObjects

_PARTS = ("asked", "input", "output", "error", "printed", "edits", "schema")


class Damage(msgspec.Struct, frozen=True):
    run: str | None
    """None for what belongs to no one run."""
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
        rows, tags = store.runs({}), maintenance.tags_by_run(store)
        checker.altered = {
            d for d, data, ok in maintenance.blobs(store) if not (ok and is_sound(d, data))
        }
        for done, row in enumerate(rows):
            progress(done, len(rows))
            damage += checker.of_run(row) or _of_rows(store, row, tags.get(row.key, {}))
            if loss := store.lost_tail(row):
                damage.append(Damage(row.id, loss, "its earlier steps, but it cannot go on"))
        if lost := maintenance.lost_runs(store) or store.lost_runs():
            damage.append(Damage(None, f"{lost} of its runs are missing from its list", "the rest"))
    except Damaged as problem:
        damage.append(Damage(None, problem.what, "nothing is known to be"))
        return Check(len(rows), checker.entries, checker.values, tuple(damage), ())
    if spare := checker.altered - checker.reached:
        what = f"{len(spare)} of its blobs, which no run can reach, have been altered"
        damage.append(Damage(None, what, "the runs not named here"))
    intact = tuple(row.id for row in rows if all(each.run != row.id for each in damage))
    return Check(len(rows), checker.entries, checker.values, tuple(damage), intact)


def _of_rows(store: Store, row: RunRow, tags: dict[str, str]) -> list[Damage]:
    """What can be wrong although every value still comes out right."""
    try:
        places, steps = (
            maintenance.altered_contents(store, row.key),
            maintenance.altered_spools(store, row.key),
        )
    except Damaged as problem:
        return [Damage(row.id, problem.what, "all of its steps")]
    found = [
        *(f"the stored form of entry {place + 1} has been altered" for place in places),
        *(f"what step {step} had streamed has been altered" for step in steps),
        *["the index of tags misdescribes it"] * (tags != row.tags and store.run(row.id) == row),
    ]
    return [Damage(row.id, what, "all of its steps") for what in found]


class RunChecker:
    def __init__(self, source: RunSource) -> None:
        self._source, self._objects = source, Objects(source, keeps=False)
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
        recording, refs = stored.recording, {r.digest: r for r in values_of(stored.recording)}
        self.entries += recording.length
        self.values += len(refs)
        self.reached.update(refs)
        bad = {d for d, ref in refs.items() if d in self.altered or not _reads(stored.read, ref)}
        return [*_of_values(recording, bad), *self._of_files(recording), *_of_index(row, recording)]

    def _of_files(self, recording: Recording) -> Iterator[Damage]:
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


def _reads(read: Callable[[Ref], bytes], ref: Ref) -> bool:
    try:
        read(ref)
    except Error:
        return False
    return True


def _of_values(recording: Recording, bad: set[bytes]) -> Iterator[Damage]:
    if not bad:
        return
    hit = [step for step in recording.every_step if _parts(step, bad)]
    others = (entry for entry in recording.entries if not isinstance(entry, StepRecord))
    names = [f"the {' and '.join(_parts(step, bad))} of step {step.number}" for step in hit[:3]]
    names += [f"{len(hit) - 3} more steps"] * (len(hit) > 3)
    names += dict.fromkeys(
        f"its {type(entry).__name__.lower()}"
        for entry in others
        if any(ref.digest in bad for ref in refs_of(entry))
    )
    where = ", ".join(names) or "an earlier request"
    sound = len(recording.every_step) - len(hit)
    yield Damage(
        recording.id,
        f"a value is missing or does not match its hash: {where}",
        f"its receipts, and the content of {sound} of its {sound + len(hit)} steps",
        tuple(step.number for step in hit),
    )


def _parts(step: StepRecord, bad: set[bytes]) -> list[str]:
    return [part for part in _PARTS if (ref := getattr(step, part)) and ref.digest in bad]


def _of_index(row: RunRow, recording: Recording) -> Iterator[Damage]:
    opening, closing = recording.opening, recording.closing
    told = opening.name, opening.started, opening.tags, opening.branch and opening.branch.run
    is_right = told == (row.name, row.started, row.tags, row.parent)
    if closing and row.status != "running" and not recording.timeline.rewind:
        is_right = is_right and (closing.status, closing.ended) == (row.status, row.ended)
    # A run that was pruned while it was being checked is no damage.
    if not is_right and row.stage == (recording.pruning.stage if recording.pruning else 0):
        yield Damage(row.id, "the list of runs misdescribes it", "all of its steps")
