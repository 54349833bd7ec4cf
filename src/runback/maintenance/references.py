"""Lists the values and snapshots that a run needs the store to keep."""

from __future__ import annotations

from collections.abc import Iterable

from runback.core.log.entries import Entry, Snapshot, StepRecord
from runback.core.log.recording import Recording
from runback.core.values.hashing import Ref
from runback.store.packs import refs_of


def values_of(recording: Recording) -> list[Ref]:
    """Returns the values that the run can still be asked for, including those that it shares with
    its parent or keeps for a fork."""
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
    """Returns the run's own entries, and the steps that it shares with its parent."""
    branch = recording.opening.branch
    if not (branch and recording.parent):
        return recording.entries
    shared = [step for step in recording.parent.records if step.number < branch.at]
    return (*recording.entries, *shared)
