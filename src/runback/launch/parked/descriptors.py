"""The copies of a process share its descriptors, so each copy opens its files and event loops anew.

Whatever cannot be opened anew is an obstacle: a connection, a pipe, a database, a lock, shared
memory, or a child process.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import stat
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

from runback.capture.guard.overlay import Overlay
from runback.runtime.base import patching, private_folder

_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_SQLITE_HEADER = b"SQLite format 3\0"
_MAX_PRIVATE_BYTES = 64 << 20
_MAX_PID_FILE_BYTES = 64


class _OpenFile(NamedTuple):
    descriptor: int
    path: str
    flags: int
    offset: int


class Descriptors:
    def __init__(self) -> None:
        self._loops: WeakSet[Any] = WeakSet()
        self._files: list[_OpenFile] = []
        self._running_loop: Any = None
        self._policy_state: Any = None
        patching.when_imported("asyncio.selector_events", self._hook_loops)

    def _hook_loops(self, module: Any) -> None:
        def note(original: Callable[..., None], loop: Any) -> None:
            original(loop)
            self._loops.add(loop)

        patching.patch(module.BaseSelectorEventLoop, "_make_self_pipe", note)

    def _open_loops(self) -> list[Any]:
        return [loop for loop in list(self._loops) if not loop.is_closed()]

    def save(self, overlay: Overlay, ignored: Collection[int]) -> str | None:
        """Notes what is open, or returns why a copy could not have its own."""
        private = os.path.dirname(overlay.folder)
        known = {0, 1, 2, *ignored}
        for loop in self._open_loops():
            selector = loop._selector
            if type(selector).__name__ != "EpollSelector" or len(selector.get_map()) > 1:
                return "an event loop is watching a connection"
            known |= {selector.fileno(), loop._ssock.fileno(), loop._csock.fileno()}
        self._save_asyncio()
        if self._running_loop and sys.version_info >= (3, 14):
            return "this version of Python drops an event loop's tasks at fork()"

        self._files = []
        standard = set(map(_identity, (0, 1, 2)))
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if descriptor in known or _identity(descriptor) in (None, *standard):
                continue
            obstacle = self._save_file(descriptor, overlay.folder)
            if obstacle:
                return obstacle
        return _obstacle_in_process() or _obstacle_in_folder(private, overlay)

    def _save_asyncio(self) -> None:
        events = sys.modules.get("asyncio.events")
        if events:
            self._running_loop = events._get_running_loop()
            self._policy_state = getattr(events._event_loop_policy, "_local", None)

    def _save_file(self, descriptor: int, private: str) -> str | None:
        import fcntl

        try:
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            status = os.fstat(descriptor)
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if path in _STATELESS_DEVICES:
                return None
            if not (stat.S_ISREG(status.st_mode) and status.st_nlink):
                return f"{path} is open"
            if flags & os.O_WRONLY:
                is_copied = path.startswith(private + os.sep) and os.access(path, os.W_OK)
                if not is_copied or any(file.path == path for file in self._files):
                    return f"{path} is open for writing"
            elif flags & os.O_RDWR or os.pread(descriptor, 16, 0) == _SQLITE_HEADER:
                return f"{path} is open as a database, or for both reading and writing"
            if "lock:" in Path(f"/proc/self/fdinfo/{descriptor}").read_text():
                return f"{path} is locked"
            offset = os.lseek(descriptor, 0, os.SEEK_CUR)
        except OSError:
            return f"descriptor {descriptor} cannot be examined"
        self._files.append(_OpenFile(descriptor, path, flags, offset))
        return None

    def renew(self, old_private: str, new_private: str) -> None:
        """In a copy whose private files have been copied: opens everything that `save` found."""
        for file in self._files:
            path = f"/proc/self/fd/{file.descriptor}"
            if file.path.startswith(old_private + os.sep):
                path = new_private + file.path.removeprefix(old_private)
            opened = os.open(path, file.flags & ~os.O_NOFOLLOW)
            os.lseek(opened, file.offset, os.SEEK_SET)
            _put_in_place(opened, file.descriptor)
            os.close(opened)
        for loop in self._open_loops():
            _renew_loop(loop)
        # asyncio forgets its loops in a child.
        events = sys.modules.get("asyncio.events")
        if events and self._policy_state is not None:
            events._event_loop_policy._local = self._policy_state
        if events and self._running_loop:
            events._set_running_loop(self._running_loop)


def _identity(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _put_in_place(new: int, old: int) -> None:
    os.dup2(new, old, inheritable=os.get_inheritable(old))


def _renew_loop(loop: Any) -> None:
    """Gives a loop its own epoll and its own pair of sockets to wake itself with."""
    for new, old in zip(socket.socketpair(), (loop._ssock, loop._csock), strict=True):
        with new:
            new.setblocking(False)
            _put_in_place(new.fileno(), old.fileno())
    with select.epoll() as epoll:
        epoll.register(loop._ssock.fileno(), select.EPOLLIN)
        _put_in_place(epoll.fileno(), loop._selector.fileno())


def _obstacle_in_process() -> str | None:
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return "the agent has a child process"
    timers = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
    if any(signal.getitimer(timer)[0] for timer in timers):
        return "an alarm is set"
    if b" rw-s " in Path("/proc/self/maps").read_bytes():
        return "the agent has shared memory"
    return None


def _obstacle_in_folder(private: str, overlay: Overlay) -> str | None:
    """The agent knows its changed files by their real paths, and its temporary ones by these."""
    if os.getcwd().startswith(private + os.sep):
        return "the agent works in a folder that it has made"
    pid = str(os.getpid())
    size = 0
    try:
        if not private_folder.mirrored_names().issuperset(os.listdir(Path(private, "tmp"))):
            return "the agent has a temporary file"
        for entry in _entries_below(overlay.folder):
            status = entry.stat(follow_symlinks=False)
            size += status.st_size
            if size > _MAX_PRIVATE_BYTES:
                return f"the agent has changed over {_MAX_PRIVATE_BYTES >> 20} MB of files"
            is_file = stat.S_ISREG(status.st_mode)
            is_small = is_file and status.st_size <= _MAX_PID_FILE_BYTES
            if pid in entry.name or (is_small and pid.encode() in Path(entry).read_bytes()):
                return f"{entry.name} holds the process id"
            is_plain = is_file and status.st_nlink == 1 and os.access(entry, os.R_OK)
            if not (is_plain or entry.is_symlink() or entry.is_dir()):
                return f"{entry.name} cannot be copied"
    except OSError:
        return "the agent's changed files cannot be copied"
    return None


def _entries_below(folder: str) -> Iterator[os.DirEntry[str]]:
    waiting = [folder]
    while waiting:
        with os.scandir(waiting.pop()) as entries:
            for entry in entries:
                yield entry
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
