"""Deletes the blobs that no run needs, while runs go on.

All blobs are doomed first, and only then are the runs read. A run that writes meanwhile stores
again what it needs, which lifts the doom. The exception is a snapshot that is half taken, so files
are left alone while a run with a workspace is going.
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
    """Says why not, if some had to be left. Values that have just `expired` go in any case."""
    doom, files = maintenance.mark_blobs(store), ReachableObjects(Objects(store))
    values: set[bytes] = set()
    obstacle = None
    for row in store.runs({}):
        try:
            recording = load(store, row.id)
            values.update(ref.digest for ref in values_of(recording))
            files.add(snapshots_of(recording))
        except Damaged:
            maintenance.delete_marked_blobs(store, doom, ())
            return f"run {row.id} is damaged, and may need any of them (see: runback check)"
        if recording.workspace and is_held(row):
            obstacle = f"run {row.id} is going, and may need any of them"
    unused = doom.blobs - values - files.found
    going = unused.intersection(expired) if obstacle else unused
    if not maintenance.delete_marked_blobs(store, doom, going) and going:
        return "another prune is going"
    return obstacle if going != unused else None
