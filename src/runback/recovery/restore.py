"""Restores the files of a run's workspace, without rolling the run back."""

from __future__ import annotations

import os

from runback.core.errors import Error
from runback.core.log.checkpoints import snapshot_id
from runback.core.log.rollbacks import Restoring
from runback.core.replay.outcomes import require_code
from runback.runtime.base.configuration import find_settings
from runback.store import Store
from runback.store.leases import Lease
from runback.store.objects import Objects
from runback.store.reader import load
from runback.store.writer import Writer


def restore(store: Store, run: str, snapshot: str, *, dry_run: bool) -> Restoring:
    """Restores the files to any snapshot of the run. Effects and history stay as they are."""
    from runback.runtime.extensions.workspace.restoring import Restorer, snapshots_of
    from runback.runtime.extensions.workspace.tracking import open_workspace

    with Lease.held(store, run):
        recording = load(store, run)
        require_code(recording, "restored")
        if recording.workspace is None:
            raise Error(f"Run {run} has no workspace.", "Record the run with `workspace=DIR`.")
        known = {snapshot_id(digest): digest for digest in snapshots_of(recording)}
        target = known.get(snapshot.strip().lower())
        if target is None:
            raise Error(
                f"Run {run} has no snapshot {snapshot!r}.",
                f"Its latest snapshots are: {', '.join(list(known)[-5:])}",
            )
        launch = recording.launch
        objects = Objects(store, keeps=not dry_run)
        settings = find_settings(launch.directory, launch.policy, recording.settings)
        workspace = open_workspace(os.fsdecode(recording.workspace.root), objects, settings)
        restorer = Restorer(recording, settings, workspace, objects, target)
        if dry_run:
            return restorer.preview()
        return restorer.restore(Writer.reopen(store, recording).commit_alone)
