"""Copies the memory that a tool's code can reach, just before the tool is called.

The walk starts at the arguments, globals and closure variables that the function uses. It enters
every container, but follows only those attributes of an object that the code mentions. Each helper
function and method that it meets adds the names which that one mentions. So a tool that is a method
of the agent does not drag in the whole conversation.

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
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import msgspec
from blake3 import blake3

from runback.core.codec.classes import SCRIPT_MODULE, name_of
from runback.runtime.base import call_sites
from runback.runtime.base.interception import original_code
from runback.runtime.extensions.memory import objects
from runback.runtime.extensions.memory.objects import SCALARS
from runback.runtime.extensions.memory.usage import usage_of
from runback.runtime.pipeline.wrappers import is_marked

MAX_OBJECTS = 20_000
LARGE = 100_000
"""Bytes. Plain data of this size is only hashed, which is far quicker than copying it."""

_REFLECTION = {"getattr", "setattr", "delattr", "vars", "__dict__", "globals", "locals"}
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_NEVER_CALLED = (*_CONSTRUCTORS, "__del__", "__init_subclass__", "__annotate_func__")
_MODEL_STATE = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
_FRAMEWORK_BASES = ("pydantic", "builtins", "abc", "typing")
_CACHED_FUNCTION = type(functools.cache(len))


class Copy(NamedTuple):
    """The items or the attributes of one object, as they were."""

    label: str
    target: Any
    before: Any
    names: set[str] | None = None
    """For attributes: those that the tool can change. It grows during the walk."""


class _Holder(NamedTuple):
    """An object with attributes that have not been followed yet."""

    copy: Copy
    waiting: dict[str, Any]


class Snapshot:
    def __init__(
        self,
        function: FunctionType,
        context: dict[str, Any],
        asked: dict[str, Any],
        *,
        bound: dict[str, Any] | None = None,
        whole: dict[str, Any] | None = None,
        arguments: dict[str, Any] | None = None,
    ):
        """`asked` are the arguments that came from the model, and `context` all others.

        The code reaches the objects in `bound` and `whole` in some other way, and may change any
        attribute of the latter. Those in `arguments` are only labelled: their edits are kept apart.
        """
        self.items: list[Copy] = []
        self.attributes: list[Copy] = []
        self.labels: dict[int, str] = {}
        self.objects: dict[str, Any] = {}
        self.states: list[tuple[str, Callable[[], object], object]] = []
        """What can only be compared: a label, how to read the state, and the state as it was."""
        self.unknown: str | None = None
        """The label of something that may change in a way that cannot be noticed."""
        self.caches: set[str] = set()
        """The labels of those states that only show whether a cache holds anything."""
        self.iterator: str | None = None
        """The label of an iterator, which gives no sign of having been advanced."""
        self.uses_runback = False
        """Whether the code takes steps of its own: it calls a decorated function, or Runback."""
        self.clients: set[str] = set()
        """The packages of the modules and connections that it uses."""
        self.names: set[str] = set(_MODEL_STATE)

        self._has_writing_code = False
        self._whole = {id(value) for value in (whole or {}).values()}
        self._package = call_sites.package_of(function.__code__.co_filename)
        self._library_names: set[str] = set(_MODEL_STATE)
        self._globals: dict[int, set[str]] = {}
        self._library_methods: dict[type, dict[str, Any]] = {}
        self._holders: list[_Holder] = []
        self._queue: deque[tuple[str, Any, bool]] = deque()
        self._parts: list[str] = []
        self._module_count = len(sys.modules)

        self._watch_state("the process's environment or working folder", _process_state)
        for name, value in (arguments or {}).items():
            if objects.has_identity(type(value)) and id(value) not in self._whole:
                self._label(f"the argument {name}", value)
        for name, value in ((whole or {}) | (bound or {})).items():
            self._reach(name, value)
        self._follow_function("tool", function)
        usage = usage_of(function.__code__)
        is_reflective = not _REFLECTION.isdisjoint(usage.names)
        has_keywords = bool(function.__code__.co_flags & inspect.CO_VARKEYWORDS)
        for name, value in context.items():
            if name in usage.variables or is_reflective or has_keywords:
                self._reach(name, value)
        self._walk()
        self.contents = "\n".join(self._parts)
        """All the plain data that it uses, besides the model's arguments."""
        for name, value in asked.items():
            self._reach(name, value, is_data=True)
        self._walk()

    @property
    def may_write(self) -> bool:
        """False if the code that was followed can only read."""
        has_library_objects = any(objects.file_of(cls) for cls in self._library_methods)
        return self._has_writing_code or has_library_objects or bool(self._whole)

    def copy_of(self, label: str, *, of_attributes: bool) -> Copy | None:
        copies = self.attributes if of_attributes else self.items
        return next((copy for copy in copies if copy.label == label), None)

    def _reach(self, label: str, value: Any, *, is_data: bool = False) -> None:
        """`is_data` says that it lies in a container, where any of its attributes may be read."""
        if type(value) in SCALARS:
            self._parts.append(f"{label}={_text_of(value)}")
        else:
            self._queue.append((label, value, is_data))

    def _walk(self) -> None:
        while self._queue or self._follow_new_names():
            if len(self.labels) > MAX_OBJECTS:
                self.unknown = f"more than {MAX_OBJECTS:,} objects"
                self._queue.clear()
                return
            label, value, is_data = self._queue.popleft()
            if id(value) not in self.labels:
                self._label(label, value)
                self._visit(label, value, is_data)

    def _label(self, label: str, value: Any) -> None:
        # Two closures of one function, or two classes of one name, would share a label.
        while label in self.objects:
            label += "'"
        self.labels[id(value)], self.objects[label] = label, value

    def _visit(self, label: str, value: Any, is_data: bool) -> None:
        label, cls = self.labels[id(value)], type(value)
        if cls in (tuple, frozenset):
            self._reach_items(label, value)
        elif cls in (dict, list, set):
            self._visit_container(label, value, is_data)
        elif cls is FunctionType:
            self._visit_function(label, value)
        elif parts := list(_parts_of_callable(value)):
            for name, part in parts:
                self._reach(f"{label}.{name}", part)
        elif issubclass(cls, ModuleType):
            self._visit_module(label, value)
        elif issubclass(cls, type):
            self._visit_class(label, value)
        elif read := objects.state_reader(value):
            self._watch_state(label, read)
        elif objects.is_constant(cls):
            self._parts.append(f"{label}={_text_of(value)}")
        elif objects.is_resource(cls) and not self._is_followed(objects.file_of(cls)):
            self.clients.add(objects.package_of(cls))
        else:
            self._visit_instance(label, value, is_data)

    def _watch_state(self, label: str, read: Callable[[], object]) -> None:
        state = read()
        self.states.append((label, read, state))
        if isinstance(state, str | bytes):
            self._parts.append(f"{label}={state!r}")

    def _visit_container(self, label: str, value: Any, is_data: bool) -> None:
        if not is_data and len(_packed(value)) > LARGE:
            self._watch_state(label, lambda: blake3(_packed(value)).digest())
            return
        before = objects.read_items(value)
        if before is not None:
            self.items.append(Copy(label, value, before))
            self._reach_items(label, before)

    def _reach_items(self, label: str, items: Any) -> None:
        if isinstance(items, dict):
            for place, (key, item) in enumerate(items.items()):
                name = repr(key) if objects.is_constant(type(key)) else f"#{place}"
                self._reach(f"{label}[{name}]", item, is_data=True)
        elif isinstance(items, set | frozenset):
            self._parts.append(f"{label}={sorted(map(_text_of, items))}")
        else:
            for place, item in enumerate(items):
                self._reach(f"{label}[{place}]", item, is_data=True)

    def _is_followed(self, file: str | None) -> bool:
        """The user's code is, and so is the package of a tool that comes with a library."""
        if file is None:
            return False
        return call_sites.is_users(file) or (self._package or "") == call_sites.package_of(file)

    def _visit_function(self, label: str, function: FunctionType) -> None:
        file = function.__code__.co_filename
        if is_marked(function) or function.__module__ in _RUNBACKS_STEPS:
            self.uses_runback = True
        elif self._is_followed(file):
            self._follow_function(label, function)
            self._hold(label, function, self.names)
            self._reach(f"{label}.defaults", function.__defaults__)
        if "__wrapped__" in vars(function):
            self._reach(f"{label}.__wrapped__", vars(function)["__wrapped__"])

    def _follow_function(self, label: str, function: FunctionType) -> None:
        code = original_code(function)
        usage, namespace = usage_of(code), function.__globals__
        self._has_writing_code = self._has_writing_code or usage.may_write
        self.names.update(usage.names)
        self._library_names.update(usage.names)
        if id(namespace) not in self._globals:
            module = namespace.get("__name__", "")
            self._globals[id(namespace)] = set()
            self._label(f"{'__main__' if module == SCRIPT_MODULE else module}:", namespace)
            self._hold(self.labels[id(namespace)], namespace, self._globals[id(namespace)])
        self._globals[id(namespace)].update(usage.globals)
        for name in sorted(usage.imports):
            self._follow_import(name, namespace.get("__package__"))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self.labels:
                self._label(f"{label}.{name}", cell)
                self._hold(self.labels[id(cell)], cell, None)

    def _follow_import(self, name: str, package: str | None) -> None:
        """An import inside a function, which may be relative to its package or any above it."""
        parents = package.split(".") if package else []
        for depth in range(len(parents) + 1):
            full_name = ".".join(filter(None, (*parents[:depth], name)))
            if module := sys.modules.get(full_name):
                self._reach(full_name, module)

    def new_module(self) -> str | None:
        """One of the user's modules that has been loaded since, with data that nothing has seen."""
        for name, module in list(sys.modules.copy().items())[self._module_count :]:
            if type(module) is ModuleType and call_sites.is_users_module(module):
                return f"the module {name}"
        return None

    def _visit_module(self, label: str, module: ModuleType) -> None:
        namespace = vars(module)
        name = str(namespace.get("__name__"))
        if name == "runback":
            self.uses_runback = self.uses_runback or not self.names.isdisjoint(_RUNBACKS_CALLS)
        elif self._is_followed(namespace.get("__file__")):
            self._hold(label, module, self.names)
        else:
            self.clients.add(name.partition(".")[0])

    def _visit_class(self, label: str, cls: type) -> None:
        """The code names this class, so it may make an instance."""
        if not self._is_followed(objects.file_of(cls)):
            self.clients.add(objects.package_of(cls))
            return
        self._hold(label, cls, self.names)
        self._follow_bases(cls)
        for base in cls.__mro__:
            for name in filter(vars(base).__contains__, _CONSTRUCTORS):
                self._reach(f"{name_of(base)}.{name}", vars(base)[name])

    def _follow_bases(self, cls: type) -> None:
        for base in cls.__mro__:
            if id(base) in self.labels or base in self._library_methods:
                continue
            if self._is_followed(objects.file_of(base)):
                self._label(name_of(base), base)
                self._hold(self.labels[id(base)], base, self.names)
            elif objects.package_of(base) not in _FRAMEWORK_BASES:
                self._library_methods[base] = dict(vars(base))

    def _visit_instance(self, label: str, value: Any, is_data: bool) -> None:
        cls = type(value)
        file = objects.file_of(cls)
        if objects.is_iterator(cls) or "__array__" in dir(cls):
            self.unknown = self.unknown or label
            if objects.is_iterator(cls):
                self.iterator = label
            elif objects.is_comparable_frame(value):
                self._watch_state(label, lambda: objects.state_of_frame(value))
            return
        if cls is _CACHED_FUNCTION:
            self._visit_cache(label, value)
            return
        if isinstance(value, tuple):
            self._reach_items(label, tuple.__iter__(value))
        self._visit_container(label, value, is_data=True)
        self._follow_bases(cls)
        is_own = self._is_followed(file)
        is_record = dataclasses.is_dataclass(cls) or hasattr(cls, _MODEL_STATE[0])
        is_all_data = cls is SimpleNamespace or id(value) in self._whole
        if is_all_data or (is_own and (is_data or (is_record and label != "self"))):
            self._hold(label, value, None)
        else:
            self._hold(label, value, self._library_names)

    def _visit_cache(self, label: str, cached: Any) -> None:
        """`functools.cache` often hides a single object that the whole program shares."""

        def mutable_results() -> int:
            held = [each for each in gc.get_referents(cached) if each is not vars(cached)]
            results = [r for each in held if type(each) is dict for r in each.values()]
            return sum(not _is_inert(type(result)) for result in results)

        self._reach(f"{label}.__wrapped__", cached.__wrapped__)
        self.states.append((label, mutable_results, 0))
        self.caches.add(label)

    def _hold(self, label: str, target: Any, names: set[str] | None) -> None:
        copy = Copy(label, target, objects.read_attributes(target), names)
        self.attributes.append(copy)
        if copy.before:
            self._holders.append(_Holder(copy, dict(copy.before)))

    def is_used(self, copy: Copy, name: str) -> bool:
        if copy.names is None or name in copy.names:
            return True
        is_special = name.startswith("__")
        if type(copy.target) is dict:
            return "globals" in self.names and not is_special
        if isinstance(copy.target, type) and is_special:
            return name not in _NEVER_CALLED and callable(copy.before.get(name))
        return not is_special and not _REFLECTION.isdisjoint(self.names)

    def _follow_new_names(self) -> bool:
        while self._add_library_names():
            pass
        for copy, waiting in self._holders:
            separator = "" if copy.label.endswith(":") else "."
            for name in [name for name in waiting if self.is_used(copy, name)]:
                self._reach(f"{copy.label}{separator}{name}", waiting.pop(name))
        self._holders = [holder for holder in self._holders if holder.waiting]
        return bool(self._queue)

    def _add_library_names(self) -> bool:
        """Of a library's methods, only the attributes that they mention matter."""
        count = len(self._library_names)
        for members in self._library_methods.values():
            for name in list(members):
                is_operator = name.startswith("__") and name.endswith(_OPERATORS)
                if name in self._library_names or is_operator:
                    member = members.pop(name)
                    parts = [part for _, part in _parts_of_callable(member)]
                    for function in (member, *parts):
                        if type(function) is FunctionType:
                            self._library_names.update(usage_of(original_code(function)).names)
        return len(self._library_names) > count


_OPERATORS = ("item__", "attr__", "call__", "iter__", "contains__", "add__", "or__")
_RUNBACKS_CALLS = ("ask", "attempt", "checkpoint", "claim", "restore", "step", "effect", "agent")
_RUNBACKS_STEPS = tuple(
    f"runback.sdk.{module}" for module in ("ask", "attempts", "checkpoints", "claims")
)


def _parts_of_callable(value: Any) -> Iterator[tuple[str, Any]]:
    """What a bound method, a partial or a descriptor leads to."""
    cls = type(value)
    names: tuple[str, ...] = ()
    if cls is MethodType:
        names = ("__func__", "__self__")
    elif cls is functools.partial:
        names = ("func", "args", "keywords")
    elif cls in (staticmethod, classmethod):
        names = ("__func__",)
    elif cls is property:
        names = ("fget", "fset")
    elif cls is functools.cached_property:
        names = ("func",)
    elif cls.__name__ in ("builtin_function_or_method", "method-wrapper"):
        # `add = cart.append` leads to the cart.
        names = ("__self__",)
    return ((name, getattr(value, name)) for name in names)


def _is_inert(cls: type) -> bool:
    return objects.is_constant(cls) or objects.is_resource(cls) or cls in (tuple, frozenset)


def _packed(value: Any) -> bytes:
    with suppress(TypeError, ValueError, OverflowError, RecursionError, RuntimeError):
        return msgspec.msgpack.encode(value)
    return b""


def _text_of(value: Any) -> str:
    """Without an address, which would differ from one process to the next."""
    if type(value) in (tuple, frozenset):
        return str([_text_of(item) for item in value])
    if objects.is_constant(type(value)):
        with suppress(Exception):
            text = repr(value)
            if type(value) is str or " at 0x" not in text:
                return text
    return type(value).__name__


def _process_state() -> object:
    with suppress(OSError):
        return os.getcwd(), dict(getattr(os.environ, "_data", os.environ))
    return None
