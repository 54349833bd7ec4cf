"""A process that calls `fork()` on request, and the caller's side of it.

A request names a handoff folder and brings a socket. An ordinary child dies with its parent, which
sends the child's exit status on that socket. A detached child keeps the socket, and lives until the
caller closes the other end.
"""

from __future__ import annotations

import ctypes
import os
import select
import signal
import socket
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from runback.isolation import network_namespace

_ORDINARY, _DETACHED = b"o", b"d"
_ON_PARENTS_DEATH, _ADOPT_ORPHANS = 1, 36
_SET_SIGNAL = 10
_MAX_MESSAGE = 1 << 16
_SECONDS_TO_REAP = 0.5
_exit = os._exit
"""The original function, taken before a run patches it."""


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(type=socket.SOCK_SEQPACKET)
    for end in pair:
        # The caller may have set a default timeout.
        end.settimeout(None)
    return pair


def receive(line: socket.socket) -> bytes:
    """Returns the next message, which is empty if the other side has gone or took too long."""
    try:
        return line.recv(_MAX_MESSAGE)
    except OSError:
        return b""


def send(line: socket.socket, message: bytes) -> None:
    with suppress(OSError):
        line.send(message, socket.MSG_NOSIGNAL)


# The caller's side


class ForkedProcess:
    def __init__(self, line: socket.socket, pid: int) -> None:
        self._line = line
        self._pid = pid
        self._has_ended = False

    def wait(self) -> int:
        with self._line:
            status = receive(self._line)
            self._has_ended = True
        # The kernel kills a child whose parent has died.
        return int(status or -signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        if not self._has_ended:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)


class ForkClient:
    """Sends requests to the process at the other end of `control`, from any thread."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._lock = threading.Lock()

    def fork(self, folder: Path) -> ForkedProcess | None:
        """Returns None if the job has not begun, and will not."""
        line = self._request(_ORDINARY, folder)
        pid = int(receive(line) or 0)
        if pid > 1:
            return ForkedProcess(line, pid)
        line.close()
        return None

    def fork_detached(self, folder: Path) -> socket.socket:
        """Returns the socket to the new process. It is at its end if there is no such process."""
        return self._request(_DETACHED, folder)

    def _request(self, kind: bytes, folder: Path) -> socket.socket:
        line, theirs = socket_pair()
        with theirs, self._lock, suppress(OSError):
            socket.send_fds(self._control, [kind + bytes(folder)], [theirs.fileno()])
        return line

    def close(self) -> None:
        """Ends the process, and its ordinary children."""
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        with self._lock:
            self._control.close()


# The forking process's side


class Job(NamedTuple):
    folder: str
    line: socket.socket | None
    """For a detached child, its socket to the caller."""


def is_closed(line: socket.socket) -> bool:
    """Whether the other side has gone. It must not have sent anything."""
    return bool(_readable([line], 0))


def adopt_orphans() -> None:
    """Makes this process the parent of the descendants that lose theirs, so that it reaps them."""
    _prctl(_ADOPT_ORPHANS, 1)


def die_with_line(line: socket.socket) -> None:
    """Has the kernel kill this process when the caller's end closes, whatever its parent does.

    Any message would kill it too, so `serve` takes this back.
    """
    import fcntl

    fcntl.fcntl(line, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(line, _SET_SIGNAL, signal.SIGKILL)
    _signal_on_input(line, is_on=True)
    _prctl(_ON_PARENTS_DEATH, 0)
    if is_closed(line):
        _exit(0)


def _signal_on_input(line: socket.socket, *, is_on: bool) -> None:
    import fcntl

    flags = fcntl.fcntl(line, fcntl.F_GETFL) & ~os.O_ASYNC
    fcntl.fcntl(line, fcntl.F_SETFL, flags | os.O_ASYNC if is_on else flags)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def serve(control: socket.socket, greeting: bytes) -> Job:
    """Sends the greeting, and forks for each request until the caller is gone.

    It returns only in a child.
    """
    waiter, bell = socket.socketpair()
    bell.setblocking(False)
    wakeup = signal.set_wakeup_fd(bell.fileno(), warn_on_full_buffer=False)
    # Ctrl-C reaches the children too, and this process has to stay to say how they ended.
    numbers = (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    lines: dict[int, socket.socket] = {}
    parent = os.getpid()
    _signal_on_input(control, is_on=False)
    send(control, greeting)
    while True:
        if control.fileno() not in _readable([control, waiter]):
            waiter.recv(4096)
            _reap(lines)
            continue
        request, line = _next_request(control, lines)
        is_detached = request.startswith(_DETACHED)
        pid = _fork_quietly()
        if pid == 0:
            break
        if pid is None or is_detached:
            line.close()
        else:
            lines[pid] = line

    signal.set_wakeup_fd(wakeup)
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
    for each in (control, waiter, bell, *lines.values()):
        each.close()
    folder = os.fsdecode(request[1:])
    if is_detached:
        die_with_line(line)
        return Job(folder, line)
    network_namespace.die_with_parent()
    if os.getppid() != parent:
        _exit(1)
    # The child sends this, so that a caller who hears nothing knows that the job has not begun.
    with line:
        send(line, b"%d" % os.getpid())
    return Job(folder, None)


def end_library_threads() -> None:
    """Forks once, because a library such as NumPy's OpenBLAS ends its threads before a `fork()`."""
    pid = _fork_quietly()
    if pid == 0:
        _exit(0)
    if pid:
        os.waitpid(pid, 0)


def _fork_quietly() -> int | None:
    """Forks without Python's warning about threads. Returns None if the system has no room."""
    with warnings.catch_warnings(), suppress(OSError):
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()
    return None


def _next_request(
    control: socket.socket, lines: dict[int, socket.socket]
) -> tuple[bytes, socket.socket]:
    try:
        request, descriptors, _, _ = socket.recv_fds(control, _MAX_MESSAGE, 1)
    except OSError:
        _end(lines)
    if not descriptors:
        _end(lines)
    line = socket.socket(fileno=descriptors[0])
    line.settimeout(None)
    line.set_inheritable(False)
    return request, line


def _readable(lines: list[socket.socket], milliseconds: int | None = None) -> list[int]:
    """This uses `poll`, because `select` fails on the high descriptors of a busy caller."""
    poll = select.poll()
    for line in lines:
        poll.register(line, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(milliseconds)]


def _reap(lines: dict[int, socket.socket]) -> bool:
    """Reports the children that have ended, and returns whether any are left."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        if pid == 0:
            return True
        if pid in lines:
            with lines.pop(pid) as line:
                send(line, b"%d" % os.waitstatus_to_exitcode(status))


def _end(lines: dict[int, socket.socket]) -> NoReturn:
    for pid in lines:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    # Detached children are usually ending too, and the first process of a container may not reap.
    deadline = time.monotonic() + _SECONDS_TO_REAP
    while _reap({}) and time.monotonic() < deadline:
        time.sleep(0.002)
    _exit(0)
