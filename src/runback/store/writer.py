"""Appends to one run's journal. Entries can be staged while another thread commits."""

from __future__ import annotations

import threading
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from runback.core.errors import Error
from runback.core.log.entries import (
    Entry,
    RollbackMarker,
    RunEnded,
    RunResumed,
    RunStarted,
    StepRecord,
    link_after,
    pack_entry,
)
from runback.core.log.recording import Recording
from runback.core.records import PARTLY_ROLLED_BACK
from runback.core.values.hashing import Value
from runback.store.database import Conflict, Statement
from runback.store.leases import taken_over
from runback.store.packs import Packer, refs_of
from runback.store.sql import Batch, EntryRow, LeaseClaim, ListedStatus, Store


class _Attempt(NamedTuple):
    """A commit whose fate is not known yet."""

    entries: dict[object, Entry]
    link: bytes


class Writer:
    def __init__(self, store: Store, run: str, inherited: Container[bytes]) -> None:
        self._store = store
        self._run = run
        self._packer = Packer(inherited)
        self._key = 0
        self._length = 0
        self._link = b""
        self._steps: set[int] = set()
        self._pending: dict[object, Entry] = {}
        self._values: dict[bytes, Value] = {}
        self._spooled: list[tuple[int, int, bytes]] = []
        self._spooling: set[int] = set()
        self._attempt: _Attempt | None = None
        self._is_committing = False
        self._staging, self._committing = threading.RLock(), threading.RLock()

    @classmethod
    def create(
        cls,
        store: Store,
        opening: RunStarted,
        values: Iterable[Value | None],
        *,
        claim: LeaseClaim,
        parent: Recording | None = None,
        also: Sequence[Statement] = (),
    ) -> Writer:
        """`also` is written in the same transaction."""
        writer = cls(store, opening.run, parent.stored if parent else ())
        if parent and opening.branch:
            writer._steps = {s.number for s in parent.records if s.number < opening.branch.at}
        writer.add(opening, values)
        batch = writer._batch()
        try:
            require_unused(store, opening.run)
            writer._key = store.create(opening, claim, batch, also)
        except Conflict:
            require_unused(store, opening.run)
            raise
        writer._confirm()
        _require_unpruned(store, parent)
        return writer

    @classmethod
    def reopen(cls, store: Store, recording: Recording) -> Writer:
        """Takes over a run. Whichever of two writers appends next fences off the other."""
        recording.require_content()
        row = store.run(recording.id)
        assert row is not None
        store.require_whole(row)
        writer = cls(store, recording.id, recording.stored)
        writer._key, writer._length, writer._link = row.key, recording.length, recording.link
        writer._steps = set(recording.timeline.steps)
        return writer

    def add(self, entry: Entry, values: Iterable[Value | None] = ()) -> None:
        """Stages an entry. A receipt takes the place of one for the same step that is still
        staged, so a quick read costs one row."""
        with self._staging:
            for value in values:
                if value:
                    self._values.setdefault(value.ref.digest, value)
            if isinstance(entry, StepRecord):
                self._steps.add(entry.number)
            self._pending[entry.number if isinstance(entry, StepRecord) else object()] = entry

    def spool(self, step: int, part: int, data: bytes) -> None:
        with self._staging:
            self._spooled.append((step, part, data))
            self._spooling.add(step)

    def commit(self) -> None:
        """Returns once everything staged is on disk. After a failure it can be called again."""
        with self._committing:
            # The garbage collector can close a stream, and so get here, in the middle of a commit.
            if self._is_committing:
                return
            self._is_committing = True
            try:
                self._settle()
                while self._pending or self._spooled:
                    batch = self._batch()
                    self._store.append(self._key, batch)
                    del self._spooled[: len(batch.spooled)]
                    self._spooling.difference_update(batch.unspooled)
                    self._confirm()
            except Conflict:
                raise taken_over(self._run) from None
            finally:
                self._is_committing = False

    def commit_alone(self, entry: Entry) -> None:
        """Leaves what is staged as it is."""
        with self._committing, self._staging:
            self._settle()
            staged = self._pending, self._values
            self._pending, self._values = {}, {}
            try:
                self.add(entry)
                self.commit()
            finally:
                self._pending, self._values = staged

    def _batch(self) -> Batch:
        with self._staging:
            entries, spooled, spooling = self._pending.copy(), self._spooled[:], [*self._spooling]
        self._attempt = _Attempt(entries, b"")
        rows, link = [], self._link
        blobs: dict[bytes, bytes] = {}
        for entry in entries.values():
            packed = pack_entry(entry)
            link = link_after(link, packed)
            rows.append(EntryRow(packed, link, self._packer.pack(entry, self._values, blobs)))
        self._attempt = _Attempt(entries, link)
        finished = [
            step
            for step in spooling
            if isinstance(record := entries.get(step), StepRecord) and record.status != "unknown"
        ]
        standing = next(filter(None, map(self._standing, reversed(entries.values()))), None)
        has_leftovers = any(map(_leaves_something, entries.values()))
        return Batch(self._length, rows, blobs, spooled, finished, standing, has_leftovers)

    def _standing(self, entry: Entry) -> ListedStatus | None:
        if isinstance(entry, RunEnded):
            return ListedStatus(entry.status, entry.ended, len(self._steps))
        if isinstance(entry, RollbackMarker) and entry.left is not None:
            status = "rolled_back" if entry.is_clean else PARTLY_ROLLED_BACK
            return ListedStatus(status, entry.time, len(self._steps))
        return (
            ListedStatus("running", None, None)
            if isinstance(entry, RollbackMarker | RunResumed)
            else None
        )

    def _confirm(self) -> None:
        assert self._attempt
        attempt, length = self._attempt, self._length + len(self._attempt.entries)
        self._attempt, self._length, self._link = None, length, attempt.link
        self._packer.confirm()
        with self._staging:
            pending, values = self._pending, self._values
            for key, entry in attempt.entries.items():
                if pending.get(key) is entry:
                    del pending[key]
            due = [ref.digest for entry in list(pending.values()) for ref in refs_of(entry)]
            self._values = {digest: values[digest] for digest in due if digest in values}

    def _settle(self) -> None:
        """Finds out whether a commit that was interrupted, by Ctrl-C say, took place."""
        if attempt := self._attempt:
            end = self._length + len(attempt.entries)
            last = self._store.entries(self._key, end - 1, end)
            if last and last[0].link == attempt.link:
                self._confirm()
            else:
                self._attempt = None
                self._packer.retract()


def _leaves_something(entry: Entry) -> bool:
    """Whether it tells of something that a rollback or an attempt could not take back."""
    if isinstance(entry, StepRecord):
        if entry.kind != "undo":
            return False
        return bool(entry.facts.get("left")) or (
            entry.status == "error" and "before" in entry.facts
        )
    return isinstance(entry, RollbackMarker) and bool(entry.left)


def _require_unpruned(store: Store, run: Recording | None) -> None:
    """A prune sees a fork that exists, but not one that has only read its parent so far."""
    while run:
        if not run.pruning and (row := store.run(run.id)) and row.stage:
            raise Error(f"Run {run.id} was pruned as it was being forked.", "Try again.")
        run = run.parent


def require_unused(store: Store, run: str) -> None:
    if store.run(run):
        raise Error(
            f"There is already a run with the id {run}.",
            f"Choose another id, or look at that run with: runback show {run}",
        ) from None
