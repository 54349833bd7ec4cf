"""Compares two snapshots, and lists what a snapshot could not capture."""

from __future__ import annotations

import os
from collections.abc import Iterator

import msgspec

from runback.store.objects import Objects
from runback.workspace.names import joined
from runback.workspace.trees import Listing, TreeEntry, read_folder, read_head, read_root


class FileChange(msgspec.Struct, frozen=True):
    path: str
    change: str
    """One of "added", "modified" and "removed"."""


def changes(objects: Objects, old: bytes, new: bytes) -> list[FileChange]:
    """Returns the files, links and empty folders that differ, sorted by path. A path that either
    snapshot did not capture is left out."""
    if old == new:
        return []
    roots = (read_root(objects, read_head(objects, snapshot)) for snapshot in (old, new))
    return sorted(_between(objects, "", *roots), key=lambda change: change.path)


def gaps(objects: Objects, snapshot: bytes) -> list[tuple[str, str]]:
    """Returns the paths that could not be captured, each with the reason."""
    return [(os.fsdecode(path), reason) for path, reason in read_head(objects, snapshot).gaps]


def change_of(path: str, old: TreeEntry | None, new: TreeEntry | None) -> FileChange:
    if old is None:
        return FileChange(path, "added")
    if new is None:
        return FileChange(path, "removed")
    return FileChange(path, "modified")


def _between(objects: Objects, folder: str, old: Listing, new: Listing) -> Iterator[FileChange]:
    for name in {*old.entries, *new.entries} - old.ignored - new.ignored:
        before, after = old.entries.get(name), new.entries.get(name)
        if before == after or any(entry and entry.kind == "gap" for entry in (before, after)):
            continue
        path = joined(folder, name)
        under = read_folder(objects, before, path), read_folder(objects, after, path)
        yield from _between(objects, path, *under)
        if before and after:
            are_folders = before.kind == after.kind == "folder"
            is_listed = not are_folders or before.mode != after.mode
        else:
            # A folder that was added or removed shows through its contents, unless it is empty.
            is_listed = under == (Listing(), Listing())
        if is_listed:
            yield change_of(path, before, after)
