"""The functions of `os` and `io` that take a path, as they work in an overlay.

Each function gets the overlay and the original function, and then the original's own arguments. It
works out where the overlay keeps the path, and calls the original there. `redirection` runs them
all under `unrecorded()`, so the other file functions that they call are the real ones.
"""

from __future__ import annotations

import errno
import importlib
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any

from runback.capture.guard import handles
from runback.capture.guard.containment import holding_the_directory
from runback.capture.guard.overlay import Overlay, os_error

Original = Callable[..., Any]

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
_UNNAMED_FILE = getattr(os, "O_TMPFILE", None)


def resolve(overlay: Overlay, path: Any, dir_fd: int | None = None, **options: bool) -> str:
    """Returns the overlay's name for a path as the agent gave it, or for an open descriptor."""
    if isinstance(path, int):
        return overlay.original_of(handles.path_of(path))
    name = os.fsdecode(path)
    if not name:
        raise os_error(errno.ENOENT)
    if not os.path.isabs(name):
        start = os.getcwd() if dir_fd is None else handles.path_of(dir_fd)
        name = os.path.join(start, name)
    return overlay.resolve(name, **options)


def _mode_of(overlay: Overlay, path: str) -> int:
    """Returns the type and mode of a resolved path, or 0 if there is nothing there."""
    try:
        return os.lstat(overlay.locate(path)).st_mode
    except FileNotFoundError:
        return 0


def _require_permission(overlay: Overlay, path: str) -> None:
    """Raises as the real file would. The agent owns every copy, so it could write to any."""
    if not os.access(overlay.locate(path), os.W_OK):
        raise os_error(errno.EACCES)


def _resolve_name(overlay: Overlay, path: Any, dir_fd: int | None) -> str:
    """Resolves a path that is about to change, without following a link at its end."""
    return resolve(overlay, os.fspath(path), dir_fd, follow=False, to_change=True)


def _resolve_new(overlay: Overlay, path: Any, dir_fd: int | None) -> str:
    resolved = _resolve_name(overlay, path, dir_fd)
    if _mode_of(overlay, resolved):
        raise os_error(errno.EEXIST)
    _require_permission(overlay, os.path.dirname(resolved))
    return resolved


def _resolve_existing(overlay: Overlay, path: Any, dir_fd: int | None) -> tuple[str, bool]:
    """Resolves something to remove or rename. Also returns whether it is a folder."""
    resolved = _resolve_name(overlay, path, dir_fd)
    mode = os.lstat(overlay.locate(resolved)).st_mode
    _require_permission(overlay, os.path.dirname(resolved))
    return resolved, stat.S_ISDIR(mode)


# Reading


def read(overlay: Overlay, original: Original, path: Any, *args: Any, **options: Any) -> Any:
    """Replaces `stat`, `statvfs` and the other functions that only read."""
    if isinstance(path, int):
        return original(path, *args, **options)
    follow = options.get("follow_symlinks", True)
    resolved = resolve(overlay, path, options.pop("dir_fd", None), follow=follow)
    return original(overlay.locate(resolved), *args, **options)


def read_link(overlay: Overlay, original: Original, path: Any, *, dir_fd: int | None = None) -> Any:
    """Replaces `lstat` and `readlink`."""
    location = overlay.locate(resolve(overlay, os.fspath(path), dir_fd, follow=False))
    return original(_spelled_like(path, location))


def access(overlay: Overlay, original: Original, path: Any, mode: int, **options: Any) -> bool:
    try:
        return bool(read(overlay, original, path, mode, **options))
    except OSError:
        return False


def listdir(overlay: Overlay, original: Original, path: Any = None) -> list[Any]:
    return [entry.name for entry in scandir(overlay, original, path)]


def scandir(overlay: Overlay, original: Original, path: Any = None) -> _Listing:
    given = os.curdir if path is None else path
    folder = resolve(overlay, given)
    entries = [_DirEntry(given, folder, entry) for entry in overlay.entries(folder)]
    return _Listing(iter(entries))


def _spelled_like(given: Any, name: str) -> Any:
    """Returns the name in bytes if the agent gave its path in bytes."""
    if not isinstance(given, int) and isinstance(os.fspath(given), bytes):
        return os.fsencode(name)
    return name


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[_DirEntry]) -> None:
        self._entries = entries

    def __iter__(self) -> _Listing:
        return self

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def __enter__(self) -> _Listing:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class _DirEntry:
    """An `os.DirEntry` under the agent's name for it.

    Its methods run as the agent's own code, where `os.stat` follows links through the overlay.
    """

    def __init__(self, given: Any, folder: str, entry: os.DirEntry[str]) -> None:
        self.name = _spelled_like(given, entry.name)
        self.path = self.name if isinstance(given, int) else os.path.join(given, self.name)
        self._resolved = os.path.join(folder, entry.name)
        self._entry = entry

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._resolved, follow_symlinks=follow_symlinks)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if follow_symlinks and self._entry.is_symlink():
            return os.path.isdir(self._resolved)
        return self._entry.is_dir(follow_symlinks=False)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if follow_symlinks and self._entry.is_symlink():
            return os.path.isfile(self._resolved)
        return self._entry.is_file(follow_symlinks=False)


# The working directory


def chdir(overlay: Overlay, original: Original, path: Any) -> None:
    folder = resolve(overlay, path)
    if overlay.is_private(folder):
        holding_the_directory.add(overlay)
        folder = overlay.locate(folder)
    original(folder)


def getcwd(overlay: Overlay, original: Original) -> Any:
    folder = original()
    return _spelled_like(folder, overlay.original_of(os.fsdecode(folder)))


# Changing


def open_descriptor(
    overlay: Overlay,
    original: Original,
    path: Any,
    flags: int,
    mode: int = 0o777,
    *,
    dir_fd: int | None = None,
) -> Any:
    is_exclusive = bool(flags & os.O_CREAT and flags & os.O_EXCL)
    follow = not (is_exclusive or flags & _NO_FOLLOW)
    is_writing = bool(flags & WRITING_FLAGS)
    resolved = resolve(overlay, os.fspath(path), dir_fd, follow=follow, to_change=is_writing)
    if not is_writing or overlay.is_free(resolved):
        return original(overlay.locate(resolved), flags, mode)
    if _UNNAMED_FILE and flags & _UNNAMED_FILE == _UNNAMED_FILE:
        return original(overlay.folder, flags, mode)

    found = _mode_of(overlay, resolved)
    if found and is_exclusive:
        raise os_error(errno.EEXIST)
    if stat.S_ISDIR(found):
        raise os_error(errno.EISDIR)
    if stat.S_ISCHR(found) or stat.S_ISFIFO(found):
        return original(overlay.locate(resolved), flags, mode)
    if not stat.S_ISLNK(found):
        _require_permission(overlay, resolved if found else os.path.dirname(resolved))
    with overlay.changing(resolved, keep_content=not flags & os.O_TRUNC) as location:
        descriptor = original(location, flags, mode)
    handles.note_opened(descriptor, overlay, resolved, flags)
    if not found and resolved.endswith(".py"):
        # The import system looks for new modules only when the real folder has changed.
        importlib.invalidate_caches()
    return descriptor


def truncate(overlay: Overlay, original: Original, path: Any, length: int) -> None:
    if isinstance(path, int):
        original(handles.descriptor_in(overlay, path), length)
        return
    resolved = resolve(overlay, path, to_change=True)
    if stat.S_ISDIR(os.stat(overlay.locate(resolved)).st_mode):
        raise os_error(errno.EISDIR)
    _require_permission(overlay, resolved)
    with overlay.changing(resolved, keep_content=length != 0) as location:
        original(location, length)


def create(overlay: Overlay, original: Original, path: Any, *args: Any, **options: Any) -> None:
    """Replaces `mkdir`, `mkfifo` and `mknod`."""
    resolved = _resolve_new(overlay, path, options.pop("dir_fd", None))
    with overlay.changing(resolved, keep_content=False) as location:
        original(location, *args, **options)


def symlink(
    overlay: Overlay, original: Original, src: Any, dst: Any, *args: Any, **options: Any
) -> None:
    resolved = _resolve_new(overlay, dst, options.pop("dir_fd", None))
    with overlay.changing(resolved, keep_content=False) as location:
        original(src, location, *args, **options)


def link(
    overlay: Overlay,
    original: Original,
    src: Any,
    dst: Any,
    *,
    src_dir_fd: int | None = None,
    dst_dir_fd: int | None = None,
    **options: bool,
) -> None:
    follow = options.get("follow_symlinks", sys.platform != "linux")
    source = resolve(overlay, src, src_dir_fd, follow=follow, to_change=True)
    is_folder = stat.S_ISDIR(os.lstat(overlay.locate(source)).st_mode)
    target = _resolve_new(overlay, dst, dst_dir_fd)
    if is_folder:
        raise os_error(errno.EPERM)
    # A link to the real file would be a way to write to it, so the source is copied too.
    with (
        overlay.changing_metadata(source) as existing,
        overlay.changing(target, keep_content=False) as new,
    ):
        original(existing, new, **options)


def remove(overlay: Overlay, original: Original, path: Any, *, dir_fd: int | None = None) -> None:
    resolved, is_folder = _resolve_existing(overlay, path, dir_fd)
    if is_folder:
        raise os_error(errno.EISDIR)
    with overlay.changing(resolved, keep_content=False) as location:
        original(location)


def rmdir(overlay: Overlay, original: Original, path: Any, *, dir_fd: int | None = None) -> None:
    resolved, is_folder = _resolve_existing(overlay, path, dir_fd)
    if not is_folder:
        raise os_error(errno.ENOTDIR)
    if overlay.entries(resolved):
        raise os_error(errno.ENOTEMPTY)
    with overlay.changing(resolved, keep_content=False) as location:
        original(location)


def rename(
    overlay: Overlay,
    original: Original,
    src: Any,
    dst: Any,
    *,
    src_dir_fd: int | None = None,
    dst_dir_fd: int | None = None,
) -> None:
    target = _resolve_name(overlay, dst, dst_dir_fd)
    source, is_folder = _resolve_existing(overlay, src, src_dir_fd)
    if source == target:
        return
    if target.startswith(source + os.sep):
        raise os_error(errno.EINVAL)
    if stat.S_ISDIR(_mode_of(overlay, target)):
        if not (is_folder or source.startswith(target + os.sep)):
            raise os_error(errno.EISDIR)
        if overlay.entries(target):
            raise os_error(errno.ENOTEMPTY)
    _require_permission(overlay, os.path.dirname(target))
    with overlay.changing(source) as old, overlay.changing(target, keep_content=False) as new:
        try:
            original(old, new)
        except OSError as problem:
            # The copies need not be on the same file system as a scratch workspace.
            if problem.errno != errno.EXDEV:
                raise
            shutil.move(old, new)


def change_metadata(
    overlay: Overlay, original: Original, path: Any, *args: Any, **options: Any
) -> None:
    """Replaces `chmod`, `chown`, `utime` and the like."""
    if isinstance(path, int) and not handles.is_named(path):
        original(path, *args, **options)
        return
    follow = options.get("follow_symlinks", True)
    resolved = resolve(overlay, path, options.pop("dir_fd", None), follow=follow, to_change=True)
    with overlay.changing_metadata(resolved) as location:
        original(location, *args, **options)


def by_way_of(name: str, **fixed: bool) -> Callable[..., None]:
    """Builds the replacement for `fchmod`, `lchown` and the like from `chmod` or `chown`."""

    def change(overlay: Overlay, original: Original, *args: Any, **options: Any) -> None:
        target = args[0] if args else options.pop("fd" if "fd" in options else "path")
        change_metadata(overlay, getattr(os, name), target, *args[1:], **options, **fixed)

    return change
