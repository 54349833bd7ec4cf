"""The fence: a Landlock ruleset that limits which files a rerun and its child processes can change.

The guard redirects Python's own writes to a private copy, and the fence refuses the writes that get
past the guard. A fence cannot be removed, so it is only put around a process that has nothing real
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
    """Puts the fence around this process, and returns whether that worked. It must be called before
    the agent starts a thread."""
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
    """Calls `start` on a thread with a fence of its own, which any process that it starts inherits.
    Returns None, without calling `start`, if the kernel refuses the fence."""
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
    """Yields the terminals, graphics cards, shared memory and the like, but no disk."""
    with suppress(OSError), os.scandir("/dev") as entries:
        for entry in entries:
            with suppress(OSError):
                mode = entry.stat(follow_symlinks=False).st_mode
                if stat.S_ISCHR(mode) or stat.S_ISDIR(mode):
                    yield entry.path
    # On some systems this is a link.
    yield "/dev/shm"


def _output_files() -> Iterator[str]:
    """Yields standard output and error if they are files, because `/dev/stdout` opens the file
    anew."""
    for path in ("/proc/self/fd/1", "/proc/self/fd/2"):
        with suppress(OSError):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode) and status.st_nlink:
                yield path
