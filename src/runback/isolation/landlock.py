"""Landlock, the part of Linux with which a process gives up rights. It needs no privilege.

A ruleset names the kinds of access that are to be refused, and then the exceptions. Once it is in
force it binds the calling thread, and the threads and processes that this one starts, for good.
Other threads of the process stay free. The numbers here are those of `linux/landlock.h`.
"""

from __future__ import annotations

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Iterable
from functools import cache

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = 1
_PATH_RULE = 1
_NO_NEW_PRIVILEGES = 38

_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_MOVE_ACROSS_FOLDERS = 1 << 13
_TRUNCATE = 1 << 14
_REACH_UNIX_SOCKET = 1 << 16
_RIGHTS_OF_A_FILE = _WRITE_FILE | _TRUNCATE | _REACH_UNIX_SOCKET
_CONNECT_TCP = 1 << 1
_SEND_UDP = 1 << 3
_ABSTRACT_SOCKETS = 1 << 0
_SIGNALS = 1 << 1

# The first version of Landlock that can refuse each kind of access. Version 1 is not used: it lets
# no file move from one folder to another, even where both may be written.
FILES, TRUNCATION, TCP, ABSTRACT_SOCKETS, UNIX_SOCKETS, UDP = 2, 3, 4, 6, 9, 10
SIGNALS = 6


@cache
def version() -> int:
    """Returns the kernel's version of Landlock, or 0 if it has none."""
    if sys.platform != "linux":
        return 0
    try:
        return _call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(
    writable: Iterable[str], *, refuse_internet: bool = False, refuse_unix_sockets: bool = False
) -> None:
    """Lets this thread change only these files and the contents of these folders from now on. A
    Unix socket among them can still be reached. Paths that do not exist are skipped."""
    files = _WRITE_FILE | _REMOVE_AND_MAKE | _MOVE_ACROSS_FOLDERS | _since(TRUNCATION, _TRUNCATE)
    network = scopes = 0
    if refuse_internet:
        network = _since(TCP, _CONNECT_TCP) | _since(UDP, _SEND_UDP)
    if refuse_unix_sockets:
        files |= _since(UNIX_SOCKETS, _REACH_UNIX_SOCKET)
        scopes = _since(ABSTRACT_SOCKETS, _ABSTRACT_SOCKETS)
    refused = struct.pack("=QQQ", files, network, scopes)
    ruleset = _call(_CREATE_RULESET, refused, len(refused), 0)
    try:
        for path in writable:
            _allow(ruleset, path, files)
        _libc().prctl(*map(ctypes.c_ulong, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
        _call(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def confine_signals() -> None:
    """Lets this thread signal only the processes that it starts from now on, and their descendants.
    `restrict` must have been called first."""
    refused = struct.pack("=QQQ", 0, 0, _SIGNALS)
    ruleset = _call(_CREATE_RULESET, refused, len(refused), 0)
    try:
        _call(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def _since(first: int, right: int) -> int:
    """Returns the right if the kernel has at least this version of Landlock, and otherwise 0."""
    return right if version() >= first else 0


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:
        return
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _RIGHTS_OF_A_FILE
        _call(_ADD_RULE, ruleset, _PATH_RULE, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        os.close(descriptor)


def _call(number: int, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = _libc().syscall(ctypes.c_long(number), *words)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
