"""Finds the files that this process has open for writing, and the objects that buffer them."""

from __future__ import annotations

import io
import os
import re
import stat
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from runback.runtime.base import heap

_DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
_BUFFERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_DATABASE = re.compile(r"(\.db|\.sqlite3?|-wal|-shm|-journal|\.db-ends)$")


class OpenFile(NamedTuple):
    descriptor: int
    inode: int
    path: str
    is_appending: bool


_buffers: dict[OpenFile, weakref.WeakSet[Any]] = {}


def find() -> list[OpenFile]:
    """Lists the open files, except databases and standard output and error. Empty on Windows."""
    found = list(_open_files())
    for gone in _buffers.keys() - found:
        _buffers.pop(gone, None)
    return found


def _open_files() -> Iterator[OpenFile]:
    if sys.platform == "win32":
        return
    import fcntl

    names: list[str] = []
    with suppress(OSError):
        names = os.listdir(_DESCRIPTORS)
    for descriptor in map(int, names):
        with suppress(OSError):
            status = os.fstat(descriptor)
            if descriptor <= 2 or not stat.S_ISREG(status.st_mode) or not status.st_nlink:
                continue
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if flags & (os.O_WRONLY | os.O_RDWR):
                path = path_of(descriptor)
                if not _DATABASE.search(path):
                    yield OpenFile(descriptor, status.st_ino, path, bool(flags & os.O_APPEND))


def path_of(descriptor: int) -> str:
    from runback.capture.guard import handles

    return handles.path_of(descriptor)


def forget(path: str) -> None:
    """Forgets the buffers of a file that has been opened again, perhaps with the same
    descriptor."""
    for file in [file for file in list(_buffers) if file.path == path]:
        _buffers.pop(file, None)


def buffers_of(file: OpenFile) -> weakref.WeakSet[Any]:
    """Returns the objects that buffer a file. The heap is searched only once for each open file."""
    known = _buffers.get(file)
    if known is None:
        known = _buffers[file] = weakref.WeakSet()
        for candidate in heap.instances_of(*_BUFFERS):
            with suppress(OSError, ValueError):
                if candidate.fileno() == file.descriptor:
                    known.add(candidate)
    return known
