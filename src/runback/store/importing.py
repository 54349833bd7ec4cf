"""Adds a run that took place elsewhere: all of it in one transaction, or none."""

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
from runback.core.values.hashing import Value
from runback.store.database import Conflict
from runback.store.packs import Packer
from runback.store.sql import (
    Batch,
    EntryRow,
    LeaseClaim,
    ListedStatus,
    RunRow,
    Store,
    add_blobs,
    add_run,
)

_AWAITS = "awaits "


class RunImport:
    """Gathers a run's entries, from its opening on. Each is packed as it comes, so that no more
    than one whole conversation is in memory."""

    def __init__(
        self,
        opening: RunStarted,
        values: Iterable[Value | None],
        *,
        inherited: Container[bytes] = (),
        blobs: Mapping[bytes, bytes] | None = None,
    ) -> None:
        """`inherited` holds the digests of a fork's parent. `blobs` are compressed already."""
        self._opening = opening
        self._packer = Packer(inherited)
        self._rows: list[EntryRow] = []
        self._blobs = dict(blobs or {})
        self.add(opening, values)

    def add(self, entry: Entry, values: Iterable[Value | None] = ()) -> None:
        packed = pack_entry(entry)
        link = link_after(self._rows[-1].link if self._rows else b"", packed)
        by_digest = {value.ref.digest: value for value in values if value}
        self._rows.append(EntryRow(packed, link, self._packer.pack(entry, by_digest, self._blobs)))

    def commit(self, store: Store, standing: ListedStatus) -> bool:
        """False if the store has a run with this id, which is then left as it is."""
        try:
            store.insert(self._opening, Batch(0, self._rows, self._blobs, (), (), standing))
        except Conflict:
            if store.run(self._opening.run) is None:
                raise
            return False
        return True


class RunCopy(msgspec.Struct, frozen=True):
    """A run as another store had it."""

    row: RunRow
    entries: list[EntryRow]
    spools: dict[int, list[bytes]]
    blobs: dict[bytes, bytes]
    """Any that were made for this copy."""

    def since(self, start: int) -> Batch:
        """What a store lacks that has this many of its entries."""
        spooled = [(s, *part) for s, parts in self.spools.items() for part in enumerate(parts)]
        entries = (unpack_entry(row.entry) for row in self.entries[start:] if start)
        ended = {entry.number for entry in entries if isinstance(entry, StepRecord)} - {
            *self.spools
        }
        standing = ListedStatus(self.row.status, self.row.ended, self.row.steps)
        return Batch(start, self.entries[start:], {}, spooled, sorted(ended), standing)


def add_copies(store: Store, copies: Sequence[RunCopy], blobs: Mapping[bytes, bytes]) -> None:
    statements = add_blobs(blobs)
    for copy in copies:
        row, opening = copy.row, unpack_entry(copy.entries[0].entry)
        assert isinstance(opening, RunStarted)
        mark = "UPDATE runs SET stage = ?, bundle = ?, pinned = ?, home = ? WHERE id = ?"
        statements += [
            *add_run(opening, LeaseClaim("", "", 0), copy.since(0)),
            (mark, (row.stage, row.bundle, row.pinned, row.home, row.id)),
        ]
    try:
        store.database.write(statements)
    except Conflict:
        raise Error("Another process has just imported one of its runs.", "Try again.") from None


def catch_up(store: Store, key: int, length: int, copy: RunCopy) -> None:
    try:
        store.append(key, copy.since(length))
    except Conflict:
        raise Error(f"Another process has just added to run {copy.row.id}.", "Try again.") from None


def await_handover(store: Store, run: str, ticket: str) -> None:
    """The ticket is the token of the run's last lease in the store that it comes from."""
    sql = "UPDATE runs SET token = ? WHERE id = ? AND home <> ''"
    store.database.write([(sql, (_AWAITS + ticket, run))])


def give_up(store: Store, run: str, ticket: str, home: str) -> None:
    """Nobody can take the lease of a copy, so the ticket stays."""
    sql = "UPDATE runs SET home = ?, expires = 0 WHERE id = ? AND token = ?"
    store.database.write([(sql, (home, run, ticket))])


def accept_handover(store: Store, run: str, ticket: str) -> None:
    sql = "UPDATE runs SET home = '', token = '' WHERE id = ? AND token = ?"
    store.database.write([(sql, (run, _AWAITS + ticket))])
