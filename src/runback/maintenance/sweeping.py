"""Deletes the blobs that no run needs, and is safe while runs are active.

Every blob is marked for deletion first, and only then are the runs read. A run that writes in the
meantime stores the blobs that it needs again, which clears their marks. That does not cover a
snapshot which is half taken, so files are left alone while a run with a workspace is active.
"""

from __future__ import annotations

from collections.abc import Collection

from runback.maintenance.references import snapshots_of, values_of
from runback.store import Store, maintenance
from runback.store.database import Damaged
from runback.store.leases import is_held
from runback.store.objects import Objects
from runback.store.reader import load
from runback.workspace import ReachableObjects


def sweep(store: Store, expired: Collection[bytes]) -> str | None:
    """Returns why some unused blobs had to be left, or None. The `expired` values are deleted even
    while a workspace is in use."""
    marks = maintenance.mark_blobs(store)
    files = ReachableObjects(Objects(store))
    values: set[bytes] = set()
    obstacle = None
    for row in store.runs({}):
        try:
            recording = load(store, row.id)
            values.update(ref.digest for ref in values_of(recording))
            files.add(snapshots_of(recording))
        except Damaged:
            maintenance.delete_marked_blobs(store, marks, ())
            return f"run {row.id} is damaged, and may need any of them (see: runback check)"
        if recording.workspace and is_held(row):
            obstacle = f"run {row.id} is active, and may need any of them"
    unused = marks.blobs - values - files.found
    to_delete = unused.intersection(expired) if obstacle else unused
    is_ours = maintenance.delete_marked_blobs(store, marks, to_delete)
    if to_delete and not is_ours:
        return "another prune is running"
    return obstacle if to_delete != unused else None
