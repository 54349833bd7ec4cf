"""Adds runs that were recorded elsewhere: imported traces, bundles, and copies from other stores.

Each addition is one transaction. Only one store may resume or roll back a run, and the others name
that store as the run's `home`. Moving the home takes three writes, so that a crash between them
never leaves two homes: `await_handover` in the target, `give_up` in the source, and
`accept_handover` in the target. The *ticket* that ties them together is the token of the run's last
lease in the source.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence

import msgspec

from runback.core.errors import Error
from runback.core.log.entries import (
    Entry,
    RunStarted,
    StepRecord,
    link_after,
    pack_entry,
    unpack_entry,
)
from runback.core.log.threads import threads_of
from runback.core.scores import Score
from runback.core.values.hashing import Value
from runback.store import scores
from runback.store.database import Conflict, Statement
from runback.store.packs import Packer
from runback.store.sql import (
    NO_LEASE,
    Batch,
    EntryRow,
    ListedStatus,
    RunRow,
    Store,
    add_blobs,
    add_run,
)

_AWAITS = "awaits "


class RunImport:
    """Collects the entries of an imported run. Each entry is packed as it is added, so that at most
    one whole conversation is in memory."""

    def __init__(
        self,
        opening: RunStarted,
        values: Iterable[Value | None],
        *,
        inherited: Container[bytes] = (),
        blobs: Mapping[bytes, bytes] | None = None,
    ) -> None:
        """`inherited` holds the digests of the values of a fork's parent. `blobs` are compressed
        already."""
        self._opening = opening
        self._packer = Packer(inherited)
        self._rows: list[EntryRow] = []
        self._blobs = dict(blobs or {})
        self.add(opening, values)

    def add(self, entry: Entry, values: Iterable[Value | None] = ()) -> None:
        packed = pack_entry(entry)
        previous_link = self._rows[-1].link if self._rows else b""
        link = link_after(previous_link, packed)
        by_digest = {value.ref.digest: value for value in values if value}
        self._rows.append(EntryRow(packed, link, self._packer.pack(entry, by_digest, self._blobs)))

    def statements(self, status: ListedStatus, given: Sequence[Score]) -> list[Statement]:
        """Returns what `commit` would write, for a transaction that does more."""
        batch = Batch(0, self._rows, self._blobs, (), (), status)
        return [*add_run(self._opening, NO_LEASE, batch), *scores.add_statements(given)]

    def commit(self, store: Store, status: ListedStatus, given: Sequence[Score] = ()) -> bool:
        """Returns False, and changes nothing, if the store already has a run with this id."""
        try:
            batch = Batch(0, self._rows, self._blobs, (), (), status)
            store.insert(self._opening, batch, scores.add_statements(given))
        except Conflict:
            if store.run(self._opening.run) is None:
                raise
            return False
        return True


class RunCopy(msgspec.Struct, frozen=True):
    """A run's rows as another store had them. Bundles store these fields by name."""

    row: RunRow
    entries: list[EntryRow]
    spools: dict[int, list[bytes]]
    blobs: dict[bytes, bytes]
    """The blobs that were made for this copy, and that the other store does not have."""
    scores: list[Score] | None = None
    """Every score of the run. It is None in a bundle from before there were scores."""

    def since(self, start: int) -> Batch:
        """Returns what a store lacks if it has the run's first `start` entries."""
        chunks = [
            (step, number, chunk)
            for step, stream in self.spools.items()
            for number, chunk in enumerate(stream)
        ]
        ended_steps = set()
        if start:
            # The store may still have the chunks of a stream that has ended since.
            for row in self.entries[start:]:
                entry = unpack_entry(row.entry)
                if isinstance(entry, StepRecord) and entry.number not in self.spools:
                    ended_steps.add(entry.number)
        status = ListedStatus(self.row.status, self.row.ended, self.row.steps)
        rows = self.entries[start:]
        # Only the few entries that may name a thread are unpacked.
        entries = (unpack_entry(row.entry) for row in rows if b"thread" in row.entry)
        threads = threads_of(entry for entry in entries if isinstance(entry, StepRecord))
        return Batch(start, rows, {}, chunks, sorted(ended_steps), status, threads=threads)


def add_copies(store: Store, copies: Sequence[RunCopy], blobs: Mapping[bytes, bytes]) -> None:
    """Adds runs that the store does not have, with these blobs."""
    statements = add_blobs(blobs)
    for copy in copies:
        row = copy.row
        opening = unpack_entry(copy.entries[0].entry)
        assert isinstance(opening, RunStarted)
        mark = "UPDATE runs SET stage = ?, bundle = ?, pinned = ?, home = ? WHERE id = ?"
        statements += [
            *add_run(opening, NO_LEASE, copy.since(0)),
            (mark, (row.stage, row.bundle, row.pinned, row.home, row.id)),
            *scores.add_statements(copy.scores or ()),
        ]
        if copy.scores is None:
            statements.append(scores.mark_unscored(row.id))
    try:
        store.database.write(statements)
    except Conflict:
        raise Error("Another process has just imported one of these runs.", "Try again.") from None


def merge_scores(store: Store, copies: Sequence[RunCopy]) -> None:
    """Gives runs that the store has the scores that only their copies have."""
    if given := [score for copy in copies for score in copy.scores or ()]:
        store.database.write(scores.add_statements(given))


def catch_up(store: Store, key: int, length: int, copy: RunCopy) -> None:
    """Appends the entries that the copy has beyond the store's first `length`."""
    try:
        store.append(key, copy.since(length))
    except Conflict:
        raise Error(f"Another process has just added to run {copy.row.id}.", "Try again.") from None


def await_handover(store: Store, run: str, ticket: str) -> None:
    """Marks a copy as waiting for the run's home to give it up."""
    sql = "UPDATE runs SET token = ? WHERE id = ? AND home <> ''"
    store.database.write([(sql, (_AWAITS + ticket, run))])


def give_up(store: Store, run: str, ticket: str, home: str) -> None:
    """Makes the run a copy. Nobody can take a copy's lease, so the ticket stays in its row."""
    sql = "UPDATE runs SET home = ?, expires = 0 WHERE id = ? AND token = ?"
    store.database.write([(sql, (home, run, ticket))])


def accept_handover(store: Store, run: str, ticket: str) -> None:
    """Makes this store the home of a copy that is waiting with this ticket."""
    sql = "UPDATE runs SET home = '', token = '' WHERE id = ? AND token = ?"
    store.database.write([(sql, (run, _AWAITS + ticket))])
