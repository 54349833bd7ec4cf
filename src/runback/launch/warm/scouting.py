"""Notes, in a cold run, what a warm process could have loaded for it."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType

import msgspec

from runback.runtime.base.call_sites import is_users
from runback.runtime.base.context import unrecorded
from runback.runtime.state.run import RunContext

DIRECTORY, ENVIRONMENT = "=directory", "=environment"
"""Facts on which an import can depend. The others are variables, whose names hold no `=`."""

_PATCHERS = {"gevent", "eventlet"}


class Import(msgspec.Struct, frozen=True, array_like=True):
    name: str
    file: str | None
    edited: frozenset[str]
    """The facts that were no longer as the process had started with."""


class Plan(msgspec.Struct, frozen=True):
    executable: str
    words: list[str]
    """Python's own command line, which for a console script is not the one that was typed."""
    environment: dict[str, str]
    """What was set on the way to Python, as the shims of version managers do."""
    base: list[str]
    """The modules that were loaded before any of the agent's code ran."""
    imports: list[Import]
    own: set[str]
    """The packages that are the user's, or that the user put in `sys.modules` by hand."""


def orders(destination: Path, environment: Mapping[str, str]) -> bytes:
    """The environment holds credentials, so only checksums of it go to disk."""
    return msgspec.json.encode([str(destination), [_sum(*pair) for pair in environment.items()]])


def _sum(name: str, value: str) -> int:
    return zlib.crc32(os.fsencode(f"{name}={value}"))


def file_of(module: object) -> str | None:
    """Without asking the module, which may load something in order to answer."""
    names = object.__getattribute__(module, "__dict__") if _is_module(module) else {}
    file = names.get("__file__")
    if file is None and getattr(names.get("__spec__"), "submodule_search_locations", None):
        file = next((os.path.join(place, "") for place in names["__path__"]), None)
    return file if isinstance(file, str) else None


def _is_module(module: object) -> bool:
    return issubclass(type(module), ModuleType)


def scout(run: RunContext, given: bytes) -> None:
    finder = _Scout(*msgspec.json.decode(given))
    sys.meta_path.insert(0, finder)
    run.extensions.at_agent_end(partial(finder.report, run))


class _Scout:
    def __init__(self, destination: str, sums: list[int]) -> None:
        self._destination, self._pid = destination, os.getpid()
        self._environment, self._directory = dict(os.environ), os.getcwd()
        self._raw = dict(vars(os.environ)["_data"])
        self._added = {n: v for n, v in os.environ.items() if _sum(n, v) not in sums}
        self._base = {name: sys.modules[name] for name in sys.modules if name != "__main__"}
        self._asked: dict[str, frozenset[str]] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # An earlier request may have been a mere look.
        self._asked.pop(name, None)
        self._asked[name] = self._edited()

    def _edited(self) -> frozenset[str]:
        edited = set()
        if getattr(os.environ, "_data", None) != self._raw:
            pairs = self._environment.items() ^ dict(os.environ).items()
            edited = {ENVIRONMENT, *(name for name, _ in pairs)}
        with suppress(OSError):
            if os.getcwd() == self._directory:
                return frozenset(edited)
        return frozenset({*edited, DIRECTORY})

    def report(self, _: object) -> None:
        if os.getpid() == self._pid:
            # Without a plan, later runs merely start cold.
            with suppress(Exception), unrecorded():
                Path(self._destination).write_bytes(msgspec.msgpack.encode(self._plan()))

    def _plan(self) -> Plan:
        loaded = dict(sys.modules)
        files = {name: file_of(module) for name, module in loaded.items()}
        own = {
            name
            for name, file in files.items()
            if "." not in name and name not in self._base and (file and is_users(file))
        }
        own |= {name for name in loaded.keys() - self._asked.keys() if loaded[name] is None}
        own |= {
            name
            for name in loaded.keys() - self._asked.keys() - self._base.keys()
            if name in sys.stdlib_module_names or not files[name]
        }
        imports = [
            Import(name, files[name], edited)
            for name, edited in self._asked.copy().items()
            if name in loaded and name.partition(".")[0] not in own
        ]
        is_swapped = any(loaded.get(name) is not module for name, module in self._base.items())
        if is_swapped or _PATCHERS & loaded.keys():
            imports = []
        base = [name for name in self._base if not is_users(files.get(name) or os.__file__)]
        return Plan(sys.executable, sys.orig_argv, self._added, base, imports, own - {"__main__"})
