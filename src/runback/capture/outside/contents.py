"""Fingerprints a file that the agent reads, and restores its content for a resume.

Files are opened through `Path`, because the built-in `open` is gone while the interpreter exits.
"""

from __future__ import annotations

import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from runback.core.log.accesses import ABSENT, Access
from runback.core.values.hashing import digest_of

if TYPE_CHECKING:
    from runback.capture.guard.overlay import Overlay

_HASHED_AT_EACH_END = 128_000
_MAX_SAVED = 16_000
_BLOCK = 1 << 20

_CODE = re.compile(r"\.(py[cwi]?|so|pyd)$|[/\\](site|dist)-packages[/\\]|^/(dev|proc|sys|etc)/")
_SETTINGS = re.compile(r"\.(toml|ini|cfg|conf|ya?ml|j2|jinja2?|pem|crt)$|[/\\]\.env[^/\\]*$")
_LIBRARY = (os.path.dirname(os.__file__) + os.sep, os.path.join(sys.base_prefix, "share", ""))


def is_code(path: str) -> bool:
    """Whether the file belongs to the program, an installed package or the system."""
    return path.startswith(_LIBRARY) or _CODE.search(path) is not None


def is_settings(path: str) -> bool:
    return _SETTINGS.search(path) is not None


def size_of(path: str) -> int:
    try:
        return os.lstat(path).st_size
    except (OSError, ValueError):
        return ABSENT


def is_special(path: str) -> bool:
    """Whether the path exists and is not a regular file."""
    try:
        return not stat.S_ISREG(os.stat(path).st_mode)
    except (OSError, ValueError):
        return False


def fingerprint(path: str, size: int) -> str:
    """Hashes the file's first `size` bytes. Of a large file, only both ends are read."""
    if size == ABSENT:
        return ""
    try:
        with Path(path).open("rb") as file:
            data = file.read(min(size, _HASHED_AT_EACH_END))
            rest = max(len(data), size - _HASHED_AT_EACH_END)
            file.seek(rest)
            data += file.read(size - rest)
    except OSError:
        return ""
    return _hash(data)


def _hash(data: bytes) -> str:
    return digest_of(data)[1:9].hex()


def holds(path: str, read: Access) -> bool:
    """Whether the file is as it was at that read."""
    return size_of(path) == read.size and fingerprint(path, read.size) == read.digest


def small_text(path: str) -> tuple[str, str] | None:
    """Returns the fingerprint and the text of a file, if it is small enough to keep."""
    if 0 <= size_of(path) <= _MAX_SAVED:
        with suppress(OSError, UnicodeError), Path(path).open("rb") as file:
            data = file.read()
            return None if b"\0" in data else (_hash(data), data.decode())
    return None


def restore(overlay: Overlay, read: Access, saved: str | None) -> bool:
    """Makes the private copy of a file what it was at a read. Returns whether that was possible.

    The copy is removed, or gets the `saved` text, or the start of a real file that has only grown.
    """
    path = read.path
    if holds(overlay.locate(path), read):
        return True
    if overlay.is_free(path) or is_special(overlay.locate(path)):
        return False
    if read.size == ABSENT:
        with overlay.changing(path, keep_content=False) as copy:
            os.remove(copy)
        return True
    # A secret in the saved text has been replaced, and the agent must not see a placeholder.
    if saved is not None and _hash(saved.encode()) == read.digest:
        with overlay.changing(path, keep_content=False) as copy, Path(copy).open("wb") as file:
            file.write(saved.encode())
        return True
    if size_of(path) < read.size or fingerprint(path, read.size) != read.digest:
        return False
    with (
        overlay.changing(path, keep_content=False) as copy,
        Path(path).open("rb") as source,
        Path(copy).open("wb") as file,
    ):
        while block := source.read(min(_BLOCK, read.size - file.tell())):
            file.write(block)
    return True
