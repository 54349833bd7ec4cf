"""Cuts a process off from the network below Python, where Linux allows it.

The process gets a network namespace of its own, with nothing in it but a private loopback. That
also holds for native clients, and for the processes that it starts.
"""

from __future__ import annotations

import os
import signal
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runback.isolation.fence import is_kernel_wanted

_NEW_NETWORK, _NEW_USER = 0x40000000, 0x10000000
_SET_FLAGS, _UP_LOOPBACK_RUNNING = 0x8914, 0x49
_ON_PARENTS_DEATH = 1
COUNTERS = "/proc/self/net/snmp"
_FAILURE_COUNTERS = ("OutNoRoutes", "AttemptFails", "NoPorts")


def cut_network() -> bool:
    """Moves this process to an empty network namespace, and returns whether that worked. It must be
    called while the process still has one thread."""
    if sys.platform != "linux" or not is_kernel_wanted():
        return False
    import ctypes
    import fcntl

    unshare = ctypes.CDLL(None).unshare
    user, group = os.geteuid(), os.getegid()
    if unshare(_NEW_NETWORK) != 0:
        if not _can_map_users(unshare, user, group) or unshare(_NEW_USER | _NEW_NETWORK) != 0:
            return False
        _map_user(user, group)
    with suppress(OSError), socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP_LOOPBACK_RUNNING))
    return True


def die_with_parent() -> None:
    """Makes `kill -9` of the launcher end the agent, as it would have without a launcher."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_ON_PARENTS_DEATH, signal.SIGKILL, 0, 0, 0)


def _can_map_users(unshare: Callable[[int], int], user: int, group: int) -> bool:
    """Tries a user namespace in a child process. A system may allow the namespace but not the user
    map, and a process cannot leave the namespace again."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    status = 1
    try:
        if unshare(_NEW_USER | _NEW_NETWORK) == 0:
            _map_user(user, group)
            status = 0
    finally:
        os._exit(status)


def _map_user(user: int, group: int) -> None:
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def attempts() -> int:
    """Counts the failed attempts to reach the network by any process in this namespace."""
    try:
        return attempts_in(Path(COUNTERS).read_text())
    except OSError:
        return 0


def attempts_in(counters: str) -> int:
    lines = counters.splitlines()
    total = 0
    # Each protocol has a line of counters' names, and then a line of their values.
    for names, counts in zip(lines[::2], lines[1::2], strict=False):
        for name, count in zip(names.split(), counts.split(), strict=False):
            if name in _FAILURE_COUNTERS:
                total += int(count)
    return total
