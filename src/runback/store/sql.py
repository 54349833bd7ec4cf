"""Every query, in SQL that SQLite and PostgreSQL both accept."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from runback.core.errors import Error
from runback.core.log.entries import RunStarted
from runback.core.redaction import placeholder_for
from runback.store.database import Concurrent, Damaged, Database, Statement
from runback.store.sqlite import SQLite

RUN_SHIFT = 32
WITHOUT_FILES, WITH_FILES = 1, 2
"""How a run came in a bundle."""
_MAX_PARAMETERS = 500
_KEY_OF = "(SELECT key FROM runs WHERE id = ?)"
_NOW = "(SELECT now FROM clock)"
_AFTER = f"coalesce({_NOW} + nullif(?, 0), 0)"
"""The end of a lease with this term. A term of 0 is no lease."""
_CLAIM = f"UPDATE runs SET owner = ?, token = ?, expires = {_AFTER}, pause = 0"
"""Takes the fields of a `LeaseClaim`."""
_RUN_COLUMNS = (
    "key, id, name, status, started, ended, parent, steps, tags, owner, token, expires,"
    f" stage, pinned, bundle, home, expires > {_NOW}"
)
HAS_LEFTOVERS = ("runback:leftovers", "")
"""A row in the index of tags, though no tag of the run: a rollback or an attempt of this run has
left something. With it, the inbox need not read every run."""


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
    """As it was read, by the store's clock."""


class LeaseClaim(NamedTuple):
    owner: str
    token: str
    term: int
    """In microseconds."""


class ListedStatus(NamedTuple):
    """What the list of runs says of one. A run that has `ended` gives up its lease."""

    status: str
    ended: int | None
    steps: int | None


class EntryRow(NamedTuple):
    entry: bytes
    link: bytes
    content: bytes | None


class Batch(NamedTuple):
    """What one commit adds to a run."""

    start: int
    rows: Sequence[EntryRow]
    blobs: Mapping[bytes, bytes]
    spooled: Sequence[tuple[int, int, bytes]]
    unspooled: Sequence[int]
    standing: ListedStatus | None
    has_leftovers: bool = False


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
        self.ends = database.ends if isinstance(database, SQLite) else None

    def create(
        self, opening: RunStarted, claim: LeaseClaim, batch: Batch, also: Sequence[Statement] = ()
    ) -> int:
        """Adds a run with its first entry, and returns its key. `Conflict` if the id is taken."""
        statements = [*add_run(opening, claim, batch), *also]
        self.require_no_lost_runs()
        self.database.write(statements if also else Concurrent(statements))
        key = int(self.database.read(f"SELECT {_KEY_OF}", (opening.run,))[0][0])
        self._note_end(key, batch)
        return key

    def insert(self, opening: RunStarted, batch: Batch) -> None:
        """Adds a whole run, which nobody holds. `Conflict` if the id is taken."""
        self.database.write(Concurrent(add_run(opening, LeaseClaim("", "", 0), batch)))

    def append(self, key: int, batch: Batch) -> None:
        """`Conflict` if the run already has an entry where the batch starts."""
        statements = add_entries((key << RUN_SHIFT) + batch.start, batch.rows)
        statements += add_blobs(batch.blobs) if batch.blobs else ()
        for part in batch.spooled:
            sql = "INSERT INTO spool VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
            statements.append((sql, (key, *part, zlib.crc32(part[2]))))
        for step in batch.unspooled:
            statements.append(("DELETE FROM spool WHERE run = ? AND step = ?", (key, step)))
        if batch.has_leftovers:
            sql = "INSERT INTO tags VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
            statements.append((sql, (*HAS_LEFTOVERS, key)))
        if standing := batch.standing:
            release = "" if standing.ended is None else ", expires = 0, pause = 0"
            sql = f"UPDATE runs SET status = ?, ended = ?, steps = ?{release} WHERE key = ?"
            statements.append((sql, (*standing, key)))
        self.database.write(Concurrent(statements))
        self._note_end(key, batch)

    def _note_end(self, key: int, batch: Batch) -> None:
        if self.ends and batch.rows:
            self.ends.note(key, batch.start + len(batch.rows), batch.rows[-1].link)

    def lost_tail(self, row: RunRow) -> str | None:
        """Says what is missing, if the run once had entries that it no longer has."""
        end = self.ends.read(row.key, 1).get(row.key) if self.ends else None
        if end is None:
            return None
        last = self.entries(row.key, end.length - 1, end.length)
        if last and isinstance(last[0].link, bytes) and last[0].link.startswith(end.link):
            return None
        # Pruning makes the chain anew, and a pruned run cannot go on.
        if (now := self.run(row.id)) is None or now.stage:
            return None
        return f"run {row.id} has lost its latest entries ({end.length} had been written)"

    def lost_runs(self) -> int:
        """How many of the latest runs are gone whole."""
        if self.ends is None or not self.database.size():
            return 0
        noted = self.ends.read(self._last_key() + 1)
        # Another process may have added them just now.
        last = self._last_key() if noted else 0
        return sum(key > last for key in noted)

    def _last_key(self) -> int:
        rows = self.database.read("SELECT key FROM runs ORDER BY key DESC LIMIT 1")
        return int(rows[0][0]) if rows else 0

    def require_whole(self, row: RunRow) -> None:
        if loss := self.lost_tail(row):
            raise self._loss(loss)

    def require_no_lost_runs(self) -> None:
        """A new run would take the place of a lost one's note, and might repeat its effects."""
        if lost := self.lost_runs():
            raise self._loss(f"it has lost the latest {lost} of its runs")

    def _loss(self, what: str) -> Error:
        assert self.ends
        return Error(
            f"The store at {self.place} is damaged: {what}. Effects may have taken place that it "
            "no longer knows of.",
            "Run `runback check`, and compare those runs with the systems that they act on. "
            f"To accept the loss, delete {self.ends.file}",
        )

    def claim(self, seen: RunRow, claim: LeaseClaim) -> None:
        """Takes the lease, provided that it is still as it was seen."""
        sql = f"{_CLAIM} WHERE key = ? AND token = ? AND expires = ? AND home = ''"
        self.database.write(Concurrent([(sql, (*claim, seen.key, seen.token, seen.expires))]))

    def extend(self, leases: Sequence[tuple[str, str]], term: int) -> None:
        """For each run's id and token. A lease that was given up stays so."""
        sql = f"UPDATE runs SET expires = {_AFTER} WHERE id = ? AND token = ? AND expires > 0"
        self.database.write(Concurrent((sql, (term, *lease)) for lease in leases))

    def ask_to_pause(self, run: str) -> None:
        self.database.write([("UPDATE runs SET pause = 1 WHERE id = ?", (run,))])

    def lease(self, run: str) -> tuple[str, bool]:
        """The holder's token, and whether it is asked to pause."""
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
        """How many entries a run has."""
        sql = "SELECT count(*) FROM entries WHERE position >= ? AND position < ?"
        return int(self.database.read(sql, (key << RUN_SHIFT, (key + 1) << RUN_SHIFT))[0][0])

    def blob(self, digest: bytes) -> bytes | None:
        rows = self.database.read("SELECT data FROM blobs WHERE digest = ?", (digest,))
        return rows[0][0] if rows else None

    def held_blobs(self, digests: Sequence[bytes]) -> set[bytes]:
        """Those of the digests that the store has, and is sure to keep."""
        spared = "NOT EXISTS (SELECT 1 FROM doomed WHERE doomed.digest = blobs.digest)"
        return self.stored_blobs(digests, spared)

    def stored_blobs(self, digests: Sequence[bytes], where: str = "TRUE") -> set[bytes]:
        held: set[bytes] = set()
        for start in range(0, len(digests), _MAX_PARAMETERS):
            some = digests[start : start + _MAX_PARAMETERS]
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
        return next(iter(self.runs_where("id = ?", [id])), None)

    def runs_starting(self, prefix: str, limit: int) -> list[RunRow]:
        return self.runs_where("id >= ? AND id < ?", [prefix, f"{prefix}\U0010ffff"], limit)

    def runs_under(self, token: str) -> list[RunRow]:
        """Those whose token starts with this one."""
        return self.runs_where("token >= ? AND token < ?", [token, f"{token}~"])

    def last_recorded(self) -> RunRow | None:
        return next(iter(self.runs_where("parent IS NULL", [], 1)), None)

    def runs(
        self, tags: Mapping[str, str], statuses: Sequence[str] = (), limit: int | None = None
    ) -> list[RunRow]:
        """Newest first."""
        # With no other condition, only the newest of a tag's runs have to be looked at.
        is_sole = len(tags) == 1 and not statuses and limit is not None
        newest = f" ORDER BY run DESC LIMIT {limit:d}" if is_sole else ""
        tagged = f"SELECT run FROM (SELECT run FROM tags WHERE name = ? AND value = ?{newest}) AS t"
        conditions = [f"key IN ({tagged} UNION ALL {tagged})"] * len(tags)
        if statuses:
            conditions.append(f"status IN ({', '.join('?' * len(statuses))})")
        parameters = [text for n, v in tags.items() for text in (n, v, n, placeholder_for(v))]
        return self.runs_where(" AND ".join(conditions) or "TRUE", [*parameters, *statuses], limit)

    def runs_where(
        self, where: str, parameters: list[Any], limit: int | None = None
    ) -> list[RunRow]:
        sql = f"SELECT {_RUN_COLUMNS} FROM runs WHERE {where} ORDER BY key DESC"
        rows = self.database.read(sql if limit is None else f"{sql} LIMIT {limit:d}", parameters)
        try:
            return [
                msgspec.convert((*row[:8], msgspec.json.decode(row[8]), *row[9:]), RunRow)
                for row in rows
            ]
        except (ValueError, TypeError, msgspec.MsgspecError) as problem:
            raise Damaged(self.place, f"its list of runs cannot be read ({problem})") from None


def add_run(opening: RunStarted, claim: LeaseClaim, batch: Batch) -> list[Statement]:
    run, parent = opening.run, opening.branch and opening.branch.run
    tags = msgspec.json.encode(opening.tags).decode()
    standing = batch.standing or ListedStatus("running", None, None)
    add_entry = f"INSERT INTO entries VALUES (({_KEY_OF} << {RUN_SHIFT}) + ?, ?, ?, ?, ?)"
    add_part = f"INSERT INTO spool VALUES ({_KEY_OF}, ?, ?, ?, ?)"
    return [
        (
            "INSERT INTO runs (id, name, started, parent, tags, status, ended, steps, owner, token,"
            f" expires) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, {_AFTER})",
            (run, opening.name, opening.started, parent, tags, *standing, *claim),
        ),
        *((f"INSERT INTO tags VALUES (?, ?, {_KEY_OF})", (*t, run)) for t in opening.tags.items()),
        *((add_entry, (run, place, *row, _checksum(row))) for place, row in enumerate(batch.rows)),
        *((add_part, (run, *part, zlib.crc32(part[2]))) for part in batch.spooled),
        *add_blobs(batch.blobs),
    ]


def seize(run: str, claim: LeaseClaim) -> Statement:
    """Takes the lease, whoever has it."""
    return f"{_CLAIM} WHERE id = ?", (*claim, run)


def add_blobs(blobs: Mapping[bytes, bytes]) -> list[Statement]:
    """In order, or two writers with the same blobs could each wait for the other."""
    add = "INSERT INTO blobs VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
    spare = "DELETE FROM doomed WHERE digest = ?"
    return [
        *((add, (digest, data, zlib.crc32(data))) for digest, data in sorted(blobs.items())),
        *((spare, (digest,)) for digest in sorted(blobs)),
    ]


def add_entries(position: int, rows: Sequence[EntryRow]) -> list[Statement]:
    sql = "INSERT INTO entries VALUES (?, ?, ?, ?, ?)"
    return [(sql, (place, *row, _checksum(row))) for place, row in enumerate(rows, position)]


def _checksum(row: EntryRow) -> int | None:
    return None if row.content is None else zlib.crc32(row.content)
