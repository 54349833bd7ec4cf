"""The fence: what the kernel lets a rerun, and the processes that it starts, change.

Python's own writes are redirected to a private copy elsewhere. The fence refuses those that get
past that. It cannot be taken down again, so it is only put around a process that has nothing real
to write later.
"""

from __future__ import annotations

import _thread
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

from runback.isolation import landlock

T = TypeVar("T")

_is_in_force = False


def is_kernel_wanted() -> bool:
    return os.environ.get("RUNBACK_GUARD") != "python"


def is_available() -> bool:
    return is_kernel_wanted() and landlock.version() >= landlock.FILES


def is_in_force() -> bool:
    """Whether the kernel refuses the writes of this process and of its children."""
    return _is_in_force


def enclose_this_process(
    writable: Sequence[str], *, refuse_internet: bool, refuse_unix_sockets: bool
) -> bool:
    """Whether it worked. It must be called before the agent starts a thread."""
    global _is_in_force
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


def start_enclosed(writable: Sequence[str], start: Callable[[], T]) -> T | None:
    """Calls `start` on a thread with a fence of its own, which a process that it starts inherits.
    None, and no call, if the kernel would not put the fence up."""
    outcomes: SimpleQueue[T | BaseException | None] = SimpleQueue()

    def work() -> None:
        try:
            landlock.restrict([*writable, *_devices()])
        except OSError:
            outcomes.put(None)
            return
        try:
            outcomes.put(start())
        except BaseException as error:
            outcomes.put(error)

    # A thread that `threading` started would count as a task of the run.
    _thread.start_new_thread(work, ())
    outcome = outcomes.get()
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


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
