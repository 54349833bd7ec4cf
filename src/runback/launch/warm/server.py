"""The warm process: loads the libraries, then forks for each job until its caller is gone."""

from __future__ import annotations

import atexit
import ctypes
import gc
import importlib
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec

from runback.capture.guard import reruns
from runback.isolation import network_namespace
from runback.launch import child, handoff
from runback.launch.warm import program
from runback.launch.warm.loading import Loader
from runback.launch.warm.scouting import Plan
from runback.launch.warm.shelf import Shelf
from runback.runtime.base.context import unrecorded
from runback.sdk.bootstrap import install_hooks

READY, REQUEST = b"ready", "request"


class Setup(msgspec.Struct, frozen=True):
    plan: Plan
    is_replay: bool
    is_moved: bool


def serve(descriptor: int, errors: int, file: str, borrowed: list[str]) -> Callable[[], object]:
    """Returns only in a fork, with the agent's program."""
    control = socket.socket(fileno=descriptor)
    setup = msgspec.msgpack.decode(Path(file).read_bytes(), type=Setup)
    is_cut_off = setup.is_replay and network_namespace.cut_network()
    network_namespace.die_with_parent()
    if _readable([control], 0):
        os._exit(0)
    shelf = _load(setup, borrowed, partial(_give_up, control))
    if is_cut_off and network_namespace.attempts():
        _give_up(control, 0)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    os.dup2(errors, 2)
    os.close(errors)
    # The collector would write to every object, and so copy every page into each fork.
    gc.freeze()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(shelf))
    atexit.register(shelf.spare_teardown)
    control.send(READY)
    return _become(_fork_on_request(control), shelf, borrowed)


def _readable(lines: list[socket.socket], milliseconds: int | None = None) -> list[int]:
    """Not `select`, which fails on the high descriptors that a busy caller hands over."""
    poll = select.poll()
    for line in lines:
        poll.register(line, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(milliseconds)]


def _give_up(control: socket.socket, safe: int) -> NoReturn:
    with suppress(OSError):
        control.send(str(safe).encode())
    os._exit(0)


def _load(setup: Setup, borrowed: list[str], give_up: Callable[[int], NoReturn]) -> Shelf:
    install_hooks()
    reruns.install()
    for name in setup.plan.base:
        with suppress(ImportError):
            importlib.import_module(name)
    sys.path[:] = [place for place in sys.path if place not in borrowed]
    return Shelf(Loader(setup.plan, give_up, is_moved=setup.is_moved).load())


def _fork_on_request(control: socket.socket) -> str:
    """Each request brings a line, on which its fork's id and then its exit status are sent."""
    waiter, bell = socket.socketpair()
    bell.setblocking(False)
    signal.set_wakeup_fd(bell.fileno(), warn_on_full_buffer=False)
    # Ctrl-C reaches the forks too, and this process has to stay to say how they ended.
    numbers = (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    lines: dict[int, socket.socket] = {}
    parent = os.getpid()
    while True:
        if control.fileno() not in _readable([control, waiter]):
            waiter.recv(4096)
            _reap(lines)
            continue
        folder, descriptors, _, _ = socket.recv_fds(control, 1 << 16, 1)
        if not folder:
            _dismiss(lines)
        line = socket.socket(fileno=descriptors[0])
        if pid := os.fork():
            lines[pid] = line
            continue
        network_namespace.die_with_parent()
        if os.getppid() != parent:
            os._exit(1)
        signal.set_wakeup_fd(-1)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        # Sent from here, so that a caller who hears nothing knows that the job has not begun.
        _tell(line, os.getpid())
        for each in (control, waiter, bell, line, *lines.values()):
            each.close()
        return os.fsdecode(folder)


def _tell(line: socket.socket, number: int) -> None:
    with suppress(OSError):
        line.send(str(number).encode(), socket.MSG_NOSIGNAL)


def _reap(lines: dict[int, socket.socket]) -> None:
    while lines and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        with lines.pop(ended[0]) as line:
            _tell(line, os.waitstatus_to_exitcode(ended[1]))


def _dismiss(lines: dict[int, socket.socket]) -> NoReturn:
    for pid in lines:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    os._exit(0)


def _become(folder: str, shelf: Shelf, borrowed: list[str]) -> Callable[[], object]:
    try:
        directory, *words = map(os.fsdecode, Path(folder, REQUEST).read_bytes().split(b"\0"))
        os.chdir(directory)
        named = program.enter(words)
        sys.path.extend(borrowed)
        shelf.install()
        child.attach(folder, {})
        sys.path[:] = [place for place in sys.path if place not in borrowed]
        with unrecorded():
            return program.runner(named)
    except BaseException as problem:
        Path(folder, handoff.UNATTACHED).write_text(f"{sys.executable} ({problem!r})")
        os._exit(2)
