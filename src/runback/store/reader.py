"""Reads runs back, and trusts nothing that it has not checked against a hash."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import msgspec
import zstandard

from runback.core.errors import Error, Unavailable
from runback.core.log.entries import (
    ContentPruned,
    Entry,
    ForkPoint,
    RollbackMarker,
    RunEnded,
    RunStarted,
    link_after,
    moment,
    unpack_entry,
)
from runback.core.log.recording import Recording
from runback.core.log.retention import STAGES, lasting
from runback.core.log.timeline import Timeline
from runback.core.records import STATUSES, Run
from runback.core.values.hashing import NOT_CAPTURED, Ref, digest_of
from runback.store.database import Damaged
from runback.store.leases import is_held
from runback.store.packs import Unpacker
from runback.store.sql import WITHOUT_FILES, EntryRow, RunRow, RunSource, Store

_SHOWN = 5
_WHOLE = 1 << 32


def find_run(store: Store, name: str) -> Run:
    """A run by its id, a unique prefix of it, or `last`."""
    name = name.strip().encode(errors="replace").decode()
    row = store.last_recorded() if name.lower() == "last" else store.run(name)
    rows = [row] if row else store.runs_starting(name, _SHOWN + 1) if name else []
    rows = rows or (store.runs_starting(name.lower(), _SHOWN + 1) if name else [])
    if len(rows) == 1:
        return _run(store, rows[0])
    if rows:
        ids = ", ".join(row.id for row in rows[:_SHOWN]) + ", ..." * (len(rows) > _SHOWN)
        raise Error(f"{name!r} is ambiguous: it starts the ids {ids}.", "Give more of the id.")
    if not store.runs({}, limit=1):
        raise Error(
            f"There is no run {name!r}: the store at {store.place} is empty.",
            "Record one with: runback record -- python agent.py",
        )
    raise Error(f"There is no run {name!r} in {store.place}.", "List the runs with: runback runs")


def list_runs(
    store: Store, tags: Mapping[str, str], status: str | None, limit: int | None
) -> list[Run]:
    if status is not None and status not in STATUSES:
        raise Error(f"{status!r} is not a status.", f"Use one of: {', '.join(STATUSES)}.")
    if status not in ("running", "interrupted"):
        return [_run(store, row) for row in store.runs(tags, [status] if status else [], limit)]
    runs = (_run(store, row) for row in store.runs(tags, ["running", "interrupted"]))
    return [run for run in runs if run.status == status][:limit]


def runs_under(store: Store, token: str) -> list[Run]:
    return [_run(store, row) for row in store.runs_under(token)]


def _run(store: Store, row: RunRow) -> Run:
    return Run(
        id=row.id,
        name=row.name,
        status="interrupted" if row.status == "running" and not is_held(row) else row.status,
        started=moment(row.started),
        ended=None if row.ended is None else moment(row.ended),
        tags=MappingProxyType(row.tags),
        parent=row.parent,
        step_count=row.steps,
        kept=STAGES[row.stage % len(STAGES)],
        is_pinned=bool(row.pinned),
        home=row.home or None,
        _load=partial(load, store, row.id),
    )


class StoredRun(NamedTuple):
    """A run with what upkeep needs besides: `read` also gives what it only holds for its forks."""

    recording: Recording
    values: Unpacker
    read: Callable[[Ref], bytes]


def load(store: RunSource, run: str) -> Recording:
    return load_stored(store, run).recording


def load_stored(store: RunSource, run: str, length: int = _WHOLE) -> StoredRun:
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
    is_cut = row.status != "running" and not has_ended and len(rows) < length
    if is_cut or (row.stage and not pruning):
        raise Damaged(store.place, f"run {run} has lost its end")

    parent, steps = None, []
    if branch := opening.branch:
        parent = _parent(store, run, row, branch)
        steps = [step for step in parent.recording.records if step.number < branch.at]
    values = Unpacker(entries, [r.content for r in rows], store.blob, parent and parent.values)
    entries, rows = entries[:length], rows[:length]
    timeline = Timeline(entries, steps)

    def held(ref: Ref) -> bytes:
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
        return held(ref)

    recording: Recording = Recording(
        opening=opening,
        entries=tuple(entries),
        timeline=timeline,
        records=timeline.path,
        read=read,
        spooled=partial(store.spooled, row.key),
        stored=values,
        length=len(rows),
        link=rows[-1].link,
        parent=parent and parent.recording,
        pruning=pruning,
        lasting=frozenset(r.digest for e in entries for r in lasting(e))
        if pruning
        else frozenset(),
        is_foreign=bool(row.bundle or (parent and parent.recording.is_foreign)),
        has_files=row.bundle != WITHOUT_FILES and (not parent or parent.recording.has_files),
    )
    return StoredRun(recording, values, held)


def _parent(store: RunSource, run: str, row: RunRow, branch: ForkPoint) -> StoredRun:
    older = store.run(branch.run)
    if (older and older.key >= row.key) or not 0 < branch.length < _WHOLE:
        raise Damaged(store.place, f"run {run} is older than its parent")
    parent = load_stored(store, branch.run, branch.length)
    pruning = parent.recording.pruning
    links = (parent.recording.length, parent.recording.link), *(pruning.former if pruning else ())
    if (branch.length, branch.link) not in links:
        raise Damaged(store.place, f"run {branch.run} is not as it was when {run} was forked")
    return parent


def _verified(store: RunSource, run: str, rows: list[EntryRow]) -> list[Entry]:
    entries, link = [], b""
    for place, row in enumerate(rows, 1):
        if type(row.entry) is not bytes or (link := link_after(link, row.entry)) != row.link:
            raise Damaged(store.place, f"the hash chain of run {run} breaks at entry {place}")
        try:
            entries.append(unpack_entry(row.entry))
        except msgspec.MsgspecError as problem:
            raise Damaged(store.place, f"entry {place} of run {run}: {problem}") from None
    return entries
