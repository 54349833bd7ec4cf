"""Copies the memory that a tool's code can reach, just before the tool is called.

The walk starts at the arguments, globals and closure variables that the function uses. It enters
every container, but follows only those attributes of an object that the code mentions. Each helper
function or method on the way adds the names in its own code. So a tool that is a method of the
agent does not pull in the whole conversation.

Each object gets a label such as `shop:cart.items[0]`. The same code and data give the same labels
in another process, which is how a recorded change finds its object again.
"""

from __future__ import annotations

import dataclasses
import functools
import gc
import inspect
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import msgspec
from blake3 import blake3

from runback.core.stored_names import SCRIPT_MODULE, name_of
from runback.runtime.base import call_sites
from runback.runtime.base.interception import original_code
from runback.runtime.extensions.memory import objects
from runback.runtime.extensions.memory.objects import SCALARS, text_without_address
from runback.runtime.extensions.memory.usage import LibraryNames, usage_of
from runback.runtime.pipeline.wrappers import is_marked

MAX_OBJECTS = 20_000
LARGE = 100_000
"""Bytes. Plain data of this size is only packed and compared, which is far quicker than a walk."""

_REFLECTION = {"getattr", "setattr", "delattr", "vars", "__dict__", "globals", "locals"}
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_NEVER_CALLED = (*_CONSTRUCTORS, "__del__", "__init_subclass__", "__annotate_func__")
_PYDANTIC_STATE = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
_FRAMEWORK_BASES = ("pydantic", "builtins", "abc", "typing")
_CACHED_FUNCTION = type(functools.cache(len))
_RUNBACKS_CALLS = ("ask", "attempt", "checkpoint", "claim", "restore", "step", "effect", "agent")
_RUNBACKS_STEPS = tuple(
    f"runback.sdk.{module}" for module in ("ask", "attempts", "checkpoints", "claims")
)


class SavedMembers(NamedTuple):
    """The items or the attributes of one object, as they were before the call."""

    label: str
    target: Any
    before: Any
    names: set[str] | None = None
    """The attributes that the tool can change, or None for all. The set grows during the walk."""

    def label_of(self, attribute: str) -> str:
        is_module = self.label.endswith(":")
        return f"{self.label}{attribute}" if is_module else f"{self.label}.{attribute}"


class MemorySnapshot:
    """The memory that one call can reach, as it was before the call."""

    def __init__(
        self,
        function: FunctionType,
        context: dict[str, Any],
        asked: dict[str, Any],
        *,
        bound: dict[str, Any] | None = None,
        whole: dict[str, Any] | None = None,
        arguments: dict[str, Any] | None = None,
        with_contents: bool = True,
    ):
        """Each dict holds objects by their labels.

        Args:
            function: The tool's function.
            context: The arguments that did not come from the model.
            asked: The arguments that came from the model.
            bound: Objects that the code reaches in some other way, such as `self`.
            whole: Like `bound`, but the code may change any of their attributes.
            arguments: Arguments that only get a label, because their edits are stored separately.
            with_contents: Whether to fill `contents`, which takes most of the time.
        """
        self.items: list[SavedMembers] = []
        self.attributes: list[SavedMembers] = []
        self.labels: dict[int, str] = {}
        self.objects: dict[str, Any] = {}
        self.states: list[tuple[str, Callable[[], object], object]] = []
        """What can only be compared: a label, how to read the state, and the state as it was."""
        self.unknown: str | None = None
        """The label of something that may change in a way that cannot be noticed."""
        self.caches: set[str] = set()
        """The labels of the states that only show whether a cache holds anything."""
        self.iterator: str | None = None
        """The label of an iterator, which gives no sign of having been advanced."""
        self.uses_runback = False
        """Whether the code takes steps of its own, by calling a decorated function or Runback."""
        self.clients: set[str] = set()
        """The packages of the modules and connections that the code uses."""
        self.names: set[str] = set(_PYDANTIC_STATE)
        """The names that the code mentions."""
        self._module_count = len(sys.modules)

        walk = _MemoryWalk(self, function, whole or {}, with_contents)
        walk.add_roots(context, bound or {}, arguments or {})
        walk.run()
        self.contents = "\n".join(walk.plain_data)
        """All the plain data that the code uses, besides the model's arguments."""
        for name, value in asked.items():
            walk.add(name, value, is_data=True)
        walk.run()
        self.may_write = walk.may_write()
        """False if the code that was followed can only read."""

    def saved_members(self, label: str, *, of_attributes: bool) -> SavedMembers | None:
        candidates = self.attributes if of_attributes else self.items
        return next((saved for saved in candidates if saved.label == label), None)

    def is_used(self, saved: SavedMembers, name: str) -> bool:
        """Whether the code can read or write this attribute of the saved object."""
        if saved.names is None or name in saved.names:
            return True
        is_special = name.startswith("__")
        if type(saved.target) is dict:
            return "globals" in self.names and not is_special
        if isinstance(saved.target, type) and is_special:
            return name not in _NEVER_CALLED and callable(saved.before.get(name))
        return not is_special and not _REFLECTION.isdisjoint(self.names)

    def used_among(self, saved: SavedMembers, names: Iterable[str]) -> list[str]:
        """Applies `is_used` to many names, and is quick for the many globals of a module."""
        if type(saved.target) is dict and saved.names is not None and "globals" not in self.names:
            return list(filter(saved.names.__contains__, names))
        return [name for name in names if self.is_used(saved, name)]

    def new_module(self) -> str | None:
        """Names a module of the user's that was imported too late to be in the snapshot."""
        if len(sys.modules) == self._module_count:
            return None
        for name, module in list(sys.modules.copy().items())[self._module_count :]:
            if type(module) is ModuleType and call_sites.is_users_module(module):
                return f"the module {name}"
        return None


class _MemoryWalk:
    """A breadth-first walk that fills a snapshot."""

    def __init__(
        self,
        snapshot: MemorySnapshot,
        function: FunctionType,
        whole: dict[str, Any],
        with_contents: bool,
    ) -> None:
        self.plain_data: list[str] = []
        self._with_contents = with_contents
        self._snapshot = snapshot
        self._function = function
        self._whole = whole
        self._whole_ids = {id(value) for value in whole.values()}
        self._tools_package = call_sites.package_of(function.__code__.co_filename) or ""
        self._has_writing_code = False
        self._library = LibraryNames(_PYDANTIC_STATE)
        self._used_globals: dict[int, set[str]] = {}
        """By the `id` of a module's namespace: the globals that the code mentions."""
        self._unfollowed: list[tuple[SavedMembers, dict[str, Any]]] = []
        """Objects with attributes that no code has mentioned so far, and those attributes."""
        self._queue: deque[tuple[str, Any, bool]] = deque()

    def add_roots(
        self, context: dict[str, Any], bound: dict[str, Any], arguments: dict[str, Any]
    ) -> None:
        self._watch_state("the process's environment or working folder", _process_state)
        for name, value in arguments.items():
            if objects.has_identity(type(value)) and id(value) not in self._whole_ids:
                self._label(f"the argument {name}", value)
        for name, value in (self._whole | bound).items():
            self.add(name, value)
        self._follow_function("tool", self._function)
        code = self._function.__code__
        usage = usage_of(code)
        is_reflective = not _REFLECTION.isdisjoint(usage.names)
        has_keywords = bool(code.co_flags & inspect.CO_VARKEYWORDS)
        for name, value in context.items():
            if name in usage.variables or is_reflective or has_keywords:
                self.add(name, value)

    def add(self, label: str, value: Any, *, is_data: bool = False) -> None:
        """`is_data` says that the value is in a container, so any of its attributes may be read."""
        if type(value) not in SCALARS:
            self._queue.append((label, value, is_data))
        elif self._with_contents:
            self.plain_data.append(f"{label}={text_without_address(value)}")

    def run(self) -> None:
        snapshot = self._snapshot
        while self._queue or self._follow_new_names():
            if len(snapshot.labels) > MAX_OBJECTS:
                snapshot.unknown = f"more than {MAX_OBJECTS:,} objects"
                self._queue.clear()
                return
            label, value, is_data = self._queue.popleft()
            if id(value) not in snapshot.labels:
                self._visit(self._label(label, value), value, is_data)

    def may_write(self) -> bool:
        if self._has_writing_code or self._whole:
            return True
        return any(map(objects.file_of, self._library.unread_members))

    def _label(self, label: str, value: Any) -> str:
        # Two closures of one function, or two classes of one name, would share a label.
        while label in self._snapshot.objects:
            label += "'"
        self._snapshot.labels[id(value)] = label
        self._snapshot.objects[label] = value
        return label

    def _visit(self, label: str, value: Any, is_data: bool) -> None:
        cls = type(value)
        if cls in (tuple, frozenset):
            self._add_items(label, value)
        elif cls in (dict, list, set):
            self._visit_container(label, value, is_data)
        elif cls is FunctionType:
            self._visit_function(label, value)
        elif parts := objects.parts_of_callable(value):
            for name, part in parts:
                self.add(f"{label}.{name}", part)
        elif issubclass(cls, ModuleType):
            self._visit_module(label, value)
        elif issubclass(cls, type):
            self._visit_class(label, value)
        elif read := objects.state_reader(value):
            self._watch_state(label, read)
        elif objects.is_constant(cls):
            self.plain_data.append(f"{label}={text_without_address(value)}")
        elif objects.is_resource(cls) and not self._is_followed(objects.file_of(cls)):
            self._snapshot.clients.add(objects.package_of(cls))
        else:
            self._visit_instance(label, value, is_data)

    def _watch_state(self, label: str, read: Callable[[], object]) -> None:
        state = read()
        self._snapshot.states.append((label, read, state))
        if isinstance(state, str | bytes):
            self.plain_data.append(f"{label}={state!r}")

    def _visit_container(self, label: str, value: Any, is_data: bool) -> None:
        packed = b"" if is_data else _packed(value)
        if len(packed) > LARGE:
            self._snapshot.states.append((label, functools.partial(_packed, value), packed))
            if self._with_contents:
                self.plain_data.append(f"{label}={blake3(packed).digest()!r}")
            return
        before = objects.read_items(value)
        if before is not None:
            self._snapshot.items.append(SavedMembers(label, value, before))
            self._add_items(label, before)

    def _add_items(self, label: str, items: Any) -> None:
        skipped = () if self._with_contents else SCALARS
        if isinstance(items, dict):
            for index, (key, item) in enumerate(items.items()):
                if type(item) not in skipped:
                    name = repr(key) if objects.is_constant(type(key)) else f"#{index}"
                    self.add(f"{label}[{name}]", item, is_data=True)
        elif not isinstance(items, set | frozenset):
            for index, item in enumerate(items):
                if type(item) not in skipped:
                    self.add(f"{label}[{index}]", item, is_data=True)
        elif self._with_contents:
            self.plain_data.append(f"{label}={sorted(map(text_without_address, items))}")

    def _is_followed(self, file: str | None) -> bool:
        """The user's code is followed, and so is the package of a tool from a library."""
        if file is None:
            return False
        return call_sites.is_users(file) or call_sites.package_of(file) == self._tools_package

    def _visit_function(self, label: str, function: FunctionType) -> None:
        if is_marked(function) or function.__module__ in _RUNBACKS_STEPS:
            self._snapshot.uses_runback = True
        elif self._is_followed(function.__code__.co_filename):
            self._follow_function(label, function)
            self._save_attributes(label, function, self._snapshot.names)
            self.add(f"{label}.defaults", function.__defaults__)
        if "__wrapped__" in vars(function):
            self.add(f"{label}.__wrapped__", vars(function)["__wrapped__"])

    def _follow_function(self, label: str, function: FunctionType) -> None:
        code = original_code(function)
        usage = usage_of(code)
        namespace = function.__globals__
        self._has_writing_code |= usage.may_write
        self._snapshot.names.update(usage.names)
        self._library.names.update(usage.names)
        if id(namespace) not in self._used_globals:
            module = namespace.get("__name__", "")
            if module == SCRIPT_MODULE:
                module = "__main__"
            used = self._used_globals[id(namespace)] = set()
            self._save_attributes(self._label(f"{module}:", namespace), namespace, used)
        self._used_globals[id(namespace)].update(usage.globals)
        for name in sorted(usage.imports):
            self._follow_import(name, namespace.get("__package__"))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._snapshot.labels:
                self._save_attributes(self._label(f"{label}.{name}", cell), cell, None)

    def _follow_import(self, name: str, package: str | None) -> None:
        """An import inside a function may be relative to its package, or to any above that."""
        parents = package.split(".") if package else []
        for depth in range(len(parents) + 1):
            # The name is empty for `from . import x`.
            full_name = ".".join((*parents[:depth], name)).removesuffix(".")
            if module := sys.modules.get(full_name):
                self.add(full_name, module)

    def _visit_module(self, label: str, module: ModuleType) -> None:
        snapshot = self._snapshot
        namespace = vars(module)
        name = str(namespace.get("__name__"))
        if name == "runback":
            snapshot.uses_runback |= not snapshot.names.isdisjoint(_RUNBACKS_CALLS)
        elif self._is_followed(namespace.get("__file__")):
            self._save_attributes(label, module, snapshot.names)
        else:
            snapshot.clients.add(name.partition(".")[0])

    def _visit_class(self, label: str, cls: type) -> None:
        """The code names this class, so it may call the constructors."""
        if not self._is_followed(objects.file_of(cls)):
            self._snapshot.clients.add(objects.package_of(cls))
            return
        self._save_attributes(label, cls, self._snapshot.names)
        self._follow_bases(cls)
        for base in cls.__mro__:
            for name in _CONSTRUCTORS:
                if name in vars(base):
                    self.add(f"{name_of(base)}.{name}", vars(base)[name])

    def _follow_bases(self, cls: type) -> None:
        for base in cls.__mro__:
            if id(base) in self._snapshot.labels or base in self._library.unread_members:
                continue
            if self._is_followed(objects.file_of(base)):
                self._save_attributes(self._label(name_of(base), base), base, self._snapshot.names)
            elif objects.package_of(base) not in _FRAMEWORK_BASES:
                self._library.add_class(base)

    def _visit_instance(self, label: str, value: Any, is_data: bool) -> None:
        cls = type(value)
        if objects.is_iterator(cls) or "__array__" in dir(cls):
            self._visit_opaque(label, value)
            return
        if cls is _CACHED_FUNCTION:
            self._visit_cache(label, value)
            return
        if isinstance(value, tuple):
            self._add_items(label, tuple.__iter__(value))
        self._visit_container(label, value, is_data=True)
        self._follow_bases(cls)
        is_record = dataclasses.is_dataclass(cls) or hasattr(cls, _PYDANTIC_STATE[0])
        holds_data = is_data or (is_record and label != "self")
        is_users_data = holds_data and self._is_followed(objects.file_of(cls))
        if is_users_data or cls is SimpleNamespace or id(value) in self._whole_ids:
            self._save_attributes(label, value, None)
        else:
            self._save_attributes(label, value, self._library.names)

    def _visit_opaque(self, label: str, value: Any) -> None:
        """An iterator or an array can change without any change to its attributes."""
        if self._snapshot.unknown is None:
            self._snapshot.unknown = label
        if objects.is_iterator(type(value)):
            self._snapshot.iterator = label
        elif objects.is_comparable_frame(value):
            self._watch_state(label, lambda: objects.state_of_frame(value))

    def _visit_cache(self, label: str, cached: Any) -> None:
        """`functools.cache` often hides a single object that the whole program shares."""
        self.add(f"{label}.__wrapped__", cached.__wrapped__)
        self._snapshot.states.append((label, functools.partial(_count_mutable_results, cached), 0))
        self._snapshot.caches.add(label)

    def _save_attributes(self, label: str, target: Any, names: set[str] | None) -> None:
        saved = SavedMembers(label, target, objects.read_attributes(target), names)
        self._snapshot.attributes.append(saved)
        if saved.before:
            self._unfollowed.append((saved, dict(saved.before)))

    def _follow_new_names(self) -> bool:
        """Queues the attributes that newly found code mentions. Returns whether there are any."""
        self._library.expand()
        for saved, attributes in self._unfollowed:
            for name in self._snapshot.used_among(saved, attributes):
                self.add(saved.label_of(name), attributes.pop(name))
        self._unfollowed = [(saved, rest) for saved, rest in self._unfollowed if rest]
        return bool(self._queue)


def _count_mutable_results(cached: Any) -> int:
    count = 0
    for table in gc.get_referents(cached):
        if type(table) is dict and table is not vars(cached):
            count += sum(_is_mutable(type(result)) for result in list(table.values()))
    return count


def _is_mutable(cls: type) -> bool:
    return not (objects.is_constant(cls) or objects.is_resource(cls) or cls in (tuple, frozenset))


def _packed(value: Any) -> bytes:
    with suppress(TypeError, ValueError, OverflowError, RecursionError, RuntimeError):
        return msgspec.msgpack.encode(value)
    return b""


def _process_state() -> object:
    with suppress(OSError):
        return os.getcwd(), dict(getattr(os.environ, "_data", os.environ))
    return None
