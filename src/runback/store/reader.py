"""Finds and loads runs. Every entry is checked against the hash chain, and every value against its
hash."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from runback.core.errors import Error, Unavailable
from runback.core.log.entries import (
    ContentPruned,
    Entry,
    ForkPoint,
    RollbackMarker,
    RunEnded,
    RunStarted,
    link_after,
    to_datetime,
    unpack_entry,
)
from runback.core.log.retention import STAGES, lasting
from runback.core.log.timeline import Timeline
from runback.core.records import STATUSES, Run
from runback.core.values.hashing import NOT_CAPTURED, Ref, digest_of
from runback.store.database import Damaged
from runback.store.leases import is_held
from runback.store.sql import WITHOUT_FILES, EntryRow, RunRow, RunSource, Store

if TYPE_CHECKING:
    from runback.core.log.recording import Recording
    from runback.store.packs import Unpacker

_SHOWN = 5
_WHOLE = 1 << 32


def find_run(store: Store, name: str) -> Run:
    """Finds a run by its id, a unique prefix of the id, or `last`."""
    name = name.strip().encode(errors="replace").decode()
    rows = _rows_named(store, name)
    if len(rows) == 1:
        return run_from_row(store, rows[0])
    if rows:
        ids = ", ".join(row.id for row in rows[:_SHOWN])
        if len(rows) > _SHOWN:
            ids += ", ..."
        raise Error(f"{name!r} is ambiguous: it starts the ids {ids}.", "Give more of the id.")
    if not store.runs({}, limit=1):
        raise Error(
            f"There is no run {name!r}: the store at {store.place} is empty.",
            "Record one with: runback record -- python agent.py",
        )
    raise Error(f"There is no run {name!r} in {store.place}.", "List the runs with: runback runs")


def _rows_named(store: Store, name: str) -> list[RunRow]:
    row = store.last_recorded() if name.lower() == "last" else store.run(name)
    if row:
        return [row]
    if not name:
        return []
    return store.runs_starting(name, _SHOWN + 1) or store.runs_starting(name.lower(), _SHOWN + 1)


def require_status(status: str) -> None:
    if status not in STATUSES:
        raise Error(f"{status!r} is not a status.", f"Use one of: {', '.join(STATUSES)}.")


def list_runs(
    store: Store, tags: Mapping[str, str], status: str | None, limit: int | None
) -> list[Run]:
    if status is None:
        return [run_from_row(store, row) for row in store.runs(tags, [], limit)]
    require_status(status)
    if status not in ("running", "interrupted"):
        return [run_from_row(store, row) for row in store.runs(tags, [status], limit)]
    # A killed run is still listed as running, and only its lease shows the difference.
    runs = (run_from_row(store, row) for row in store.runs(tags, ["running", "interrupted"]))
    return [run for run in runs if run.status == status][:limit]


def runs_under(store: Store, token: str) -> list[Run]:
    """Returns the runs whose lease token starts with this token."""
    return [run_from_row(store, row) for row in store.runs_under(token)]


def run_from_row(store: Store, row: RunRow) -> Run:
    return Run(
        id=row.id,
        name=row.name,
        status="interrupted" if row.status == "running" and not is_held(row) else row.status,
        started=to_datetime(row.started),
        ended=None if row.ended is None else to_datetime(row.ended),
        tags=MappingProxyType(row.tags),
        parent=row.parent,
        step_count=row.steps,
        kept=STAGES[row.stage % len(STAGES)],
        is_pinned=bool(row.pinned),
        home=row.home or None,
        _load=partial(load, store, row.id),
        _is_import=row.status != "running" and not row.owner,
    )


class StoredRun(NamedTuple):
    """A loaded run with what maintenance needs besides. Its `read` also returns the values that a
    pruned run keeps only for its forks."""

    recording: Recording
    values: Unpacker
    read: Callable[[Ref], bytes]


def load(store: RunSource, run: str, parent: Recording | None = None) -> Recording:
    """Loads a run. For a fork, `parent` spares loading the parent again if it is still the same."""
    return load_stored(store, run, known_parent=parent).recording


def load_stored(
    store: RunSource, run: str, length: int = _WHOLE, known_parent: Recording | None = None
) -> StoredRun:
    """Loads a run as it was when it had `length` entries."""
    import zstandard

    from runback.core.log.recording import Recording
    from runback.store.packs import Unpacker

    row = store.run(run)
    if row is None:
        raise Damaged(store.place, f"run {run} is missing")
    # What is left of a pruned run lies in its last entry.
    rows = store.entries(row.key, 0, _WHOLE if row.stage else length)
    entries = _verified(store, run, rows)
    opening = entries[0] if entries else None
    if not isinstance(opening, RunStarted) or opening.run != run:
        raise Damaged(store.place, f"run {run} has lost its beginning")
    pruning = entries[-1] if isinstance(entries[-1], ContentPruned) else None
    has_ended = any(isinstance(entry, RunEnded | RollbackMarker) for entry in entries)
    is_truncated = row.status != "running" and not has_ended and len(rows) < length
    if is_truncated or (row.stage and not pruning):
        raise Damaged(store.place, f"run {run} has lost its end")

    parent = None
    parent_values = None
    shared_steps = []
    if branch := opening.branch:
        parent, parent_values = _parent(store, run, row, branch, known_parent)
        shared_steps = [step for step in parent.records if step.number < branch.at]
    values = Unpacker(entries, [each.content for each in rows], store.blob, parent_values)
    entries, rows = entries[:length], rows[:length]
    timeline = Timeline(entries, shared_steps)
    never_expiring: frozenset[bytes] = frozenset()
    if pruning:
        never_expiring = frozenset(ref.digest for entry in entries for ref in lasting(entry))

    def read_verified(ref: Ref) -> bytes:
        try:
            data = values.read(ref)
        except (LookupError, TypeError, ValueError, zstandard.ZstdError, msgspec.MsgspecError):
            data = b""
        if digest_of(data) != ref.digest:
            raise Damaged(store.place, f"a value of run {run} does not match its hash")
        return data

    def read(ref: Ref) -> bytes:
        if ref.state == NOT_CAPTURED:
            raise Unavailable(f"A value that is needed was not captured in run {run}.")
        if not recording.has(ref):
            recording.require_content()
        return read_verified(ref)

    recording: Recording = Recording(
        opening=opening,
        entries=tuple(entries),
        timeline=timeline,
        records=timeline.path,
        read=read,
        spooled=partial(store.spooled, row.key),
        stored=values,
        delta_from=values.delta_from,
        length=len(rows),
        link=rows[-1].link,
        parent=parent,
        pruning=pruning,
        lasting=never_expiring,
        is_foreign=bool(row.bundle or (parent and parent.is_foreign)),
        has_files=row.bundle != WITHOUT_FILES and (not parent or parent.has_files),
    )
    return StoredRun(recording, values, read_verified)


def _parent(
    store: RunSource, run: str, row: RunRow, branch: ForkPoint, known: Recording | None
) -> tuple[Recording, Unpacker]:
    """Loads a fork's parent as it was when the fork was made."""
    from runback.store.packs import Unpacker

    older = store.run(branch.run)
    if (older and older.key >= row.key) or not 0 < branch.length < _WHOLE:
        raise Damaged(store.place, f"run {run} is older than its parent")
    if known and older and not (older.stage or known.worker_paths):
        is_same = (known.id, known.length, known.link) == (branch.run, branch.length, branch.link)
        if is_same and isinstance(known.stored, Unpacker):
            return known, known.stored
    parent = load_stored(store, branch.run, branch.length)
    links = [(parent.recording.length, parent.recording.link)]
    if parent.recording.pruning:
        # Pruning rebuilds the hash chain, and keeps the earlier links that forks refer to.
        links += parent.recording.pruning.former
    if (branch.length, branch.link) not in links:
        raise Damaged(store.place, f"run {branch.run} is not as it was when {run} was forked")
    return parent.recording, parent.values


def _verified(store: RunSource, run: str, rows: list[EntryRow]) -> list[Entry]:
    entries = []
    link = b""
    for place, row in enumerate(rows, 1):
        if type(row.entry) is not bytes or link_after(link, row.entry) != row.link:
            raise Damaged(store.place, f"the hash chain of run {run} breaks at entry {place}")
        link = row.link
        try:
            entries.append(unpack_entry(row.entry))
        except msgspec.MsgspecError as problem:
            raise Damaged(store.place, f"entry {place} of run {run}: {problem}") from None
    return entries
