"""Takes a run and its forks to their stages, so that each fork that remains stays whole."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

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


def families(rows: Sequence[RunRow]) -> list[list[RunRow]]:
    """Each starts with the run from which the others come."""
    family_of: dict[str, list[RunRow]] = {}
    found: list[list[RunRow]] = []
    for row in sorted(rows, key=lambda row: row.key):
        if (family := family_of.get(row.parent or "")) is None:
            found.append(family := [])
        family.append(row)
        family_of[row.id] = family
    return found


def descendants(family: Sequence[RunRow], run: str) -> list[RunRow]:
    ids, found = {run}, []
    for row in family:
        if row.parent in ids:
            ids.add(row.id)
            found.append(row)
    return found


class ForkTree:
    def __init__(self, store: Store, rows: Sequence[RunRow], stages: Mapping[str, int]) -> None:
        """`stages` holds what each is to come to."""
        self._rows, self._stages = rows, stages
        self._stored: dict[str, StoredRun] = {row.id: load_stored(store, row.id) for row in rows}

    def holdings(self, run: str) -> list[Ref]:
        """The values that it has before it is rewritten."""
        return values_of(self._stored[run].recording)

    def rewrites(self, time: int) -> Iterator[Rewrite]:
        """For each run that moves on, and each pruned one that kept something for such a run."""
        moving = {row.id for row in self._rows if self._stages[row.id] != row.stage}
        for row in self._rows:
            line = {row.id, *(fork.id for fork in descendants(self._rows, row.id))}
            if self._stages[row.id] != CONTENT and line & moving:
                yield self.rewrite(row, time)

    def rewrite(self, row: RunRow, time: int) -> Rewrite:
        recording, stage = self._stored[row.id].recording, self._stages[row.id]
        forks = [self._stored[fork.id] for fork in descendants(self._rows, row.id)]
        shared = [(_shared_below(f.recording, row.id), self._stages[f.recording.id]) for f in forks]

        def stage_of(entry: Entry) -> int:
            number = entry.number if isinstance(entry, StepRecord) else 1 << 62
            return min([stage, *(theirs for below, theirs in shared if number < below)])

        entries = [reduced(entry, stage_of(entry)) for entry in recording.entries]
        whole = [fork for fork in forks if self._stages[fork.recording.id] == CONTENT]
        lasts = {ref.digest: ref for entry in entries for ref in lasting(entry)}
        kept = lasts | {ref.digest: ref for ref in _lent(recording, whole)}
        pruning = ContentPruned(
            time=time,
            stage=stage,
            values=tuple(kept.values()),
            snapshots=tuple(sorted(_lent_snapshots(recording, whole))),
            former=_former_links(recording, forks) if stage >= METADATA else (),
        )
        blobs: dict[bytes, bytes] = {}
        values = _values(self._stored[row.id], kept, set(lasts))
        content = Packer().pack(pruning, values, blobs)
        rows = _chained([*entries, pruning])
        rows[-1] = rows[-1]._replace(content=content)
        assert isinstance(entries[0], RunStarted)
        return Rewrite(row, entries[0], stage, rows, blobs)


def _shared_below(fork: Recording, run: str) -> int:
    """The first step of `run` that this descendant does not share."""
    assert fork.opening.branch and fork.parent
    at = fork.opening.branch.at
    return at if fork.parent.id == run else min(at, _shared_below(fork.parent, run))


def _lent(recording: Recording, forks: Sequence[StoredRun]) -> list[Ref]:
    """The values that these forks refer to, or have stored their own as changes to."""
    wanted = {ref.digest for fork in forks for ref in values_of(fork.recording)}
    wanted.update(digest for fork in forks for digest in fork.values.bases())
    return [ref for ref in values_of(recording) if ref.digest in wanted]


def _lent_snapshots(recording: Recording, forks: Sequence[StoredRun]) -> set[bytes]:
    wanted = {digest for fork in forks for digest in snapshots_of(fork.recording)}
    return wanted & snapshots_of(recording)


def _former_links(
    recording: Recording, forks: Sequence[StoredRun]
) -> tuple[tuple[int, bytes], ...]:
    branches = (fork.recording.opening.branch for fork in forks)
    pins = {(pin.length, pin.link) for pin in branches if pin and pin.run == recording.id}
    return tuple(sorted({*pins, (recording.length, recording.link)}))


def _values(stored: StoredRun, refs: Mapping[bytes, Ref], common: set[bytes]) -> dict[bytes, Value]:
    strands = DeltaBases()
    return {
        digest: strands.add(Rope([stored.read(ref)]))._replace(is_common=digest in common)
        for digest, ref in refs.items()
    }


def _chained(entries: Sequence[Entry]) -> list[EntryRow]:
    rows, link = [], b""
    for packed in map(pack_entry, entries):
        rows.append(EntryRow(packed, link := link_after(link, packed), None))
    return rows
