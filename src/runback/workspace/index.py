"""Reads which files git tracks from its index, whose format gitformat-index(5) describes."""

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
from runback.workspace.repository import git_folder, hash_bytes

Tracked: TypeAlias = Mapping[str, frozenset[str]]
"""For each absolute folder, the names in it that are tracked or hold something that is."""

_HEADER, _STATUS = 12, 40
_HAS_MORE_FLAGS = 0x4000


def tracked_in(top: str) -> Tracked:
    """There need not be a repository at `top`."""
    git = git_folder(top)
    try:
        stamp = stamp_of(os.stat(os.path.join(git, "index")))
    except OSError:
        return {}
    return _tracked(top, git, stamp)


@lru_cache(maxsize=32)
def _tracked(top: str, git: str, stamp: Stamp) -> Tracked:
    names: dict[str, set[str]] = defaultdict(set)
    # A split index keeps most of its entries in a second file.
    for file in ("index", *glob.glob("sharedindex.*", root_dir=git)):
        # Of an index that is damaged, the entries before the damage count.
        with suppress(OSError, ValueError, IndexError):
            for path in _paths(Path(git, file).read_bytes(), hash_bytes(top)):
                folder, name = os.path.split(os.path.join(top, os.fsdecode(path).strip("/")))
                while name and name not in names[folder]:
                    names[folder].add(name)
                    folder, name = os.path.split(folder)
    return {folder: frozenset(found) for folder, found in names.items()}


def _paths(index: bytes, hash_size: int) -> Iterator[bytes]:
    if not index.startswith(b"DIRC"):
        return
    version, count = int.from_bytes(index[4:8]), int.from_bytes(index[8:_HEADER])
    start, path = _HEADER, b""
    for _ in range(count):
        at = start + _STATUS + hash_size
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
