"""The queries about runs, entries and blobs, in SQL that SQLite and PostgreSQL both accept.

Each run has an integer *key* besides its id. An entry's *position* is its run's key shifted left by
`RUN_SHIFT`, plus the entry's index in the run, so a run's entries are one range of the table.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from runback.core.errors import Error
from runback.core.log import threads
from runback.core.log.entries import RunStarted
from runback.store.conditions import in_chunks, is_tagged
from runback.store.database import Concurrent, Damaged, Database, Statement
from runback.store.sqlite import SQLite

RUN_SHIFT = 32
WITHOUT_FILES, WITH_FILES = 1, 2
"""How a run came in a bundle."""
_KEY_OF = "(SELECT key FROM runs WHERE id = ?)"
_NOW = "(SELECT now FROM clock)"
_AFTER = f"coalesce({_NOW} + nullif(?, 0), 0)"
"""The end of a lease with this term. A term of 0 is no lease."""
_CLAIM = f"UPDATE runs SET owner = ?, token = ?, expires = {_AFTER}, pause = 0, is_stale = 1"
"""Takes the fields of a `LeaseClaim`. Its holder may append, so the search index becomes stale."""
_RUN_COLUMNS = (
    "key, id, name, status, started, ended, parent, steps, tags, owner, token, expires,"
    f" stage, pinned, bundle, home, expires > {_NOW}"
)
HAS_LEFTOVERS = ("runback:leftovers", "")
"""A row in the index of tags that is not a tag of the run. It says that a rollback or an attempt
left something standing, so that the inbox need not read every run."""
IN_THREAD = "runback:thread"
"""The name of the rows in the index of tags that list the threads which a run's steps used."""


class RunRow(msgspec.Struct, frozen=True, array_like=True):
    key: int
    id: str
    name: str
    status: str
    started: int
    ended: int | None
    parent: str | None
    steps: int | None
    tags: dict[str, str]
    owner: str
    token: str
    expires: int
    stage: int = 0
    pinned: int = 0
    bundle: int = 0
    home: str = ""
    is_leased: int = 0
    """Whether the lease was unexpired when the row was read, by the store's clock."""


class LeaseClaim(NamedTuple):
    owner: str
    token: str
    term: int
    """In microseconds."""


NO_LEASE = LeaseClaim("", "", 0)


class ListedStatus(NamedTuple):
    """A run's status in the list of runs. Setting `ended` also releases the run's lease."""

    status: str
    ended: int | None
    steps: int | None


RUNNING = ListedStatus("running", None, None)


class EntryRow(NamedTuple):
    entry: bytes
    link: bytes
    content: bytes | None


class Batch(msgspec.Struct, frozen=True):
    """What one commit adds to a run."""

    start: int
    """How many entries the run has before these rows."""
    rows: Sequence[EntryRow]
    blobs: Mapping[bytes, bytes]
    spooled: Sequence[tuple[int, int, bytes]]
    """New chunks of open streams, each with its step's number and its own."""
    unspooled: Sequence[int]
    """The steps whose streams have ended, and whose chunks are deleted."""
    status: ListedStatus | None
    has_leftovers: bool = False
    threads: Collection[str] = ()


class RunSource(Protocol):
    """Where runs can be read from: a store, or a bundle."""

    place: str

    def run(self, id: str) -> RunRow | None: ...
    def entries(self, key: int, start: int = ..., end: int = ...) -> list[EntryRow]: ...
    def spooled(self, key: int, step: int) -> list[bytes]: ...
    def blob(self, digest: bytes) -> bytes | None: ...
    def held_blobs(self, digests: Sequence[bytes]) -> set[bytes]: ...
    def add_blobs(self, blobs: Mapping[bytes, bytes]) -> None: ...


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.place = database.place
        self.watermarks = database.watermarks if isinstance(database, SQLite) else None

    def create(
        self, opening: RunStarted, claim: LeaseClaim, batch: Batch, also: Sequence[Statement] = ()
    ) -> int:
        """Adds a run with its first entry, and returns its key. Raises `Conflict` if the id is
        taken."""
        statements = [*add_run(opening, claim, batch), *also]
        self.require_no_lost_runs()
        self.database.write(statements if also else Concurrent(statements))
        key = int(self.database.read(f"SELECT {_KEY_OF}", (opening.run,))[0][0])
        if self.watermarks:
            self.watermarks.write(key, len(batch.rows), batch.rows[-1].link)
        return key

    def insert(self, opening: RunStarted, batch: Batch, also: Sequence[Statement] = ()) -> None:
        """Adds a whole run, without a lease. Raises `Conflict` if the id is taken."""
        self.database.write(Concurrent([*add_run(opening, NO_LEASE, batch), *also]))

    def append(self, key: int, batch: Batch) -> None:
        """Raises `Conflict` if the run already has an entry where the batch starts."""
        statements = Concurrent(add_entries((key << RUN_SHIFT) + batch.start, batch.rows))
        if batch.blobs:
            statements += add_blobs(batch.blobs)
        for step, number, chunk in batch.spooled:
            # A chunk is written again if it turns out to hold a piece of a secret.
            sql = (
                "INSERT INTO spool VALUES (?, ?, ?, ?, ?) ON CONFLICT (run, step, part)"
                " DO UPDATE SET data = excluded.data, checksum = excluded.checksum"
            )
            statements.append((sql, (key, step, number, chunk, zlib.crc32(chunk))))
        for step in batch.unspooled:
            statements.append(("DELETE FROM spool WHERE run = ? AND step = ?", (key, step)))
        if batch.has_leftovers:
            sql = "INSERT INTO tags VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
            statements.append((sql, (*HAS_LEFTOVERS, key)))
        for thread in batch.threads:
            sql = "INSERT INTO tags VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
            statements.append((sql, (IN_THREAD, thread, key)))
        if batch.status:
            release = "" if batch.status.ended is None else ", expires = 0, pause = 0"
            listed = "status = ?, ended = ?, steps = ?, is_stale = 1"
            sql = f"UPDATE runs SET {listed}{release} WHERE key = ?"
            statements.append((sql, (*batch.status, key)))
        self.database.write(statements)
        if self.watermarks and batch.rows:
            self.watermarks.write(key, batch.start + len(batch.rows), batch.rows[-1].link)

    def lost_tail(self, row: RunRow) -> str | None:
        """Describes the loss if the run has fewer entries than its watermark says."""
        if self.watermarks is None:
            return None
        watermark = self.watermarks.read(row.key, 1).get(row.key)
        if watermark is None:
            return None
        last = self.entries(row.key, watermark.length - 1, watermark.length)
        if last and isinstance(last[0].link, bytes) and last[0].link.startswith(watermark.link):
            return None
        # Pruning rebuilds the hash chain, and a pruned run cannot be resumed anyway.
        current = self.run(row.id)
        if current is None or current.stage:
            return None
        return f"run {row.id} has lost its latest entries ({watermark.length} had been written)"

    def lost_runs(self) -> int:
        """Counts the newest runs that have a watermark but are missing from the database."""
        if self.watermarks is None or not self.database.size():
            return 0
        noted = self.watermarks.read(self._last_key() + 1)
        if not noted:
            return 0
        # Another process may have added those runs just now.
        last = self._last_key()
        return sum(key > last for key in noted)

    def _last_key(self) -> int:
        rows = self.database.read("SELECT key FROM runs ORDER BY key DESC LIMIT 1")
        return int(rows[0][0]) if rows else 0

    def require_whole(self, row: RunRow) -> None:
        if loss := self.lost_tail(row):
            raise self._loss(loss)

    def require_no_lost_runs(self) -> None:
        """Guards the start of a run, which would overwrite a lost run's watermark and might repeat
        its effects."""
        if lost := self.lost_runs():
            raise self._loss(f"it has lost the latest {lost} of its runs")

    def _loss(self, what: str) -> Error:
        assert self.watermarks
        return Error(
            f"The store at {self.place} is damaged: {what}. Effects may have taken place that it "
            "no longer knows of.",
            "Run `runback check`, and compare those runs with the systems that they act on. "
            f"To accept the loss, delete {self.watermarks.file}",
        )

    def claim(self, seen: RunRow, claim: LeaseClaim) -> None:
        """Takes the run's lease, provided that the lease has not changed since the row was read."""
        sql = f"{_CLAIM} WHERE key = ? AND token = ? AND expires = ? AND home = ''"
        self.database.write(Concurrent([(sql, (*claim, seen.key, seen.token, seen.expires))]))

    def extend(self, leases: Sequence[tuple[str, str]], term: int) -> None:
        """Renews leases, each given as a run's id and a token. A released lease stays released."""
        sql = f"UPDATE runs SET expires = {_AFTER} WHERE id = ? AND token = ? AND expires > 0"
        self.database.write(Concurrent((sql, (term, *lease)) for lease in leases))

    def ask_to_pause(self, run: str) -> None:
        self.database.write([("UPDATE runs SET pause = 1 WHERE id = ?", (run,))])

    def lease(self, run: str) -> tuple[str, bool]:
        """Returns the token of the run's lease, and whether the run is asked to pause."""
        rows = self.database.read("SELECT token, pause FROM runs WHERE id = ?", (run,))
        return (rows[0][0], bool(rows[0][1])) if rows else ("", False)

    def entries(self, key: int, start: int = 0, end: int = 1 << RUN_SHIFT) -> list[EntryRow]:
        rows = self.database.read(
            "SELECT entry, link, content FROM entries"
            " WHERE position >= ? AND position < ? ORDER BY position",
            ((key << RUN_SHIFT) + start, (key << RUN_SHIFT) + end),
        )
        return list(map(EntryRow._make, rows))

    def length(self, key: int) -> int:
        """Counts a run's entries."""
        sql = "SELECT count(*) FROM entries WHERE position >= ? AND position < ?"
        return int(self.database.read(sql, (key << RUN_SHIFT, (key + 1) << RUN_SHIFT))[0][0])

    def blob(self, digest: bytes) -> bytes | None:
        rows = self.database.read("SELECT data FROM blobs WHERE digest = ?", (digest,))
        return rows[0][0] if rows else None

    def held_blobs(self, digests: Sequence[bytes]) -> set[bytes]:
        """Returns the digests of the blobs that the store has and that are not marked for
        deletion."""
        is_unmarked = "NOT EXISTS (SELECT 1 FROM doomed WHERE doomed.digest = blobs.digest)"
        return self.stored_blobs(digests, is_unmarked)

    def stored_blobs(self, digests: Sequence[bytes], where: str = "TRUE") -> set[bytes]:
        held: set[bytes] = set()
        for some in in_chunks(digests):
            marks = ", ".join("?" * len(some))
            sql = f"SELECT digest FROM blobs WHERE digest IN ({marks}) AND {where}"
            held.update(digest for (digest,) in self.database.read(sql, some))
        return held

    def add_blobs(self, blobs: Mapping[bytes, bytes]) -> None:
        self.database.write(Concurrent(add_blobs(blobs)))

    def spooled(self, key: int, step: int) -> list[bytes]:
        sql = "SELECT data FROM spool WHERE run = ? AND step = ? ORDER BY part"
        return [data for (data,) in self.database.read(sql, (key, step))]

    def run(self, id: str) -> RunRow | None:
        rows = self.runs_where("id = ?", [id])
        return rows[0] if rows else None

    def runs_starting(self, prefix: str, limit: int) -> list[RunRow]:
        return self.runs_where("id >= ? AND id < ?", [prefix, f"{prefix}\U0010ffff"], limit)

    def runs_under(self, token: str) -> list[RunRow]:
        """Returns the runs whose lease token starts with this token."""
        return self.runs_where("token >= ? AND token < ?", [token, f"{token}~"])

    def last_recorded(self) -> RunRow | None:
        rows = self.runs_where("parent IS NULL", [], 1)
        return rows[0] if rows else None

    def runs(
        self, tags: Mapping[str, str], statuses: Sequence[str] = (), limit: int | None = None
    ) -> list[RunRow]:
        """Returns the runs that have all these tags and one of these statuses, newest first."""
        # With no other condition, only the newest of a tag's runs have to be looked at.
        is_sole = len(tags) == 1 and not statuses and limit is not None
        conditions = []
        parameters: list[Any] = []
        for name, value in tags.items():
            condition, values = is_tagged(index_rows(name, value), limit if is_sole else None)
            conditions.append(condition)
            parameters += values
        if statuses:
            conditions.append(f"status IN ({', '.join('?' * len(statuses))})")
            parameters += statuses
        return self.runs_where(" AND ".join(conditions) or "TRUE", parameters, limit)

    def runs_where(
        self, where: str, parameters: list[Any], limit: int | None = None
    ) -> list[RunRow]:
        sql = f"SELECT {_RUN_COLUMNS} FROM runs WHERE {where} ORDER BY key DESC"
        if limit is not None:
            sql += f" LIMIT {limit:d}"
        rows = self.database.read(sql, parameters)
        try:
            return [
                msgspec.convert((*row[:8], msgspec.json.decode(row[8]), *row[9:]), RunRow)
                for row in rows
            ]
        except (ValueError, TypeError, msgspec.MsgspecError) as problem:
            raise Damaged(self.place, f"its list of runs cannot be read ({problem})") from None


def index_rows(name: str, value: str) -> list[tuple[str, str]]:
    """Returns each name and value under which the index may list the runs that have this tag."""
    from runback.core.redaction import placeholder_for

    names = (name, IN_THREAD) if name == threads.TAG else (name,)
    # A value may have been redacted, and is then stored as its placeholder.
    return [(listed, form) for listed in names for form in (value, placeholder_for(value))]


def add_run(opening: RunStarted, claim: LeaseClaim, batch: Batch) -> list[Statement]:
    run = opening.run
    parent = opening.branch.run if opening.branch else None
    tags = msgspec.json.encode(opening.tags).decode()
    status = batch.status or RUNNING
    statements: list[Statement] = [
        (
            "INSERT INTO runs (id, name, started, parent, tags, status, ended, steps, owner, token,"
            f" expires) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, {_AFTER})",
            (run, opening.name, opening.started, parent, tags, *status, *claim),
        )
    ]
    for name, value in (*opening.tags.items(), *((IN_THREAD, each) for each in batch.threads)):
        statements.append((f"INSERT INTO tags VALUES (?, ?, {_KEY_OF})", (name, value, run)))
    add_entry = f"INSERT INTO entries VALUES (({_KEY_OF} << {RUN_SHIFT}) + ?, ?, ?, ?, ?)"
    for index, row in enumerate(batch.rows):
        statements.append((add_entry, (run, index, *row, _checksum(row))))
    add_chunk = f"INSERT INTO spool VALUES ({_KEY_OF}, ?, ?, ?, ?)"
    for step, number, chunk in batch.spooled:
        statements.append((add_chunk, (run, step, number, chunk, zlib.crc32(chunk))))
    return statements + add_blobs(batch.blobs)


def seize(run: str, claim: LeaseClaim) -> Statement:
    """Returns the statement that takes a run's lease, whoever holds it."""
    return f"{_CLAIM} WHERE id = ?", (*claim, run)


def add_blobs(blobs: Mapping[bytes, bytes]) -> list[Statement]:
    """Returns the statements that add blobs and clear their marks for deletion. They are sorted,
    because two writers with the same blobs could otherwise deadlock."""
    add = "INSERT INTO blobs VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    unmark = "DELETE FROM doomed WHERE digest = ?"
    return [
        *((add, (digest, data, zlib.crc32(data))) for digest, data in sorted(blobs.items())),
        *((unmark, (digest,)) for digest in sorted(blobs)),
    ]


def add_entries(first_position: int, rows: Sequence[EntryRow]) -> list[Statement]:
    sql = "INSERT INTO entries VALUES (?, ?, ?, ?, ?)"
    statements: list[Statement] = []
    for position, row in enumerate(rows, first_position):
        statements.append((sql, (position, *row, _checksum(row))))
    return statements


def _checksum(row: EntryRow) -> int | None:
    return None if row.content is None else zlib.crc32(row.content)
