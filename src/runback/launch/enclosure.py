"""Puts a wrapper behind the kernel's guards, and then becomes that wrapper.

This is a process of its own because only a process with one thread can enter a user namespace.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
from pathlib import Path

import msgspec

from runback.isolation import network_namespace
from runback.launch import fencing, handoff
from runback.runtime.base.specs import RunSpec


def main() -> None:
    """The arguments are the handoff folder, a socket to the launcher, and the wrapper's command."""
    folder, descriptor, *command = sys.argv[1:]
    spec = msgspec.msgpack.decode(Path(folder, handoff.SPEC).read_bytes(), type=RunSpec)
    guards = fencing.contain_this_process(spec, folder)
    with socket.socket(fileno=int(descriptor)) as launcher:
        if guards.has_namespace:
            Path(folder, handoff.NAMESPACE).touch()
            # The open file lets the launcher read the counters after the last process has ended.
            with open(network_namespace.COUNTERS, "rb") as counters:
                socket.send_fds(launcher, [b"."], [counters.fileno()])
    # Python ignores these signals, and the wrapper would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)
