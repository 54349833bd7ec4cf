"""Temporary and cache folders for the processes that a rerun starts behind the fence.

The real ones cannot be written: users' projects lie under /tmp, and a fork would fill a cache with
invented values. So a process gets private ones through TMPDIR and XDG_CACHE_HOME. What is cached
already stays visible: small files are copied, and the rest is linked, for reading.

The caches of package managers are the exception, and stay shared. They hold nothing of the agent's,
they are too large to copy, and `uvx` and `npx` do not start unless they can write there.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_PACKAGE_CACHES = ("uv", "pip", "pnpm", "yarn", "node", "deno", "go-build")
_PACKAGE_CACHE_VARIABLES = ("UV_CACHE_DIR", "PIP_CACHE_DIR", "npm_config_cache", "GOCACHE")
_MAX_ENTRIES = 2000
_MAX_FILE_BYTES, _MAX_BYTES = 1 << 20, 20 << 20


class PrivateFolders:
    def __init__(self, private: str, real_temporary: str | None = None) -> None:
        """A process that is fenced already gives `real_temporary`, as `tempfile` tries a write."""
        # `tempfile` remembers its first answer, and the agent may still set TMPDIR itself.
        remembered = tempfile.tempdir
        self.real_temporary = real_temporary or tempfile.gettempdir()
        tempfile.tempdir = remembered
        self.real_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.temporary = os.path.join(private, "tmp")
        self.cache = os.path.join(private, "cache")
        self.mirrored: frozenset[str] = frozenset()
        """The names that `fill` has added to the temporary folder."""
        self._is_filled = False
        os.makedirs(self.temporary, exist_ok=True)
        os.makedirs(self.cache, exist_ok=True)

    @property
    def variables(self) -> dict[str, str]:
        return {"TMPDIR": self.temporary, "XDG_CACHE_HOME": self.cache}

    @property
    def aliases(self) -> dict[str, str]:
        return {self.temporary: self.real_temporary, self.cache: self.real_cache}

    @property
    def shared(self) -> list[str]:
        """The real cache folders that stay writable. A folder that contains the working directory
        or the temporary folder is left out, since a variable may name a folder that holds much
        else."""
        folders = [os.path.join(self.real_cache, name) for name in _PACKAGE_CACHES]
        folders += [os.environ[name] for name in _PACKAGE_CACHE_VARIABLES if os.environ.get(name)]
        folders.append(os.path.expanduser("~/.npm"))
        protected = [Path(place).resolve() for place in (os.getcwd(), self.real_temporary)]
        return [
            folder
            for folder in folders
            if not any(place.is_relative_to(Path(folder).resolve()) for place in protected)
        ]

    def fill(self) -> None:
        """Copies or links the existing caches into the private folders. This is put off until a
        process is started."""
        if self._is_filled:
            return
        _mirror(self.real_cache, self.cache, lambda name: name not in _PACKAGE_CACHES)
        for name in _PACKAGE_CACHES:
            real = os.path.join(self.real_cache, name)
            if os.path.isdir(real):
                with suppress(OSError):
                    os.symlink(real, os.path.join(self.cache, name))
        # Some libraries keep their downloads among the temporary files, as tiktoken does.
        own = set(os.listdir(self.temporary))
        _mirror(self.real_temporary, self.temporary, lambda name: "cache" in name.lower())
        self.mirrored = frozenset(os.listdir(self.temporary)) - own
        self._is_filled = True


def _mirror(source: str, target: str, is_wanted: Callable[[str], bool]) -> None:
    """Copies small files level by level, and links to the rest once the limits are reached."""
    waiting = deque(
        (entry, os.path.join(target, entry.name))
        for entry in _entries(source)
        if is_wanted(entry.name)
    )
    entries_left, bytes_left = _MAX_ENTRIES, _MAX_BYTES
    while waiting:
        entry, copy = waiting.popleft()
        with suppress(OSError):
            if entry.is_dir(follow_symlinks=False):
                inside = _entries(entry.path) if entries_left else None
                if inside is not None and len(inside) <= entries_left:
                    entries_left -= len(inside)
                    os.mkdir(copy)
                    waiting += [(each, os.path.join(copy, each.name)) for each in inside]
                    continue
            elif entry.is_file(follow_symlinks=False):
                size = entry.stat().st_size
                if size <= min(_MAX_FILE_BYTES, bytes_left):
                    bytes_left -= size
                    shutil.copy2(entry.path, copy)
                    continue
            os.symlink(entry.path, copy)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []
