"""Reads entries from the disk without following a link or blocking on a pipe.

Every entry is reached by its name from an open folder. So a folder that is swapped for a link in
the meantime cannot lead outside the workspace.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import TypeAlias

from runback.core.values.hashing import digest_of
from runback.workspace.descriptors import Descriptors
from runback.workspace.trees import TreeEntry

_TRIES = 3
_READ = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOCTTY", 0)
_MAX_RULE_BYTES = 10 << 20

Stamp: TypeAlias = tuple[int, int, int, int, int]
stamp_of: Callable[[os.stat_result], Stamp] = attrgetter(
    "st_mode", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns"
)
"""A stamp changes whenever a file does. A program can reset the mtime, but not the ctime."""


def open_folder(name: str, parent: int | None = None) -> int:
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


@contextmanager
def opened(root: str, path: str) -> Iterator[int]:
    """Opens the folder at `path` under `root`, one name at a time."""
    folder = open_folder(root)
    try:
        for name in filter(None, path.split("/")):
            parent, folder = folder, open_folder(name, folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


def names_in(folder: str) -> list[str]:
    """Lists a folder. A folder that cannot be listed counts as empty."""
    try:
        return os.listdir(folder)
    except OSError:
        return []


class EntryReader:
    """Describes entries of the disk. `keep` is given each file's content, and returns its
    digest."""

    def __init__(self, max_bytes: int, keep: Callable[[bytes], bytes] = digest_of) -> None:
        self._max_bytes = max_bytes
        self._keep = keep
        self._descriptors = Descriptors()

    def read(self, folder: int, name: str) -> tuple[TreeEntry, os.stat_result] | None:
        """Returns the entry with this name, or None. A folder's entry comes without its tree."""
        for _ in range(_TRIES):
            try:
                status = os.lstat(name, dir_fd=folder)
            except FileNotFoundError:
                return None
            try:
                if entry := self._entry(folder, name, status):
                    return entry, status
                reason = "it kept changing while it was read"
            except FileNotFoundError:
                return None
            except OSError as problem:
                reason = unreadable(problem)
        return gap(name, reason, status), status

    def _entry(self, folder: int, name: str, status: os.stat_result) -> TreeEntry | None:
        """Returns None if the file changed while it was read."""
        mode = status.st_mode
        encoded = os.fsencode(name)
        if stat.S_ISDIR(mode):
            return TreeEntry(encoded, "folder", mode=stat.S_IMODE(mode))
        if stat.S_ISLNK(mode):
            return TreeEntry(encoded, "link", os.readlink(encoded, dir_fd=folder))
        if not stat.S_ISREG(mode):
            return gap(name, "it is a special file (a pipe, socket or device)", None)
        if status.st_size > self._max_bytes:
            return gap(name, f"it is larger than {self._max_bytes:,} bytes", status)
        file = self._descriptors.open(folder, name, status, _READ | os.O_NOFOLLOW)
        after = status
        try:
            raw = _content(file, status.st_size)
            after = os.fstat(file)
        finally:
            self._descriptors.close(file, after)
        if stamp_of(after) != stamp_of(status) or len(raw) != status.st_size:
            return None
        # A restored file may have another owner, so it must not get the set-user or set-group bit.
        return TreeEntry(encoded, "file", self._keep(raw), mode & 0o777)


def gap(name: str, reason: str, status: os.stat_result | None) -> TreeEntry:
    """Returns the entry for something that cannot be captured. The reason is stored in the
    snapshot."""
    size_and_time = (status.st_size, status.st_mtime_ns) if status else None
    return TreeEntry(os.fsencode(name), "gap", reason=reason, size_and_time=size_and_time)


def unreadable(problem: OSError) -> str:
    return f"it is unreadable ({problem.strerror})"


def read_rules_file(name: str, folder: int | None = None, *, follow_link: bool = True) -> bytes:
    """Reads a file of ignore rules. As in git, a file that cannot be read counts as empty."""
    try:
        status = os.stat(name, dir_fd=folder, follow_symlinks=follow_link)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_RULE_BYTES:
            return b""
        file = os.open(name, _READ | (0 if follow_link else os.O_NOFOLLOW), dir_fd=folder)
        try:
            return _content(file, status.st_size)
        finally:
            os.close(file)
    except (OSError, ValueError):
        return b""


def _content(file: int, size: int) -> bytes:
    """Reads up to one byte more than `size`, so that the caller can tell that a file has grown."""
    raw = os.pread(file, size + 1, 0)
    while len(raw) < size:
        more = os.pread(file, size + 1 - len(raw), len(raw))
        if not more:
            break
        raw += more
    return raw
