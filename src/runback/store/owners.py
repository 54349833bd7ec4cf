"""Identifies the process that holds a lease, and tells whether that process has died."""

from __future__ import annotations

import os
import platform
from pathlib import Path

_signal = os.kill
"""The original function, taken before a run patches it."""


def this_process() -> str:
    """Returns the host name, process id and start time, separated by spaces."""
    pid = os.getpid()
    return f"{platform.node()} {pid} {_start_time(pid)}"


def is_gone(owner: str) -> bool:
    """True only if the process is certainly dead, which is never known of one on another
    machine."""
    host, pid, start_time = ("  " + owner).rsplit(" ", 2)
    if host.strip() != platform.node() or not pid.isdecimal() or os.name != "posix":
        return False
    try:
        _signal(int(pid), 0)
    except ProcessLookupError:
        return True
    except (PermissionError, OverflowError):
        return False
    return _start_time(int(pid)) != start_time


def _start_time(pid: int) -> str:
    """Returns when the process started, since ids are reused. Empty where the system does not
    say."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return ""
    return "ended" if fields[0] == b"Z" else fields[19].decode()
