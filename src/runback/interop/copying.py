"""Copies runs to another store, and transfers the right to resume them.

A run can be resumed or rolled back only in its *home* store. No transaction spans two stores, so a
handover takes three: the target gets the run marked as a copy, the source's run is marked as a
copy, and the target's mark is removed. Wherever that is interrupted, at most one of the two can be
resumed, and copying again finishes the handover.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import msgspec
from msgspec.structs import replace

from runback.core.codec import encode
from runback.core.errors import Error
from runback.core.log.entries import Note
from runback.core.reports import Reportable
from runback.core.values.hashing import Value
from runback.interop import run_payload
from runback.maintenance.checking import RunChecker
from runback.store import Store, groups, importing
from runback.store.database import Damaged
from runback.store.importing import RunCopy
from runback.store.leases import Lease, taken_over
from runback.store.reader import load
from runback.store.sql import RunRow
from runback.store.writer import Writer

_BATCH = 64
_HINT = "Copy it to another store."


class CopiedRun(msgspec.Struct, frozen=True):
    run: str
    home: str
    """The store in which the run can be resumed."""


class CopyReport(Reportable, frozen=True):
    """The report of a copy."""

    to: str
    runs: tuple[CopiedRun, ...]
    """The runs and the ancestors of any forks among them, parents first."""


def copy(source: Store, target: Store, runs: Sequence[str], *, stay: bool) -> CopyReport:
    if source is target:
        raise Error(f"The runs are in {target.place} already.", "Name another store with `to=`.")
    if not stay:
        _require_no_group(source, runs)
    # An empty write fails early if the target is unreachable, before any run has been changed.
    target.database.write([])
    rows = run_payload.with_ancestors(source, runs)
    for row in rows:
        if row.id not in runs:
            continue
        if stay or row.home or row.stage:
            _send(source, target, row.id)
        else:
            _hand_over(source, target, row.id)
        if not stay:
            _finish(source, target, row.id)
    homes = (CopiedRun(row.id, _row(target, row.id).home or target.place) for row in rows)
    return CopyReport(target.place, tuple(homes))


def _require_no_group(store: Store, runs: Sequence[str]) -> None:
    for run in runs:
        if group := groups.group_of(store, run):
            raise Error(
                f"Run {run} is in the group {group.name}, which is rolled back within one store.",
                "Use `stay=True` to make a copy that can only be read, replayed and forked.",
            )


def _hand_over(source: Store, target: Store, run: str) -> None:
    if existing := target.run(run):
        if not existing.home:
            what = f"{target.place} has a run {run} of its own, or this store has two names."
            raise Error(what, _HINT)
        if existing.stage:
            raise Error(f"Run {run} has been pruned in {target.place}.", _HINT)
    with Lease.held(source, run) as lease:
        # A writer whose lease expired may still be alive, and only a new entry fences it off.
        writer = Writer.reopen(source, load(source, run))
        note = Value.of(encode([target.place]))
        writer.add(Note("copies", note.ref), [note])
        writer.commit()
        _send(source, target, run)
        if target.length(_row(target, run).key) != source.length(_row(source, run).key):
            raise taken_over(run)
        importing.await_handover(target, run, lease.token)
        importing.give_up(source, run, lease.token, target.place)
        row = _row(source, run)
        if row.token != lease.token or not row.home:
            raise taken_over(run)


def _finish(source: Store, target: Store, run: str) -> None:
    row = _row(source, run)
    if row.home:
        importing.accept_handover(target, run, row.token)


def _send(source: Store, target: Store, run: str) -> None:
    """Puts the run and its ancestors in the target, as copies that cannot be resumed."""
    rows = run_payload.with_ancestors(source, [run])
    copies = [_copy_of(source, row, rows) for row in rows]
    for copy in copies:
        row = target.run(copy.row.id)
        if row is None or not row.home:
            continue
        if row.started == copy.row.started and not (row.stage or copy.row.stage):
            _catch_up(source, target, copy, row)
    new = [copy for copy in copies if run_payload.is_new(target, copy, source, _HINT)]
    if new:
        made = {digest: data for copy in new for digest, data in copy.blobs.items()}
        with _blobs_sent(source, target, new):
            importing.add_copies(target, new, made)
    importing.merge_scores(target, [copy for copy in copies if copy not in new])


def _copy_of(source: Store, row: RunRow, among: Sequence[RunRow]) -> RunCopy:
    for damage in RunChecker(source).of_run(row):
        raise Damaged(source.place, f"in run {row.id}, {damage.what}")
    copy = run_payload.copy_of(source, row, among, with_files=True)
    home = row.home or source.place
    return replace(copy, row=replace(copy.row, bundle=row.bundle, pinned=row.pinned, home=home))


def _catch_up(source: Store, target: Store, copy: RunCopy, existing: RunRow) -> None:
    """Adds to an earlier copy in the target the entries that the run has gained since."""
    length = target.length(existing.key)
    if length > len(copy.entries) and _row(source, existing.id).home:
        return
    last = target.entries(existing.key, length - 1, length)
    if [row.link for row in last] != [row.link for row in copy.entries[length - 1 : length]]:
        raise Error(f"Run {existing.id} has a different history in {target.place}.", _HINT)
    if length < len(copy.entries):
        with _blobs_sent(source, target, [copy]):
            importing.catch_up(target, existing.key, length, copy)


@contextmanager
def _blobs_sent(source: Store, target: Store, copies: Sequence[RunCopy]) -> Iterator[None]:
    """Sends blobs before the block writes the rows that refer to them, and checks again after.

    A prune in between would delete the blobs, because no run in the target needs them yet.
    """
    digests = source.stored_blobs(list(set(run_payload.referenced_blobs(source, copies))))
    _send_blobs(source, target, digests)
    yield
    _send_blobs(source, target, digests)


def _send_blobs(source: Store, target: Store, digests: set[bytes]) -> None:
    missing = iter(digests - target.held_blobs(list(digests)))
    while some := list(islice(missing, _BATCH)):
        target.add_blobs({d: data for d in some if (data := source.blob(d)) is not None})


def _row(store: Store, run: str) -> RunRow:
    if (row := store.run(run)) is None:
        raise Error(f"Run {run} has just been erased from {store.place}.")
    return row
