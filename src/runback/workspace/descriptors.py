"""Opens files for reading without releasing the locks that the agent holds on them.

Closing any descriptor of a file drops every POSIX lock that the process has on it, and an SQLite
database that loses its locks can be corrupted. So a descriptor of a file that the agent has open
too is not closed but put aside, and used again, until the agent has closed its own.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property
from typing import TypeAlias

_Identity: TypeAlias = tuple[int, int]

_aside: dict[int, _Identity] = {}
"""Whoever pops a descriptor owns it, so threads need no lock."""


class Descriptors:
    """For one scan, plan or restore: it looks only once at what the process has open."""

    def open(self, folder: int, name: str, status: os.stat_result, flags: int) -> int:
        wanted = status.st_dev, status.st_ino
        if wanted in self._shared:
            for file, identity in _aside.copy().items():
                if identity == wanted and _take(file):
                    return file
        return os.open(name, flags, dir_fd=folder)

    def close(self, file: int, status: os.stat_result) -> None:
        if (identity := (status.st_dev, status.st_ino)) in self._shared:
            _aside[file] = identity
        else:
            os.close(file)

    @cached_property
    def _shared(self) -> set[_Identity | None]:
        files: list[int] = []
        with suppress(OSError):
            files += map(int, os.listdir("/dev/fd"))
        in_thread = _aside.copy()
        shared = {found for file in files if (found := _identity(file)) != in_thread.get(file)}
        for file, identity in in_thread.items():
            if identity not in shared and _take(file):
                os.close(file)
        return shared


def _take(file: int) -> bool:
    """The agent may have closed every descriptor, and the number may be another file's by now."""
    identity = _aside.pop(file, None)
    return identity is not None and identity == _identity(file)


def _identity(file: int) -> _Identity | None:
    try:
        status = os.fstat(file)
    except OSError:
        return None
    return status.st_dev, status.st_ino
