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
_FAILURES = ("OutNoRoutes", "AttemptFails", "NoPorts")


def cut_network() -> bool:
    """Whether it worked. It must be called while the process still has one thread."""
    if sys.platform != "linux" or not is_kernel_wanted():
        return False
    import ctypes
    import fcntl

    unshare, user, group = ctypes.CDLL(None).unshare, os.geteuid(), os.getegid()
    if unshare(_NEW_NETWORK) != 0:
        if not _can_map_users(unshare, user, group) or unshare(_NEW_USER | _NEW_NETWORK) != 0:
            return False
        _map(user, group)
    with suppress(OSError), socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP_LOOPBACK_RUNNING))
    return True


def die_with_parent() -> None:
    """So that `kill -9` of the launcher ends the agent, as it would have without a launcher."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_ON_PARENTS_DEATH, signal.SIGKILL, 0, 0, 0)


def _can_map_users(unshare: Callable[[int], int], user: int, group: int) -> bool:
    """Tried in a child: a system may allow the namespace but not the map, with no way back."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    status = 1
    try:
        if unshare(_NEW_USER | _NEW_NETWORK) == 0:
            _map(user, group)
            status = 0
    finally:
        os._exit(status)


def _map(user: int, group: int) -> None:
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def attempts() -> int:
    """How many times anything in the namespace tried to reach what is not there."""
    with suppress(OSError):
        lines = [line.split() for line in Path("/proc/self/net/snmp").read_text().splitlines()]
        tables = (zip(*pair, strict=False) for pair in zip(lines[::2], lines[1::2], strict=False))
        return sum(int(count) for table in tables for name, count in table if name in _FAILURES)
    return 0
