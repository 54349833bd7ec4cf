"""Copies runs to another store, and hands over the right to go on with them.

No transaction spans two stores, so a handover takes three: the other store gets a copy that cannot
go on, this store's run is marked as a copy, and the other's mark is lifted. Wherever that is cut
short, at most one of the two can go on, and doing it again finishes it.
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


class Copied(msgspec.Struct, frozen=True):
    run: str
    home: str
    """The store in which it can go on."""


class CopyReport(Reportable, frozen=True):
    """The report of a copy."""

    to: str
    runs: tuple[Copied, ...]
    """With the ancestors of forks, parents first."""


def copy(source: Store, target: Store, runs: Sequence[str], *, stay: bool) -> CopyReport:
    if source is target:
        raise Error(f"The runs are in {target.place} already.", "Give --to another store.")
    for run in () if stay else runs:
        if group := groups.group_of(source, run):
            raise Error(
                f"Run {run} is in the group {group.name}, which is rolled back within one store.",
                "Copy it only to be read, replayed and forked, with: --stay",
            )
    # A store that is out of reach should leave no trace in the runs.
    target.database.write([])
    rows = run_payload.with_ancestors(source, runs)
    for row in (row for row in rows if row.id in runs):
        if stay or row.home or row.stage:
            _send(source, target, row.id)
        else:
            _hand_over(source, target, row.id)
        if not stay:
            _finish(source, target, row.id)
    homes = (Copied(row.id, _row(target, row.id).home or target.place) for row in rows)
    return CopyReport(target.place, tuple(homes))


def _hand_over(source: Store, target: Store, run: str) -> None:
    if there := target.run(run):
        if not there.home:
            what = f"{target.place} has a run {run} of its own, or this store has two names."
            raise Error(what, _HINT)
        if there.stage:
            raise Error(f"Run {run} has been pruned in {target.place}.", _HINT)
    with Lease.held(source, run) as lease:
        # A writer whose lease ran out may still be alive. Only an entry fences it off.
        writer, note = Writer.reopen(source, load(source, run)), Value.of(encode([target.place]))
        writer.add(Note("copies", note.ref), [note])
        writer.commit()
        _send(source, target, run)
        if target.length(_row(target, run).key) != source.length(_row(source, run).key):
            raise taken_over(run)
        importing.await_handover(target, run, lease.token)
        importing.give_up(source, run, lease.token, target.place)
        if (row := _row(source, run)).token != lease.token or not row.home:
            raise taken_over(run)


def _finish(source: Store, target: Store, run: str) -> None:
    if (row := _row(source, run)).home:
        importing.accept_handover(target, run, row.token)


def _send(source: Store, target: Store, run: str) -> None:
    """Leaves the run and its ancestors in the target, as copies that cannot go on."""
    rows = run_payload.with_ancestors(source, [run])
    copies = [_copy_of(source, row, rows) for row in rows]
    older = [(copy, row) for copy in copies if (row := target.run(copy.row.id)) and row.home]
    for copy, row in older:
        if row.started == copy.row.started and not (row.stage or copy.row.stage):
            _catch_up(source, target, copy, row)
    if new := [copy for copy in copies if run_payload.is_new(target, copy, source, _HINT)]:
        made = {digest: data for copy in new for digest, data in copy.blobs.items()}
        with _blobs_sent(source, target, new):
            importing.add_copies(target, new, made)


def _copy_of(source: Store, row: RunRow, among: Sequence[RunRow]) -> RunCopy:
    for damage in RunChecker(source).of_run(row):
        raise Damaged(source.place, f"in run {row.id}, {damage.what}")
    copy = run_payload.copy_of(source, row, among, with_files=True)
    home = row.home or source.place
    return replace(copy, row=replace(copy.row, bundle=row.bundle, pinned=row.pinned, home=home))


def _catch_up(source: Store, target: Store, copy: RunCopy, there: RunRow) -> None:
    length = target.length(there.key)
    if length > len(copy.entries) and _row(source, there.id).home:
        return
    last = target.entries(there.key, length - 1, length)
    if [row.link for row in last] != [row.link for row in copy.entries[length - 1 : length]]:
        raise Error(f"Run {there.id} has gone another way in {target.place}.", _HINT)
    if length < len(copy.entries):
        with _blobs_sent(source, target, [copy]):
            importing.catch_up(target, there.key, length, copy)


@contextmanager
def _blobs_sent(source: Store, target: Store, copies: Sequence[RunCopy]) -> Iterator[None]:
    """Sends the blobs before the rows that name them, and looks again afterwards, since a prune
    in between finds no run that needs them."""
    digests = source.stored_blobs(list(set(run_payload.needed(source, copies))))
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
