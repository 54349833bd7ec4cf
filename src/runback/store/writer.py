"""Appends to one run's journal.

Entries are first staged in memory, and `commit` writes all that is staged in one transaction. One
thread can stage entries while another commits, so there is a lock for each of the two.

A commit can be interrupted, by Ctrl-C for example, without the writer learning whether the database
applied it. The writer therefore remembers each commit until it is confirmed, and the next commit
first looks in the database to see how the last one ended.
"""

from __future__ import annotations

import threading
from collections.abc import Container, Iterable, Sequence

import msgspec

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
from runback.core.log.threads import open_questions
from runback.core.records import ASKED, PARTLY_ROLLED_BACK
from runback.core.values.hashing import Value
from runback.store.database import Conflict, Statement
from runback.store.leases import taken_over
from runback.store.packs import Packer, refs_of
from runback.store.sql import RUNNING, Batch, EntryRow, LeaseClaim, ListedStatus, Store


class _Commit(msgspec.Struct, frozen=True):
    """A commit that has begun, and is not yet known to be on disk."""

    entries: dict[object, Entry]
    link: bytes
    """The hash chain's link after the last of the entries. Empty while they are being packed."""


class Writer:
    def __init__(self, store: Store, run: str, inherited: Container[bytes]) -> None:
        """`inherited` holds the digests of the values that the run need not store again."""
        self._store = store
        self._run = run
        self._packer = Packer(inherited)

        # What is on disk.
        self._key = 0
        self._length = 0
        self._link = b""

        # What is staged. A step's record has the step's number as its key in `_pending`.
        self._staging = threading.RLock()
        self._pending: dict[object, Entry] = {}
        self._values: dict[bytes, Value] = {}
        self._chunks: list[tuple[int, int, bytes]] = []
        self._beside: list[Statement] = []
        self._open_streams: set[int] = set()
        self._steps: set[int] = set()
        self._turns: dict[int, StepRecord] = {}
        """The steps that ask a person or continue a thread, which decide the listed status."""

        self._committing = threading.RLock()
        self._is_committing = False
        self._unconfirmed: _Commit | None = None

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
        """Starts a run. The statements in `also` are written in the same transaction."""
        writer = cls(store, opening.run, parent.stored if parent else ())
        if parent and opening.branch:
            shared = [step for step in parent.records if step.number < opening.branch.at]
            writer._steps = {step.number for step in shared}
            writer._turns = _turns_among(shared)
        writer.add(opening, values)
        batch = writer._begin_commit()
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
        writer._key = row.key
        writer._length = recording.length
        writer._link = recording.link
        writer._steps = set(recording.timeline.steps)
        writer._turns = _turns_among(recording.records)
        return writer

    def add(self, entry: Entry, values: Iterable[Value | None] = ()) -> None:
        """Stages an entry. A step's record replaces an earlier record of that step which is still
        staged, so a quick read costs one row."""
        with self._staging:
            for value in values:
                if value:
                    self._values.setdefault(value.ref.digest, value)
            if isinstance(entry, StepRecord):
                self._steps.add(entry.number)
                self._pending[entry.number] = entry
            else:
                self._pending[object()] = entry

    def spool(self, step: int, part: int, data: bytes) -> None:
        """Stages a chunk of an open stream. The step's final record replaces its chunks."""
        with self._staging:
            self._chunks.append((step, part, data))
            self._open_streams.add(step)

    def add_beside(self, statements: Sequence[Statement]) -> None:
        """Stages rows that are not part of the journal. The statements must be safe to repeat."""
        with self._staging:
            self._beside += statements

    def commit(self) -> None:
        """Returns once everything staged is on disk. After a failure it can be called again."""
        with self._committing:
            # The garbage collector can close a stream, and so get here, in the middle of a commit.
            if self._is_committing:
                return
            self._is_committing = True
            try:
                if self._unconfirmed:
                    self._resolve(self._unconfirmed)
                while self._pending or self._chunks:
                    batch = self._begin_commit()
                    self._store.append(self._key, batch)
                    del self._chunks[: len(batch.spooled)]
                    self._open_streams.difference_update(batch.unspooled)
                    self._confirm()
                while self._beside:
                    statements = self._beside.copy()
                    self._store.database.write(statements)
                    del self._beside[: len(statements)]
            except Conflict:
                raise taken_over(self._run) from None
            finally:
                self._is_committing = False

    def commit_alone(self, entry: Entry) -> None:
        """Commits this one entry ahead of the staged entries, which stay staged."""
        with self._committing, self._staging:
            if self._unconfirmed:
                self._resolve(self._unconfirmed)
            staged = self._pending, self._values
            self._pending, self._values = {}, {}
            try:
                self.add(entry)
                self.commit()
            finally:
                self._pending, self._values = staged

    def _begin_commit(self) -> Batch:
        """Packs what is staged. The entries stay staged until the commit is confirmed."""
        with self._staging:
            entries = self._pending.copy()
            chunks = self._chunks.copy()
            open_streams = self._open_streams.copy()
        # If packing is interrupted, the packer has to be reset as after a failed write.
        self._unconfirmed = _Commit(entries, b"")

        rows = []
        blobs: dict[bytes, bytes] = {}
        link = self._link
        ended_streams = []
        status = None
        has_leftovers = False
        threads = set()
        for entry in entries.values():
            packed = pack_entry(entry)
            link = link_after(link, packed)
            rows.append(EntryRow(packed, link, self._packer.pack(entry, self._values, blobs)))
            if isinstance(entry, StepRecord):
                if entry.number in open_streams and entry.status != "unknown":
                    ended_streams.append(entry.number)
                if "thread" in entry.facts:
                    threads.add(entry.facts["thread"])
                    self._turns |= _turns_among([entry])
                if entry.kind == "undo" and _undo_left_something(entry):
                    has_leftovers = True
            else:
                status = self._status_after(entry) or status
                if isinstance(entry, RollbackMarker) and entry.left:
                    has_leftovers = True
        self._unconfirmed = _Commit(entries, link)
        return Batch(
            self._length, rows, blobs, chunks, ended_streams, status, has_leftovers, sorted(threads)
        )

    def _status_after(self, entry: Entry) -> ListedStatus | None:
        """Returns the run's new status, or None if this entry does not change the status."""
        if isinstance(entry, RunEnded):
            turns = (self._turns[number] for number in sorted(self._turns))
            has_asked = entry.status == "ok" and open_questions(turns)
            return ListedStatus(ASKED if has_asked else entry.status, entry.ended, len(self._steps))
        if isinstance(entry, RollbackMarker) and entry.left is not None:
            status = "rolled_back" if entry.is_clean else PARTLY_ROLLED_BACK
            return ListedStatus(status, entry.time, len(self._steps))
        if isinstance(entry, RollbackMarker | RunResumed):
            return RUNNING
        return None

    def _confirm(self) -> None:
        """Notes that the last commit is on disk, and drops its entries from the staged ones."""
        assert self._unconfirmed
        entries, link = self._unconfirmed.entries, self._unconfirmed.link
        length = self._length + len(entries)
        # One statement without a call, so that Ctrl-C cannot leave the three out of step.
        self._unconfirmed, self._length, self._link = None, length, link
        self._packer.confirm()
        with self._staging:
            for key, entry in entries.items():
                if self._pending.get(key) is entry:
                    del self._pending[key]
            still_needed = {}
            for entry in list(self._pending.values()):
                for ref in refs_of(entry):
                    if ref.digest in self._values:
                        still_needed[ref.digest] = self._values[ref.digest]
            self._values = still_needed

    def _resolve(self, commit: _Commit) -> None:
        """Finds out whether the database applied a commit that was interrupted."""
        end = self._length + len(commit.entries)
        last = self._store.entries(self._key, end - 1, end)
        if last and last[0].link == commit.link:
            self._confirm()
        else:
            self._unconfirmed = None
            self._packer.retract()


def _turns_among(steps: Iterable[StepRecord]) -> dict[int, StepRecord]:
    return {step.number: step for step in steps if "turn" in step.facts}


def _undo_left_something(step: StepRecord) -> bool:
    """Whether this undo step left an effect standing, or failed to restore the files."""
    is_failed_restore = step.status == "error" and "before" in step.facts
    return is_failed_restore or bool(step.facts.get("left"))


def _require_unpruned(store: Store, parent: Recording | None) -> None:
    """Fails if an ancestor of a new fork was pruned after it was read. A prune keeps what existing
    forks need, but cannot see a fork that has not written its first entry."""
    ancestor = parent
    while ancestor:
        if not ancestor.pruning:
            row = store.run(ancestor.id)
            if row and row.stage:
                raise Error(f"Run {ancestor.id} was pruned as it was being forked.", "Try again.")
        ancestor = ancestor.parent


def require_unused(store: Store, run: str) -> None:
    if store.run(run):
        raise Error(
            f"There is already a run with the id {run}.",
            f"Choose another id, or look at that run with: runback show {run}",
        ) from None
