"""The fence: what the kernel lets a rerun, and the processes that it starts, change.

Python's own writes are redirected to a private copy elsewhere. The fence refuses those that get
past that. It cannot be taken down again, so it is only put around a process that has nothing real
to write later. One thread of that process stays outside, for the little that Runback itself has to
do there.
"""

from __future__ import annotations

import _thread
import os
import signal
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from runback.launch import landlock

T = TypeVar("T")

_is_in_force = False
_outside: _Worker | None = None


def is_kernel_wanted() -> bool:
    return os.environ.get("RUNBACK_GUARD") != "python"


def is_available() -> bool:
    return is_kernel_wanted() and landlock.version() >= landlock.FILES


def is_in_force() -> bool:
    """Whether the kernel refuses the writes of this process and of its children."""
    return _is_in_force


def enclose_this_process(
    writable: Sequence[str],
    *,
    refuse_internet: bool,
    refuse_unix_sockets: bool,
    prepare_outside: Callable[[], object],
) -> bool:
    """Whether it worked. It must be called before the agent starts a thread. The thread that stays
    outside calls `prepare_outside` first."""
    global _is_in_force, _outside
    _outside = _Worker()
    # A signal has to interrupt what the agent is waiting for, so this thread takes none.
    _outside.call(signal.pthread_sigmask, signal.SIG_BLOCK, signal.valid_signals())
    _outside.call(prepare_outside)
    try:
        landlock.restrict(
            [*writable, *_devices(), *_output_files()],
            refuse_internet=refuse_internet,
            refuse_unix_sockets=refuse_unix_sockets,
        )
    except OSError:
        return False
    _is_in_force = True
    return True


def run_outside(function: Callable[..., T], *args: Any) -> T:
    """Calls the function where the fence does not hold. That is for Runback's own work, such as
    copying a database that cannot be read without a write beside it."""
    if _outside is None or not _outside.is_reachable:
        return function(*args)
    return _outside.call(function, *args)


def start_enclosed(writable: Sequence[str], start: Callable[[], T]) -> T | None:
    """Calls `start` on a thread with a fence of its own, which a process that it starts inherits.
    None, and no call, if the kernel would not put the fence up."""
    worker = _Worker()
    try:
        try:
            worker.call(landlock.restrict, [*writable, *_devices()])
        except OSError:
            return None
        return worker.call(start)
    finally:
        worker.stop()


def _devices() -> Iterator[str]:
    """Terminals, graphics cards, shared memory and the like, but no disk."""
    with suppress(OSError), os.scandir("/dev") as entries:
        for entry in entries:
            with suppress(OSError):
                mode = entry.stat(follow_symlinks=False).st_mode
                if stat.S_ISCHR(mode) or stat.S_ISDIR(mode):
                    yield entry.path
    # On some systems this is a link.
    yield "/dev/shm"


def _output_files() -> Iterator[str]:
    """Where standard output is a file, `/dev/stdout` opens that file anew."""
    for path in ("/proc/self/fd/1", "/proc/self/fd/2"):
        with suppress(OSError):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode) and status.st_nlink:
                yield path


class _Worker:
    """A thread that `threading` does not list, so that the agent does not come across it."""

    def __init__(self) -> None:
        self._requests: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._process = os.getpid()
        self._thread = _thread.start_new_thread(self._serve, ())

    @property
    def is_reachable(self) -> bool:
        """It is not from itself, nor from the child of a `fork()`, which has no such thread."""
        return os.getpid() == self._process and _thread.get_ident() != self._thread

    def call(self, function: Callable[..., T], *args: Any) -> T:
        answers: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        def work() -> None:
            try:
                answers.put((function(*args), None))
            except BaseException as error:
                answers.put((None, error))

        self._requests.put(work)
        result, error = answers.get()
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def stop(self) -> None:
        self._requests.put(None)

    def _serve(self) -> None:
        while work := self._requests.get():
            work()
