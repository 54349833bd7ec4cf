"""What a run needs of the store besides its own rows."""

from __future__ import annotations

from collections.abc import Iterable

from runback.core.log.entries import Entry, Snapshot, StepRecord
from runback.core.log.recording import Recording
from runback.core.values.hashing import Ref
from runback.store.packs import refs_of


def values_of(recording: Recording) -> list[Ref]:
    """Those that it can still be asked for, with those that it shares or keeps for a fork."""
    if recording.pruning:
        return list(recording.pruning.values)
    return [ref for entry in _entries(recording) for ref in refs_of(entry)]


def snapshots_of(recording: Recording) -> set[bytes]:
    if not recording.has_files:
        return set()
    if recording.pruning:
        return set(recording.pruning.snapshots)
    found: set[bytes] = set()
    for entry in _entries(recording):
        if isinstance(entry, Snapshot):
            found.add(entry.digest)
        elif isinstance(entry, StepRecord):
            found.update(entry.files or ())
    return found


def _entries(recording: Recording) -> Iterable[Entry]:
    at = recording.opening.branch.at if recording.opening.branch else 0
    shared = recording.parent.records if recording.parent else ()
    return (*recording.entries, *(step for step in shared if step.number < at))
