"""Starts a process that can reach neither the network nor any other process.

The fence keeps a fork's commands from changing real files, but a fork needs the network for its
model, and its commands would inherit that. So each is started from a short-lived thread that has
given up more. A seccomp filter refuses every new socket, which covers UDP and Unix sockets also on
kernels whose Landlock does not. The numbers here are those of `linux/seccomp.h`, `linux/filter.h`
and each machine's table of system calls.
"""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from collections.abc import Callable
from typing import NamedTuple

from runback.isolation import fence, landlock


class _Machine(NamedTuple):
    architecture: int
    socket: int
    kill: int


_MACHINES = {"x86_64": _Machine(0xC000003E, 41, 62), "aarch64": _Machine(0xC00000B7, 198, 129)}
_PIDFD_SEND_SIGNAL, _IO_URING_SETUP = 424, 425
_SET_SECCOMP, _FILTER_MODE = 22, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_CALL_NUMBER, _ARCHITECTURE = 0, 4
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.EACCES


def is_available() -> bool:
    if not fence.is_in_force():
        return False
    return os.uname().machine in _MACHINES and struct.calcsize("P") == 8


def start(begin: Callable[[], object]) -> bool:
    """Calls `begin`, which starts the process. Returns False, without calling `begin`, if the
    kernel refuses the restrictions."""

    def restricted() -> bool:
        try:
            _restrict_this_thread()
        except OSError:
            return False
        begin()
        return True

    # Which files may be written is left to the fence that is around the whole fork.
    return bool(fence.start_enclosed(["/"], restricted))


def _restrict_this_thread() -> None:
    machine = _MACHINES[os.uname().machine]
    refused = [machine.socket, _IO_URING_SETUP]
    if landlock.version() >= landlock.SIGNALS:
        landlock.confine_signals()
    else:
        # A filter cannot tell the command's own children from other processes.
        refused += [machine.kill, _PIDFD_SEND_SIGNAL]
    _refuse_calls(machine.architecture, refused)


def _refuse_calls(architecture: int, numbers: list[int]) -> None:
    """Installs a seccomp filter that fails these system calls. Each instruction is an opcode, the
    number of instructions to skip if its test is true, the number if false, and an operand."""
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_JUMP_IF_EQUAL, 1, 0, architecture),
        (_RETURN, 0, 0, _REFUSE),
        (_LOAD, 0, 0, _CALL_NUMBER),
    ]
    for number in numbers:
        program += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _REFUSE)]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_SET_SECCOMP, ctypes.c_ulong(_FILTER_MODE), header, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "the seccomp filter was refused")
