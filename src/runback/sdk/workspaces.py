"""Gives a run its workspace. The code for workspaces is imported only by a run that has one."""

from __future__ import annotations

from runback.core.log.recording import Recording
from runback.runtime.extensions.workspace.observer import observe_workspace
from runback.runtime.state.run import RunContext
from runback.store import Store, open_store


def check_workspace(root: str, store: str) -> None:
    """Checks that a folder can be a workspace, before any run is created.

    Args:
        root: The folder.
        store: The path or URL of the store that will hold its snapshots.

    Raises:
        Error: If the folder cannot be a workspace.
    """
    from runback.store.objects import Objects
    from runback.workspace import Workspace

    Workspace(root, Objects(open_store(store)))


def bring_workspace(store: Store, recording: Recording) -> None:
    """Recreates the workspace of a run that is about to be resumed, if this machine lacks it.

    Args:
        store: The store that holds the snapshots.
        recording: The run so far. Nothing happens if it has no workspace.
    """
    if recording.workspace:
        from runback.runtime.extensions.workspace.restoring import recreate_if_missing

        recreate_if_missing(store, recording)


def follow_workspace(run: RunContext, root: str) -> None:
    """Takes the first snapshot of a folder, and has the run take more at its steps.

    Args:
        run: A run that is being recorded.
        root: The folder.

    Raises:
        Error: If the folder cannot be a workspace.
    """
    from runback.runtime.extensions.workspace.tracking import WorkspaceTracker

    with run.control.lock:
        observe_workspace(run, WorkspaceTracker.start(run, run.recorder.store, root))
        run.recorder.commit()
