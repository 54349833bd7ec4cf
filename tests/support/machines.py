"""Runs a command as it would run on a stricter machine. Only that command is affected.

    python machines.py [no-privileges] [no-namespaces] [no-landlock] -- COMMAND...

A seccomp filter makes the system calls fail as they do there: `unshare` as on Ubuntu 24.04, and
Landlock as on a kernel that was built without it. With `no-privileges`, root gives up its
capabilities, which makes it an ordinary user to the kernel. Another user might not be able to read
this Python.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

UNSHARE = {"x86_64": 272, "aarch64": 97}
CREATE_RULESET = 444
SET_SECCOMP, SET_SECUREBITS, NO_NEW_PRIVILEGES = 22, 28, 38
FILTER, NO_ROOT = 2, 1
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL, ALLOW = 0x00050000, 0x7FFF0000


def command(*limits):
    return [sys.executable, __file__, *limits, "--"]


def give_up_privileges():
    """The next program starts with no capability, also for root."""
    if os.geteuid() == 0:
        assert prctl(SET_SECUREBITS, NO_ROOT) == 0


def prctl(option, value, pointer=None):
    word = ctypes.c_ulong
    return ctypes.CDLL(None).prctl(option, word(value), pointer, word(0), word(0))


def refuse(calls):
    lines = [(LOAD_NUMBER, 0, 0, 0)]
    for number, error in calls.items():
        lines += [(JUMP_IF_EQUAL, 0, 1, number), (RETURN, 0, 0, FAIL | error)]
    lines.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in lines))
    program = struct.pack("HP", len(lines), ctypes.addressof(code))
    assert prctl(NO_NEW_PRIVILEGES, 1) == 0
    assert prctl(SET_SECCOMP, FILTER, program) == 0


if __name__ == "__main__":
    split = sys.argv.index("--")
    known = {
        "no-namespaces": (UNSHARE[platform.machine()], errno.EPERM),
        "no-landlock": (CREATE_RULESET, errno.ENOSYS),
    }
    limits = sys.argv[1:split]
    if "no-privileges" in limits:
        limits.remove("no-privileges")
        give_up_privileges()
    if limits:
        refuse(dict(known[limit] for limit in limits))
    os.execv(sys.argv[split + 1], sys.argv[split + 1 :])
