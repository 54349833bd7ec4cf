"""Finds every object that some snapshots are made of."""

from __future__ import annotations

from collections.abc import Iterable

from runback.store.objects import Objects
from runback.workspace.trees import Listing, read_folder, read_head, read_root


class ReachableObjects:
    """Collects digests in `found`. A folder that several snapshots share is read once."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._folders: set[bytes] = set()
        self.found: set[bytes] = set()

    def add(self, snapshots: Iterable[bytes]) -> None:
        for snapshot in snapshots:
            self.found.add(snapshot)
            head = read_head(self._objects, snapshot)
            if self._visit(head.tree):
                self._descend(read_root(self._objects, head), "")

    def _visit(self, folder: bytes) -> bool:
        """Adds a folder's digest, and returns whether the folder still has to be read."""
        is_new = folder not in self._folders
        self._folders.add(folder)
        self.found.add(folder)
        return is_new

    def _descend(self, listing: Listing, path: str) -> None:
        for name, entry in listing.entries.items():
            if entry.kind == "file":
                self.found.add(entry.data)
            elif entry.kind == "folder" and self._visit(entry.data):
                self._descend(read_folder(self._objects, entry, path + name), f"{path}{name}/")
