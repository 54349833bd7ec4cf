"""Which of a rerun's writes go to its private copy of the files, and how they are reported."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import PurePath

from runback.core.log.diagnostics import ContainedWrite

MAX_COPY_BYTES = 1_000_000_000
"""The largest file, folder or database that is copied so that a rerun can change it."""

DATABASE_SIDE_FILES = ("-wal", "-shm", "-journal")
"""The endings of the files that SQLite keeps beside a database."""

_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
_SHARED_MEMORY = "/dev/shm/"
_NAMED_IN_SUMMARY = 5


def is_system_path(path: str) -> bool:
    """Whether the path is a device or a view of the kernel. /dev/shm holds ordinary files."""
    return path.startswith(_SYSTEM_FOLDERS) and not path.startswith(_SHARED_MEMORY)


def is_worth_reporting(path: str) -> bool:
    return "__pycache__" not in PurePath(path).parts


def merged(reports: Iterable[Iterable[ContainedWrite]]) -> tuple[ContainedWrite, ...]:
    """Returns what several forks wrote, with each change listed once."""
    return tuple(dict.fromkeys(write for writes in reports for write in writes))


def in_words(writes: Sequence[ContainedWrite]) -> str:
    """Names the first few writes, and counts the rest."""
    named = ", ".join(map(str, writes[:_NAMED_IN_SUMMARY]))
    if len(writes) > _NAMED_IN_SUMMARY:
        named += f" and {len(writes) - _NAMED_IN_SUMMARY} more"
    return f"Changed in a private copy only: {named}"
