"""Snapshots of a folder, and putting it back.

A snapshot is named by its digest. Paths are relative to the workspace and separated by "/".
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
