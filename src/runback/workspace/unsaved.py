"""Finds out what has happened to the entries that snapshots leave out.

Their contents were never saved, so a loss can only be reported. A snapshot holds their names, which
shows a removal. Any other change shows only in the times on the disk.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from runback.store.objects import Objects
from runback.workspace.disk import names_in
from runback.workspace.names import is_reserved, joined
from runback.workspace.trees import Listing, read_folder, read_head, read_root

_CACHES = re.compile(r"__pycache__|.*\.py[co]|\.(\w+_)?cache|\.coverage|\.DS_Store|.*-(wal|shm)")


def unsaved(objects: Objects, snapshot: bytes) -> Iterator[str]:
    """Yields the paths that existed and were left out of the snapshot, other than caches."""

    def below(folder: str, listing: Listing) -> Iterator[str]:
        yield from (joined(folder, n) for n in listing.ignored if not _CACHES.fullmatch(n))
        for name, entry in listing.entries.items():
            if entry.kind == "folder":
                path = joined(folder, name)
                yield from below(path, read_folder(objects, entry, path))

    return below("", read_root(objects, read_head(objects, snapshot)))


def holds_name(objects: Objects, snapshot: bytes, path: str) -> bool:
    """Whether the path existed when the snapshot was taken, as far as the snapshot shows."""
    listing = read_root(objects, read_head(objects, snapshot))
    for name in path.split("/"):
        if name not in listing.entries:
            return name in listing.ignored
        listing = read_folder(objects, listing.entries[name], name)
    return True


def harm_to(path: str, is_during: Callable[[int], bool]) -> str | None:
    """Describes what was lost from a file or folder during some period, or returns None.
    `is_during` says whether a time, in microseconds, is in that period."""
    with suppress(OSError):
        status = os.lstat(path)
        if stat.S_ISDIR(status.st_mode):
            if _has_lost_entries(path, is_during):
                return "something in it was removed"
            return None
        # A log is only appended to, so it has lost nothing.
        if is_during(status.st_ctime_ns // 1000) and not path.endswith(".log"):
            return "it was changed"
    return None


def _has_lost_entries(top: str, is_during: Callable[[int], bool]) -> bool:
    """Looks for a folder that changed although none of its entries did, which means that an entry
    was removed."""
    for folder, inner, _ in os.walk(top):
        inner[:] = [n for n in inner if not (_CACHES.fullmatch(n) or is_reserved(n))]
        if is_during(os.lstat(folder).st_mtime_ns // 1000):
            times = (os.lstat(os.path.join(folder, n)).st_ctime_ns for n in names_in(folder))
            if not any(is_during(time // 1000) for time in times):
                return True
    return False
