"""Finds every object that some snapshots are made of."""

from __future__ import annotations

from collections.abc import Iterable

from runback.store.objects import Objects
from runback.workspace.trees import Listing, read_folder, read_head, read_root


class ReachableObjects:
    """A folder that several snapshots share is read once."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._folders: set[bytes] = set()
        self.found: set[bytes] = set()

    def add(self, snapshots: Iterable[bytes]) -> None:
        for snapshot in snapshots:
            self.found.add(snapshot)
            head = read_head(self._objects, snapshot)
            if self._is_new(head.tree):
                self._descend(read_root(self._objects, head), "")

    def _is_new(self, folder: bytes) -> bool:
        is_new = folder not in self._folders
        self._folders.add(folder)
        self.found.add(folder)
        return is_new

    def _descend(self, listing: Listing, path: str) -> None:
        for name, entry in listing.entries.items():
            if entry.kind == "file":
                self.found.add(entry.data)
            elif entry.kind == "folder" and self._is_new(entry.data):
                self._descend(read_folder(self._objects, entry, path + name), f"{path}{name}/")
