"""The warm process: loads the libraries, then forks for each job until its caller is gone."""

from __future__ import annotations

import atexit
import importlib
import os
import platform
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec

from runback.capture.functions import search
from runback.capture.guard import reruns
from runback.core.settings import DEFAULTS
from runback.isolation import network_namespace
from runback.launch import child, forking, handoff
from runback.launch.warm import program
from runback.launch.warm.loading import Loader
from runback.launch.warm.scouting import Plan
from runback.launch.warm.shelf import Shelf
from runback.providers.reads import is_known_read
from runback.runtime.base import log
from runback.runtime.base.context import unrecorded
from runback.runtime.base.redacting import redactor_for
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
    if forking.is_closed(control):
        os._exit(0)
    shelf = _load(setup, borrowed, partial(_give_up, control))
    if is_cut_off and network_namespace.attempts():
        _give_up(control, 0, "an import tries to reach the network")
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    os.dup2(errors, 2)
    os.close(errors)
    # The collector would write to every object, and so copy every page into each fork.
    search.freeze_preloaded()
    # This is registered before any other exit handler, so it runs after them.
    atexit.register(program.exit_without_teardown)
    forking.adopt_orphans()
    return _become(forking.serve(control, READY), shelf, borrowed)


def _give_up(control: socket.socket, safe: int, reason: str) -> NoReturn:
    forking.send(control, f"{safe} {reason}".encode(errors="replace"))
    os._exit(0)


def _load(setup: Setup, borrowed: list[str], give_up: Callable[[int, str], NoReturn]) -> Shelf:
    _fill_caches()
    install_hooks()
    reruns.install()
    for name in setup.plan.base:
        with suppress(ImportError):
            importlib.import_module(name)
    sys.path[:] = [place for place in sys.path if place not in borrowed]
    # A line about a hook would count as something that the hooked library prints.
    log.logger.disabled = True
    batches = Loader(setup.plan, give_up, is_moved=setup.is_moved).load()
    log.logger.disabled = False
    return Shelf(batches)


def _fill_caches() -> None:
    """Does once what nearly every run would do for itself."""
    # SDKs ask this at their first request, and it starts a process.
    platform.platform()
    # These compile large patterns.
    redactor_for(DEFAULTS).redact_text(__doc__ or "")
    is_known_read("/", {})


def _become(job: forking.Job, shelf: Shelf, borrowed: list[str]) -> Callable[[], object]:
    folder = job.folder
    try:
        directory, *words = map(os.fsdecode, Path(folder, REQUEST).read_bytes().split(b"\0"))
        os.chdir(directory)
        named = program.enter(words)
        sys.path.extend(borrowed)
        shelf.install()
        child.attach(folder, {}, job.line)
        sys.path[:] = [place for place in sys.path if place not in borrowed]
        with unrecorded():
            return program.runner(named)
    except BaseException as problem:
        Path(folder, handoff.UNATTACHED).write_text(f"{sys.executable} ({problem!r})")
        os._exit(2)
