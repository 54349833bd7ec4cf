"""Collects what goes with a run that leaves its store, in a bundle or as a copy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from runback.core.errors import Error
from runback.maintenance.fork_trees import ForkTree
from runback.maintenance.references import snapshots_of, values_of
from runback.query.scores import history
from runback.runtime.base.clock import now
from runback.store import Store
from runback.store.importing import RunCopy
from runback.store.objects import Objects
from runback.store.reader import load, load_stored
from runback.store.sql import WITH_FILES, WITHOUT_FILES, EntryRow, RunRow, RunSource
from runback.workspace import ReachableObjects


def with_ancestors(store: Store, runs: Sequence[str]) -> list[RunRow]:
    """Returns the rows of these runs and of the runs they were forked from, parents first."""
    found: dict[str, RunRow] = {}
    for run in runs:
        while run and run not in found:
            row = store.run(run)
            if row is None:
                break
            found[run] = row
            run = row.parent or ""
    return sorted(found.values(), key=lambda row: row.key)


def copy_of(store: Store, row: RunRow, among: Sequence[RunRow], with_files: bool) -> RunCopy:
    """Returns a run's rows, without its lease. `among` is all the runs that leave together."""
    recording = load(store, row.id)
    entries: Sequence[EntryRow] = store.entries(row.key, 0, recording.length)
    blobs: Mapping[bytes, bytes] = {}
    if row.stage:
        # A pruned run may still hold content for forks that do not leave with it.
        stages = {each.id: each.stage for each in among}
        _, _, _, entries, blobs = ForkTree(store, among, stages).rewrite(row, now())
    unfinished = (step.number for step in recording.every_step if step.status == "unknown")
    spools = {number: parts for number in unfinished if (parts := store.spooled(row.key, number))}
    bundle_state = WITH_FILES if with_files and recording.has_files else WITHOUT_FILES
    row = replace(
        row, owner="", token="", expires=0, is_leased=0, pinned=0, bundle=bundle_state, home=""
    )
    return RunCopy(row, list(entries), spools, dict(blobs), history(store, [row.id]))


def referenced_blobs(source: RunSource, copies: Sequence[RunCopy]) -> Iterator[bytes]:
    """Yields the digest of every blob that these runs refer to."""
    files = ReachableObjects(Objects(source, keeps=False))
    for copy in copies:
        recording = load(source, copy.row.id)
        files.add(snapshots_of(recording))
        yield from (ref.digest for ref in values_of(recording))
        yield from copy.blobs
    yield from files.found


def is_new(store: Store, copy: RunCopy, source: RunSource, hint: str) -> bool:
    """Whether the store lacks the run. Raises an error if the run cannot be added there."""
    run = copy.row.id
    if (held := store.run(run)) is None:
        branch = load(source, run).opening.branch
        if branch and store.run(branch.run):
            parent = load_stored(store, branch.run, branch.length).recording
            theirs = load(source, branch.run)
            lacks_files = theirs.has_files and theirs.workspace and not parent.has_files
            if parent.pruning or parent.link != branch.link or lacks_files:
                raise Error(f"Run {run} needs more of run {branch.run} than this store has.", hint)
        return True
    if held.started != copy.row.started:
        raise Error(f"The store has another run with the id {run}.", hint)
    return False
