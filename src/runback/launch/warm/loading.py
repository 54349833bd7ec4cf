"""Imports libraries ahead of any run, and gives up at the first that would leave a trace.

An import is safe to share if it only reads, and only what will be the same in each run. What it
read is kept, so that each run can check that.
"""

from __future__ import annotations

import _thread
import atexit
import ctypes
import importlib
import itertools
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any, NoReturn

from runback.launch import forking
from runback.launch.warm.scouting import DIRECTORY, ENVIRONMENT, Import, Plan, file_of
from runback.launch.warm.shelf import Batch, fact
from runback.runtime.base import call_sites

_TRACES = frozenset(
    (
        *("socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo"),
        *("socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo", "syslog.syslog"),
        *("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "os.fork", "os.forkpty"),
        *("os.kill", "os.killpg", "os.chdir", "builtins.input"),
        *("_thread.start_new_thread", "_thread.start_joinable_thread", "sqlite3.connect"),
        *("os.remove", "os.rmdir", "os.mkdir", "os.rename", "os.truncate", "os.link", "os.symlink"),
        *("os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"),
    )
)
# Python 3.11 raises no audit event for a new thread, and a short one is gone before it is counted.
_UNAUDITED = (
    ((_thread, "start_new_thread"), (threading, "_start_new_thread"))
    if sys.version_info < (3, 12)
    else ()
)
_SHAREABLE_DRAWS = (
    "opentelemetry.context",  # Its uuids only keep keys apart within one process.
    "langsmith._internal._constants",  # It draws the boundary of multipart requests.
    "langchain.agents.middleware.internal_call_transformer",  # Its token never leaves the process.
    "multiprocessing.process",  # Every child of a process inherits this key in any case.
)
"""The modules whose random values, drawn at import, may be the same in every run."""
# Rich, which httpx imports, numbers its links from a random start: module, name and bits.
_RICH, _COUNTER, _BITS = "rich.style", "_id_generator", 24
_READS = ("open", "os.listdir", "os.scandir")
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Loader:
    def __init__(
        self, plan: Plan, give_up: Callable[[int, str], NoReturn], *, is_moved: bool
    ) -> None:
        """`give_up` is told how many of the plan's imports were safe, and why the next is not. It
        ends the process, because a library could swallow an exception."""
        self._plan, self._give_up, self._is_moved = plan, give_up, is_moved
        self._directory = os.path.join(os.getcwd(), "")
        self._position = 0
        self._batch: Batch | None = None
        self._read: set[str] = set()
        self._drawn: list[tuple[dict[str, Any], bytes]] = []

    def load(self) -> list[Batch]:
        batches = []
        with self._watching():
            for position, wanted in enumerate(self._plan.imports):
                self._position = position
                if wanted.name not in sys.modules:
                    batches.append(self._import(wanted))
                if file_of(sys.modules.get(wanted.name)) != wanted.file:
                    self._refuse("it comes from another file than in the first run")
        return batches

    def _import(self, wanted: Import) -> Batch:
        known, before, self._read = set(sys.modules), _state(), set()
        chance = random.getstate()
        batch = self._batch = Batch(wanted.name)
        try:
            importlib.import_module(wanted.name)
        except BaseException as error:
            self._refuse(f"it raises {type(error).__name__}")
        self._batch = None
        batch.take([name for name in sys.modules if name not in known])
        self._draw_again(batch)
        if random.getstate() != chance:
            self._count_again(batch, chance)
        read = self._read
        if any(
            (file_of(m) or "").endswith(tuple(EXTENSION_SUFFIXES)) for m in batch.modules.values()
        ):
            # Native code reads the environment unseen.
            read.add(ENVIRONMENT)
        if _state() != before:
            forking.end_library_threads()
        if _state() != before:
            self._refuse("it prints, or changes threads, files, variables or the search path")
        if read & wanted.edited or (self._is_moved and DIRECTORY in read):
            self._refuse("it depends on a variable or a folder that the agent changes first")
        batch.facts = {name: fact(name) for name in tuple(read)}
        return batch

    def _refuse(self, reason: str, *_: object) -> NoReturn:
        self._batch = None
        self._give_up(self._position, reason)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        variables = type(os.environ)
        argv, sys.argv = sys.argv, _Arguments(sys.argv)
        _Arguments.on_read = lambda: self._batch and self._refuse("it reads sys.argv")
        no_thread = partial(self._refuse, "it starts a thread")
        sys.addaudithook(self._audit)
        sys.meta_path.insert(0, self)
        with ExitStack() as undo:
            for owner, name, around in (
                (variables, "__getitem__", self._variable),
                (variables, "__iter__", self._reading(ENVIRONMENT)),
                (os, "getcwd", self._reading(DIRECTORY)),
                (os, "urandom", self._draw),
                (random, "_urandom", self._draw),
                (random.Random, "seed", self._seed),
                (atexit, "register", self._at_exit),
                *((owner, name, no_thread) for owner, name in _UNAUDITED),
            ):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, self._while_importing(getattr(owner, name), around))
            yield
        sys.meta_path.remove(self)
        sys.argv = argv

    def _while_importing(self, original: Any, around: Any) -> Any:
        """A library may keep a reference to this, so afterwards it must behave as the original."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if self._batch else original(*args, **kwargs)

        return watched

    def _variable(self, get: Callable[..., Any], environment: object, name: str | bytes) -> Any:
        self._read.add(os.fsdecode(name))
        return get(environment, name)

    def _reading(self, name: str) -> Callable[..., Any]:
        def note(original: Callable[..., Any], *args: Any) -> Any:
            self._read.add(name)
            return original(*args)

        return note

    def _draw(self, urandom: Callable[[int], bytes], size: int) -> bytes:
        """Every run would get the same bytes, unless it draws them again."""
        drawn, stack = urandom(size), [frame.f_globals for frame in call_sites.frames()]
        modules = (names.get("__name__") for names in stack)
        drawer = next((name for name in modules if name not in ("uuid", "secrets", "random")), None)
        if drawer in _SHAREABLE_DRAWS:
            return drawn
        if self._batch and any(names.get("__name__") == "numpy.random" for names in stack):
            self._batch.reseeds.append(lambda: sys.modules["numpy.random"].seed())
        else:
            self._drawn.append((stack[0], drawn))
        return drawn

    def _draw_again(self, batch: Batch) -> None:
        """Only bytes that a module keeps as they are can be replaced."""
        while self._drawn:
            names, drawn = self._drawn.pop()
            holders = [name for name, value in names.items() if value is drawn]
            if not holders:
                self._refuse("it keeps a random value")
            batch.reseeds.append(partial(_redraw, names, holders, len(drawn)))

    def _count_again(self, batch: Batch, before: tuple[Any, ...]) -> None:
        """There is no telling what an import made of a draw from `random`, unless it was Rich's,
        and the only one."""
        twin, names = random.Random(0), getattr(batch.modules.get(_RICH), "__dict__", {})
        twin.setstate(before)
        unused = repr(itertools.count(twin.getrandbits(_BITS)))
        if twin.getstate() != random.getstate() or repr(names.get(_COUNTER)) != unused:
            self._refuse("it draws from `random`")
        batch.reseeds.append(partial(_recount, names))
        batch.draws = True

    def _seed(self, seed: Callable[..., None], generator: Any, a: Any = None, **rest: Any) -> None:
        if self._batch and a is None:
            # The method is looked up later, because a run that is going to park hooks it.
            self._batch.reseeds.append(lambda: generator.seed())
        seed(generator, a, **rest)

    def _at_exit(self, _: object, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Registered now, it would run after the run has ended, where no guard watches."""
        assert self._batch
        self._batch.exits.append((handler, args, kwargs))
        return handler

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self._batch and path is None:
            self._batch.sought.add(name)
            if name in self._plan.own:
                self._refuse(f"it imports {name}, which is the agent's own")

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if not self._batch or not (event in _TRACES or event in _READS):
            return
        # Python reads sources and writes bytecode through the file functions that Runback wraps.
        caller = next(call_sites.frames(), None)
        if caller and caller.f_code.co_filename.startswith("<frozen importlib"):
            return
        if event in _TRACES or (event == "open" and args[2] & _WRITES):
            self._refuse(f"it calls {event}")
        if not isinstance(args[0], int):
            path = os.path.join(self._directory, os.fsdecode(args[0] or "."))
            is_local = os.path.normpath(path).startswith(self._directory)
            # The agent may change its own files. Its folder is listed in any search for packages.
            if event == "open" and is_local and call_sites.is_users(path):
                self._refuse("it reads one of the agent's files")
            if event != "open" and not os.path.isabs(args[0] or "."):
                self._read.add(DIRECTORY)


def _redraw(names: dict[str, Any], holders: list[str], size: int) -> None:
    names.update(dict.fromkeys(holders, os.urandom(size)))


def _recount(names: dict[str, Any]) -> None:
    names[_COUNTER] = itertools.count(random.getrandbits(_BITS))


class _Arguments(list[str]):
    """Each run has its own."""

    on_read: Callable[[], object]

    def __getitem__(self, index: Any) -> Any:
        _Arguments.on_read()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        _Arguments.on_read()
        return super().__iter__()

    def __len__(self) -> int:
        _Arguments.on_read()
        return super().__len__()

    def __contains__(self, word: object) -> bool:
        _Arguments.on_read()
        return super().__contains__(word)


def _state() -> tuple[object, ...]:
    """What an import must leave as it was, even one that is native code."""
    sys.stdout.flush()
    sys.stderr.flush()
    return (
        *(os.listdir(f"/proc/self/{what}") for what in ("task", "fd")),
        os.fstat(1).st_size,
        _native_environment(),
        (sys.stdin, sys.stdout, sys.stderr, list(sys.path)),
    )


def _native_environment() -> set[bytes]:
    """Returns the variables as native code sees them. NumPy sets one only while it loads."""
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.pythonapi, "environ")
    return set(itertools.takewhile(bool, map(entries.__getitem__, itertools.count())))
