"""Takes snapshots of a folder, and restores them.

A snapshot is named by its digest. Paths are relative to the workspace and separated by "/".
`scanning.py` turns the disk into a snapshot. A restore takes a new snapshot first, `planning.py`
compares that with the target, and `applying.py` makes the edits.
"""

from runback.workspace.differences import FileChange, changes, gaps
from runback.workspace.planning import RestorePlan
from runback.workspace.reachable import ReachableObjects
from runback.workspace.scratch import Scratch, make_scratch
from runback.workspace.workspace import Workspace

__all__ = [
    "FileChange",
    "ReachableObjects",
    "RestorePlan",
    "Scratch",
    "Workspace",
    "changes",
    "gaps",
    "make_scratch",
]
