"""Reads which files git tracks from its index, whose format gitformat-index(5) describes.

`git ls-files` is not used, because an agent that runs git changes the index often, and each change
would start a process.
"""

from __future__ import annotations

import glob
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

from runback.workspace.disk import Stamp, stamp_of
from runback.workspace.repository import Repository

Tracked: TypeAlias = Mapping[str, frozenset[str]]
"""For each absolute folder, the names in it that are tracked or hold something tracked."""

_NOTHING_TRACKED: Tracked = {}
_HEADER_BYTES, _STAT_BYTES = 12, 40
_HAS_MORE_FLAGS = 0x4000


def tracked_in(repository: Repository) -> Tracked:
    try:
        stamp = stamp_of(os.stat(os.path.join(repository.git_folder, "index")))
    except OSError:
        return _NOTHING_TRACKED
    return _tracked(repository, stamp)


@lru_cache(maxsize=32)
def _tracked(repository: Repository, stamp: Stamp) -> Tracked:
    """The index's stamp is an argument only to keep the cache current."""
    top, git = repository.top, repository.git_folder
    names: dict[str, set[str]] = defaultdict(set)
    # A split index keeps most of its entries in a second file.
    for file in ("index", *glob.glob("sharedindex.*", root_dir=git)):
        # If the index is damaged, the entries before the damage still count.
        with suppress(OSError, ValueError, IndexError):
            for path in _paths(Path(git, file).read_bytes(), repository.hash_bytes):
                folder, name = os.path.split(os.path.join(top, os.fsdecode(path).strip("/")))
                while name and name not in names[folder]:
                    names[folder].add(name)
                    folder, name = os.path.split(folder)
    return {folder: frozenset(found) for folder, found in names.items()}


def _paths(index: bytes, hash_size: int) -> Iterator[bytes]:
    if not index.startswith(b"DIRC"):
        return
    version = int.from_bytes(index[4:8])
    count = int.from_bytes(index[8:_HEADER_BYTES])
    start = _HEADER_BYTES
    path = b""
    for _ in range(count):
        at = start + _STAT_BYTES + hash_size
        at += 4 if int.from_bytes(index[at : at + 2]) & _HAS_MORE_FLAGS else 2
        if version < 4:
            end = index.index(b"\0", at)
            path = index[at:end]
            start += (end - start + 8) // 8 * 8
        else:
            # A path is the one before it, less some bytes at its end, with a new ending.
            dropped = index[at] & 0x7F
            while index[at] & 0x80:
                at += 1
                dropped = (dropped + 1) << 7 | index[at] & 0x7F
            end = index.index(b"\0", at + 1)
            path = path[: len(path) - dropped] + index[at + 1 : end]
            start = end + 1
        yield path
