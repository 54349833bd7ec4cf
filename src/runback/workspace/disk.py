"""Reads entries of the disk without following a link or waiting on a pipe.

Everything is reached from an open folder by one name, so a folder that is swapped for a link
meanwhile cannot lead outside the workspace.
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
"""A program can put back the time of modification, but not the time of change."""


def open_folder(name: str, parent: int | None = None) -> int:
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


@contextmanager
def opened(root: str, path: str) -> Iterator[int]:
    folder = open_folder(root)
    try:
        for name in filter(None, path.split("/")):
            parent, folder = folder, open_folder(name, folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


class Reader:
    """`keep` is given the content of each file, and returns its digest."""

    def __init__(self, max_bytes: int, keep: Callable[[bytes], bytes] = digest_of) -> None:
        self._max_bytes = max_bytes
        self._keep = keep
        self._descriptors = Descriptors()

    def look(self, folder: int, name: str) -> tuple[TreeEntry, os.stat_result] | None:
        """What stands at this name, if anything. A folder's entry comes without its tree."""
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
        """None if it no longer has this status."""
        mode, encoded = status.st_mode, os.fsencode(name)
        if stat.S_ISDIR(mode):
            return TreeEntry(encoded, "folder", mode=stat.S_IMODE(mode))
        if stat.S_ISLNK(mode):
            return TreeEntry(encoded, "link", os.readlink(encoded, dir_fd=folder))
        if not stat.S_ISREG(mode):
            return gap(name, "it is a special file (a pipe, socket or device)", None)
        if status.st_size > self._max_bytes:
            return gap(name, f"it is larger than {self._max_bytes:,} bytes", status)
        file, after = self._descriptors.open(folder, name, status, _READ | os.O_NOFOLLOW), status
        try:
            raw, after = _content(file, status.st_size), os.fstat(file)
        finally:
            self._descriptors.close(file, after)
        if stamp_of(after) != stamp_of(status) or len(raw) != status.st_size:
            return None
        # A restored file may have another owner, so it must not get the set-user or set-group bit.
        return TreeEntry(encoded, "file", self._keep(raw), mode & 0o777)


def gap(name: str, reason: str, status: os.stat_result | None) -> TreeEntry:
    size_and_time = (status.st_size, status.st_mtime_ns) if status else None
    return TreeEntry(os.fsencode(name), "gap", reason=reason, size_and_time=size_and_time)


def unreadable(problem: OSError) -> str:
    return f"it is unreadable ({problem.strerror})"


def rule_text(name: str, folder: int | None = None, *, follows: bool = True) -> bytes:
    """The content of a small file. Like git, this takes what it cannot read to be empty."""
    try:
        status = os.stat(name, dir_fd=folder, follow_symlinks=follows)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_RULE_BYTES:
            return b""
        file = os.open(name, _READ | (0 if follows else os.O_NOFOLLOW), dir_fd=folder)
        try:
            return _content(file, status.st_size)
        finally:
            os.close(file)
    except (OSError, ValueError):
        return b""


def _content(file: int, size: int) -> bytes:
    """One byte more than the size, if there is one."""
    raw = os.pread(file, size + 1, 0)
    while len(raw) < size and (more := os.pread(file, size + 1 - len(raw), len(raw))):
        raw += more
    return raw
