"""Sends a write through an open file to the private copy or to the real file, as the writer needs.

An open file can cross the edge of containment. A log that was opened at import is written during a
replay in the same process, and one that a resume opened while catching up is written for real
later. Such a file gets a second descriptor on the other side, opened at the first use, and each
write picks one. A file object's buffers are emptied at every write, so that one writer's data never
leaves with another's.
"""

from __future__ import annotations

import gc
import io
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from runback.capture.guard.containment import current_overlay
from runback.capture.guard.overlay import Overlay
from runback.runtime.base import heap
from runback.runtime.base.context import unrecorded

_DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
_KEPT_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0)
_RAW_METHODS = ("write", "read", "readall", "readinto", "seek", "tell", "truncate")
_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
_OUTERMOST_FIRST = (io.TextIOWrapper, *_BUFFERS, io.FileIO)


class _RoutedFile:
    """A descriptor that is open for writing, with its counterparts on the other side."""

    def __init__(self, descriptor: int, home: Overlay | None, path: str, flags: int) -> None:
        self._descriptor = descriptor
        self._path = path
        self._flags = flags
        self._home = weakref.ref(home) if home else None
        self._identity = _identity(descriptor)
        self._real: io.FileIO | None = None
        self._copies: weakref.WeakKeyDictionary[Overlay, io.FileIO] = weakref.WeakKeyDictionary()

    @property
    def is_current(self) -> bool:
        """Whether the descriptor still refers to this file, and has not been reused."""
        return _identity(self._descriptor) == self._identity

    def counterpart(self, overlay: Overlay | None) -> io.FileIO | None:
        """Returns the file to use in an overlay, or outside containment if `overlay` is None.

        Returns None if the original descriptor is already on that side.
        """
        if overlay is None:
            if self._home and self._real is None:
                self._real = self._open_real()
            return self._real
        if (self._home and self._home() is overlay) or overlay.is_free(self._path):
            return None
        if overlay not in self._copies:
            with unrecorded():
                path = overlay.resolve(self._path, to_change=True)
                with overlay.changing(path) as location:
                    self._copies[overlay] = self._open(location)
        return self._copies[overlay]

    def _open_real(self) -> io.FileIO:
        with unrecorded():
            file = self._open(self._path)
        home = self._home() if self._home else None
        if home is None or home.is_taken_over:
            # The run has written this file before, and so may the steps that were replayed.
            if os.lseek(self._descriptor, 0, os.SEEK_CUR) >= os.fstat(self._descriptor).st_size:
                file.seek(0, os.SEEK_END)
        elif self._flags & os.O_TRUNC and not self._flags & os.O_APPEND:
            file.truncate()
        return file

    def finish_write(self, data: Any) -> bool:
        """Writes the part of `data` that a resumed run had not written before it stopped.

        Returns False if the write is not of that kind, and so still has to be routed.
        """
        rest = remainder(self._path, data) if remainder else None
        if rest:
            real = self.counterpart(None)
            descriptor = real.fileno() if real else self._descriptor
            with unrecorded(), open(descriptor, "wb", closefd=False) as file:
                file.write(rest)
        return rest is not None

    def _open(self, location: str) -> io.FileIO:
        descriptor = os.open(location, self._flags & _KEPT_FLAGS | os.O_CREAT, 0o666)
        file = _CounterpartFile(descriptor, "r+" if self._flags & os.O_RDWR else "w")
        offset = os.lseek(self._descriptor, 0, os.SEEK_CUR)
        file.seek(min(offset, os.fstat(descriptor).st_size))
        return file


class _CounterpartFile(io.FileIO):
    def __del__(self) -> None:
        """Closes without a warning, since the agent does not know of this file."""
        self.close()


_open_files: dict[int, _RoutedFile] = {}
"""The routed files, by descriptor. A file object removes its entry and keeps it itself."""

remainder: Callable[[str, Any], bytes | None] | None = None
"""Returns the part of a write that must go to the real file, or None for the general rule."""

_routed: weakref.WeakSet[Any] = weakref.WeakSet()


def _identity(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def path_of(descriptor: int) -> str:
    """Returns the path of an open file or folder."""
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    os.fstat(descriptor)  # Raises the system's own error if it is not open.
    return os.readlink(f"{_DESCRIPTORS}/{descriptor}")


def is_named(descriptor: int) -> bool:
    """Whether the descriptor has a path, unlike a pipe, a device or an unnamed temporary file."""
    status = os.fstat(descriptor)
    is_on_disk = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
    return is_on_disk and status.st_nlink > 0


def _real_file(descriptor: int, overlay: Overlay, file: io.FileIO | None) -> _RoutedFile | None:
    """Describes a descriptor that can write to a real file, or returns None.

    Standard output and error are left out, because the user has chosen where they go.
    """
    try:
        if not is_named(descriptor) or _identity(descriptor) in (_identity(1), _identity(2)):
            return None
        if sys.platform == "win32":
            if file is None or isinstance(file.name, int) or not file.writable():
                return None
            path = os.path.realpath(file.name)
            flags = os.O_RDWR | os.O_BINARY | (os.O_APPEND if "a" in file.mode else 0)
        else:
            import fcntl

            path = path_of(descriptor)
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    except OSError:
        return None
    if overlay.is_free(path) or not flags & (os.O_WRONLY | os.O_RDWR):
        return None
    return _RoutedFile(descriptor, None, path, flags)


def is_real_and_writable(descriptor: int, overlay: Overlay) -> bool:
    with unrecorded():
        return _real_file(descriptor, overlay, None) is not None


def note_opened(descriptor: int, overlay: Overlay, path: str, flags: int) -> None:
    """Notes that the agent has opened the private copy of `path` for writing."""
    _open_files[descriptor] = _RoutedFile(descriptor, overlay, path, flags)


def forget(descriptor: int) -> None:
    _open_files.pop(descriptor, None)


def finish_write(descriptor: int, data: Any) -> bool:
    known = _open_files.get(descriptor)
    return known is not None and known.is_current and known.finish_write(data)


def descriptor_in(overlay: Overlay | None, descriptor: int) -> int:
    """Returns the descriptor to write to in an overlay, or outside containment for None."""
    known = _open_files.get(descriptor)
    if known and not known.is_current:
        forget(descriptor)
        known = None
    if known is None and overlay:
        with unrecorded():
            known = _real_file(descriptor, overlay, None)
        if known:
            _open_files[descriptor] = known
    counterpart = known.counterpart(overlay) if known else None
    return counterpart.fileno() if counterpart else descriptor


def take_over(file: Any, *, may_cross: bool) -> None:
    """Routes a new file object on a private copy, if it may later be written outside
    containment."""
    layers = _layers(file)
    known = _open_files.pop(layers[-1].fileno(), None)
    if known and may_cross and known.is_current:
        _route(layers, known)


def route_open_files(overlay: Overlay) -> None:
    """Routes the file objects that were opened in this process before the rerun."""
    flush_routed_files()
    if not _may_have_open_files(overlay):
        return
    files = {*_frozen_files(), *_file_objects()}
    for file in sorted(files, key=lambda file: _OUTERMOST_FIRST.index(type(file))):
        with suppress(ValueError, OSError):  # It is closed or detached.
            layers = _layers(file)
            raw = layers[-1]
            is_new = type(raw) is io.FileIO and raw not in _routed
            known = _real_file(raw.fileno(), overlay, raw) if is_new else None
            if known:
                file.flush()
                _route(layers, known)


def _file_objects() -> list[Any]:
    return heap.instances_of(*_OUTERMOST_FIRST)


@cache
def _frozen_files() -> weakref.WeakSet[Any]:
    """Returns the file objects that `gc.freeze()` hid, which a server may call after loading.

    The heap is left unfrozen. Freezing it again would hide every newer object, including the
    agent's tools.
    """
    gc.unfreeze()
    return weakref.WeakSet(_file_objects())


def _may_have_open_files(overlay: Overlay) -> bool:
    """Checks the descriptors for a real, writable file, which is faster than a heap search."""
    try:
        descriptors = {int(name) for name in os.listdir(_DESCRIPTORS)}
    except OSError:
        return True
    descriptors -= {raw.fileno() for raw in _routed if type(raw) is io.FileIO and not raw.closed}
    return any(_real_file(descriptor, overlay, None) for descriptor in descriptors)


def flush_routed_files() -> None:
    """Drops what was read ahead, so that one side's content is not read on the other."""
    for file in list(_routed):
        with suppress(ValueError, OSError):
            file.flush()


def _layers(file: Any) -> list[Any]:
    """Returns a file object and those under it, down to the unbuffered one."""
    layers = [file]
    for inner in ("buffer", "raw"):
        if hasattr(layers[-1], inner):
            layers.append(getattr(layers[-1], inner))
    return layers


def _route(layers: list[Any], known: _RoutedFile) -> None:
    """Overrides the methods of a file object's layers.

    Each layer looks up the next layer's methods by name, so an attribute of the instance takes
    effect. The overrides refer to the layer weakly, so that a dropped file is still closed at once.
    """
    for layer in layers:
        reference = weakref.ref(layer)
        if isinstance(layer, io.TextIOWrapper):
            layer.reconfigure(write_through=True)
        elif isinstance(layer, _BUFFERS):
            vars(layer)["write"] = partial(_write_through, reference, threading.RLock())
            _routed.add(layer)
        else:
            for name in _RAW_METHODS:
                vars(layer)[name] = partial(_call_raw, getattr(io.FileIO, name), reference, known)
            _routed.add(layer)


def _write_through(reference: Callable[[], Any], lock: threading.RLock, data: Any) -> Any:
    buffer = reference()
    with lock:
        written = type(buffer).write(buffer, data)
        buffer.flush()
    return written


def _call_raw(
    method: Callable[..., Any], reference: Callable[[], Any], known: _RoutedFile, *args: Any
) -> Any:
    raw = reference()
    if raw.closed:
        return method(raw, *args)
    if method is io.FileIO.write and known.finish_write(*args):
        return memoryview(args[0]).nbytes
    return method(known.counterpart(current_overlay()) or raw, *args)
