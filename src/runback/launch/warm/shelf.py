"""Keeps what was loaded ahead out of sight until the agent imports it.

Only then is it known whether the agent has changed something that the import would have read. If
it has, the rest of the shelf is dropped, and Python imports as usual.
"""

from __future__ import annotations

import atexit
import copy
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from runback.launch.warm.scouting import DIRECTORY, ENVIRONMENT
from runback.runtime.base import patching
from runback.runtime.base.context import unrecorded


def fact(name: str) -> object:
    if name == DIRECTORY:
        return os.getcwd()
    return dict(os.environ) if name == ENVIRONMENT else os.environ.get(name)


class Batch:
    """What one import brought with it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.modules: dict[str, Any] = {}
        self.facts: dict[str, object] = {}
        self.sought: set[str] = set()
        """The packages that it looked for, found or not."""
        self.exits: list[tuple[Callable[..., object], tuple[Any, ...], dict[str, Any]]] = []
        self.reseeds: list[Callable[[], object]] = []
        self.draws = False
        """Whether it moves `random` on. An agent that has seeded it can tell when that happens,
        so such a batch never comes along with another import."""
        self.hooks = {name: list(due) for name, due in patching.due_on_import.items()}
        """Those that waited for an import before this one, and must again if it is dropped."""
        self._bound: list[tuple[dict[str, Any], str, Any]] = []

    def take(self, names: list[str]) -> None:
        # Runback and the agent share Python's own modules, so those stay in sight.
        ours = (name for name in names if name.partition(".")[0] not in sys.stdlib_module_names)
        self.modules = {name: sys.modules[name] for name in ours}

    def hide(self) -> None:
        for name, module in self.modules.items():
            sys.modules.pop(name, None)
            package, _, child = name.rpartition(".")
            if package not in self.modules:
                names = getattr(sys.modules.get(package), "__dict__", {})
                if names.get(child) is module:
                    self._bound.append((names, child, names.pop(child)))

    def reveal(self) -> None:
        if "__mp_main__" in self.modules:
            # Importing `multiprocessing` gives the main module this second name.
            self.modules["__mp_main__"] = sys.modules["__main__"]
        sys.modules.update(self.modules)
        for names, child, module in self._bound:
            names.setdefault(child, module)
        with unrecorded():
            for reseed in self.reseeds:
                reseed()
        self.register_exits(hidden=True)
        for name in self.modules.keys() & patching.due_on_import.keys():
            for hook in patching.due_on_import.pop(name):
                hook(self.modules[name])

    def register_exits(self, *, hidden: bool) -> None:
        for handler, args, kwargs in self.exits:
            package = str(getattr(handler, "__module__", "")).partition(".")[0]
            if hidden == (bool(self.modules) and package not in sys.stdlib_module_names):
                atexit.register(handler, *args, **kwargs)


class Shelf:
    def __init__(self, batches: list[Batch]) -> None:
        self._all, self._path = batches, list(sys.path)
        self._waiting = [batch for batch in batches if batch.modules]
        self._homes = {name: batch for batch in batches for name in batch.modules}
        self._lock = threading.RLock()
        for batch in reversed(batches):
            batch.hide()

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for batch in self._all:
            batch.register_exits(hidden=False)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        with self._lock:
            if (batch := self._homes.get(name)) not in self._waiting or not self._holds(name):
                return None
        real = getattr(batch.modules[name], "__spec__", None)
        spec = copy.copy(real) if real else ModuleSpec(name, None)
        spec.loader = _Loader(self, name, spec.loader)
        return spec

    def hand_over(self, name: str) -> bool:
        """Earlier batches come along, since a later one may use them."""
        with self._lock:
            batch = self._homes[name]
            if batch in self._waiting and self._holds(name):
                while batch in self._waiting:
                    self._waiting.pop(0).reveal()
            return sys.modules.get(name) is batch.modules[name]

    def _holds(self, asked: str) -> bool:
        """Whether importing now would give the same. If not, nothing more is handed over."""
        due = self._waiting[: self._waiting.index(self._homes[asked]) + 1]
        draws_unasked = any(batch.draws and batch.name != asked for batch in due)
        with suppress(OSError):
            if not draws_unasked and all(map(self._is_fresh, due)):
                return True
        for name, due_hooks in self._waiting[0].hooks.items():
            if name not in sys.modules:
                patching.due_on_import.setdefault(name, due_hooks)
        self._waiting.clear()
        return False

    def _is_fresh(self, batch: Batch) -> bool:
        present = (sys.modules[name] for name in batch.modules.keys() & sys.modules.keys())
        return (
            all(isinstance(getattr(module, "__loader__", None), _Loader) for module in present)
            and all(fact(name) == value for name, value in batch.facts.items())
            and not self._is_shadowed(batch.sought)
        )

    def _is_shadowed(self, sought: set[str]) -> bool:
        if [place for place in sys.path if place in self._path] != self._path:
            return True
        added = [place for place in sys.path if place not in self._path]
        return any(
            PathFinder.find_spec(name, added)
            and _origin(name, sys.path) != _origin(name, self._path)
            for name in sought - sys.modules.keys()
        )


def _origin(name: str, path: list[str]) -> object:
    spec = PathFinder.find_spec(name, path)
    return spec and spec.origin


class _Loader:
    def __init__(self, shelf: Shelf, name: str, real: Any) -> None:
        self._shelf, self._name, self._real = shelf, name, real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # A spec may also be used by hand, to make a module of one's own.
        if sys.modules.get(self._name) is not module or not self._shelf.hand_over(self._name):
            self._real.exec_module(module)
