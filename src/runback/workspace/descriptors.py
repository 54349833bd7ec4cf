"""Opens files for reading without releasing the locks that the agent holds on them.

Closing any descriptor of a file drops every POSIX lock that the process has on the file, and a
SQLite database that loses its locks can be corrupted. So if the agent has a file open too, our
descriptor is kept open and reused until the agent has closed its own.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property
from typing import TypeAlias

_Identity: TypeAlias = tuple[int, int]

_kept_open: dict[int, _Identity] = {}
"""Whoever pops a descriptor owns it, so threads need no lock."""


class Descriptors:
    """Serves one scan, plan or restore, and looks only once at what the process has open."""

    def open(self, folder: int, name: str, status: os.stat_result, flags: int) -> int:
        wanted = status.st_dev, status.st_ino
        if wanted in self._shared:
            for file, identity in _kept_open.copy().items():
                if identity == wanted and _take(file):
                    return file
        return os.open(name, flags, dir_fd=folder)

    def close(self, file: int, status: os.stat_result) -> None:
        identity = status.st_dev, status.st_ino
        if identity in self._shared:
            _kept_open[file] = identity
        else:
            os.close(file)

    @cached_property
    def _shared(self) -> set[_Identity | None]:
        """The files that the agent has open. Finding them also closes the kept descriptors that are
        no longer needed."""
        files: list[int] = []
        with suppress(OSError):
            files += map(int, os.listdir("/dev/fd"))
        kept = _kept_open.copy()
        shared = set()
        for file in files:
            found = _identity(file)
            if found != kept.get(file):
                shared.add(found)
        for file, identity in kept.items():
            if identity not in shared and _take(file):
                os.close(file)
        return shared


def _take(file: int) -> bool:
    """Takes a descriptor out of the kept ones. Returns False if another thread took it first, or if
    the agent closed it and its number now belongs to another file."""
    identity = _kept_open.pop(file, None)
    return identity is not None and identity == _identity(file)


def _identity(file: int) -> _Identity | None:
    try:
        status = os.fstat(file)
    except OSError:
        return None
    return status.st_dev, status.st_ino
