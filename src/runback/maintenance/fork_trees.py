"""Rewrites a run and its forks to their retention stages, so that each remaining fork stays whole.

A *fork tree* is a run with all its forks and their forks. A fork stores only its own steps and
refers to its ancestors for the rest. So a pruned run keeps, in its last entry, the values and
snapshots that its unpruned forks still need, and is rewritten again when those forks are pruned.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from runback.core.log.entries import (
    ContentPruned,
    Entry,
    RunStarted,
    StepRecord,
    link_after,
    pack_entry,
)
from runback.core.log.recording import Recording
from runback.core.log.retention import CONTENT, METADATA, lasting, reduced
from runback.core.values.hashing import DeltaBases, Ref, Value
from runback.core.values.rope import Rope
from runback.maintenance.references import snapshots_of, values_of
from runback.store import Store
from runback.store.maintenance import Rewrite
from runback.store.packs import Packer
from runback.store.reader import StoredRun, load_stored
from runback.store.sql import EntryRow, RunRow


def group_by_tree(rows: Sequence[RunRow]) -> list[list[RunRow]]:
    """Groups runs into fork trees. Each tree is sorted oldest first, so it starts with its root."""
    tree_of: dict[str, list[RunRow]] = {}
    trees: list[list[RunRow]] = []
    for row in sorted(rows, key=lambda row: row.key):
        if row.parent is not None and row.parent in tree_of:
            tree = tree_of[row.parent]
        else:
            tree = []
            trees.append(tree)
        tree.append(row)
        tree_of[row.id] = tree
    return trees


def descendants(tree: Sequence[RunRow], run: str) -> list[RunRow]:
    """Returns the run's forks and their forks. The rows must be sorted oldest first."""
    ids = {run}
    found = []
    for row in tree:
        if row.parent in ids:
            ids.add(row.id)
            found.append(row)
    return found


class ForkTree:
    def __init__(self, store: Store, rows: Sequence[RunRow], stages: Mapping[str, int]) -> None:
        """`stages` holds the stage that each run is to reach, by id."""
        self._rows = rows
        self._stages = stages
        self._stored: dict[str, StoredRun] = {row.id: load_stored(store, row.id) for row in rows}

    def values_held(self, run: str) -> list[Ref]:
        """Returns the values that the run holds before it is rewritten."""
        return values_of(self._stored[run].recording)

    def rewrites(self, time: int) -> Iterator[Rewrite]:
        """Yields a rewrite for each run whose stage advances, and for each pruned ancestor of such
        a run."""
        advancing = {row.id for row in self._rows if self._stages[row.id] != row.stage}
        for row in self._rows:
            subtree = {row.id, *(fork.id for fork in descendants(self._rows, row.id))}
            if self._stages[row.id] != CONTENT and subtree & advancing:
                yield self.rewrite(row, time)

    def rewrite(self, row: RunRow, time: int) -> Rewrite:
        recording = self._stored[row.id].recording
        stage = self._stages[row.id]
        forks = [self._stored[fork.id] for fork in descendants(self._rows, row.id)]
        shared = [
            (_first_unshared_step(f.recording, row.id), self._stages[f.recording.id]) for f in forks
        ]

        def stage_of(entry: Entry) -> int:
            """A step keeps as much as the least pruned fork that shares it."""
            if not isinstance(entry, StepRecord):
                return stage
            fork_stages = [fork_stage for end, fork_stage in shared if entry.number < end]
            return min([stage, *fork_stages])

        entries = [reduced(entry, stage_of(entry)) for entry in recording.entries]
        unpruned_forks = [fork for fork in forks if self._stages[fork.recording.id] == CONTENT]
        never_expiring = {ref.digest: ref for entry in entries for ref in lasting(entry)}
        kept = never_expiring | {
            ref.digest: ref for ref in _values_needed_by(recording, unpruned_forks)
        }
        pruning = ContentPruned(
            time=time,
            stage=stage,
            values=tuple(kept.values()),
            snapshots=tuple(sorted(_snapshots_needed_by(recording, unpruned_forks))),
            former=_former_links(recording, forks) if stage >= METADATA else (),
        )
        blobs: dict[bytes, bytes] = {}
        values = _values(self._stored[row.id], kept, set(never_expiring))
        content = Packer().pack(pruning, values, blobs)
        rows = _chained([*entries, pruning])
        rows[-1] = rows[-1]._replace(content=content)
        assert isinstance(entries[0], RunStarted)
        return Rewrite(row, entries[0], stage, rows, blobs)


def _first_unshared_step(fork: Recording, run: str) -> int:
    """Returns the number of the first step of `run` that this descendant does not share."""
    assert fork.opening.branch and fork.parent
    at = fork.opening.branch.at
    return at if fork.parent.id == run else min(at, _first_unshared_step(fork.parent, run))


def _values_needed_by(recording: Recording, forks: Sequence[StoredRun]) -> list[Ref]:
    """Returns the run's values that these forks refer to, or use as the bases of deltas."""
    wanted = {ref.digest for fork in forks for ref in values_of(fork.recording)}
    wanted.update(digest for fork in forks for digest in fork.values.bases())
    return [ref for ref in values_of(recording) if ref.digest in wanted]


def _snapshots_needed_by(recording: Recording, forks: Sequence[StoredRun]) -> set[bytes]:
    wanted = {digest for fork in forks for digest in snapshots_of(fork.recording)}
    return wanted & snapshots_of(recording)


def _former_links(
    recording: Recording, forks: Sequence[StoredRun]
) -> tuple[tuple[int, bytes], ...]:
    """Returns the links of the old hash chain by which forks recognise their parent."""
    branches = (fork.recording.opening.branch for fork in forks)
    links = {
        (branch.length, branch.link) for branch in branches if branch and branch.run == recording.id
    }
    return tuple(sorted({*links, (recording.length, recording.link)}))


def _values(stored: StoredRun, refs: Mapping[bytes, Ref], common: set[bytes]) -> dict[bytes, Value]:
    bases = DeltaBases()
    return {
        digest: replace(bases.add(Rope([stored.read(ref)])), is_common=digest in common)
        for digest, ref in refs.items()
    }


def _chained(entries: Sequence[Entry]) -> list[EntryRow]:
    rows = []
    link = b""
    for packed in map(pack_entry, entries):
        link = link_after(link, packed)
        rows.append(EntryRow(packed, link, None))
    return rows
