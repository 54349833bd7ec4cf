"""Reads and writes each kind of object that a tool can reach, without running its own code."""

from __future__ import annotations

import contextvars
import enum
import functools
import io
import itertools
import random
import re
import sys
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from types import CellType, MethodType, ModuleType
from typing import Any, TypeVar

from blake3 import blake3

from runback.core.codec import encode
from runback.core.codec.classes import attributes_of, native_base, set_attributes
from runback.runtime.base import call_sites

T = TypeVar("T")

SCALARS = frozenset((str, int, float, bool, bytes, complex, type(None)))
CONTENTS = "contents"
"""The one member of a closure's cell."""

_MAX_CELLS = 1_000_000
_RESOURCE_METHODS = ("close", "aclose", "connect", "__exit__", "__aexit__")
_STATELESS_PACKAGES = ("logging", "typing", "structlog", "loguru", "opentelemetry", "weakref")
_COORDINATING = ("threading", "asyncio.locks", "_asyncio", "concurrent.", "unittest.", "runback.")
"""Modules of events, futures and mocks. Setting their attributes would not repeat their work."""


def _cached_by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=4096)(function)


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


@_cached_by_class
def file_of(cls: type) -> str | None:
    """Returns None for a class written in C, and "<string>" for a class made by `exec`."""
    if native_base(cls) is cls:
        return None
    module = sys.modules.get(cls.__module__)
    if module is None or cls.__module__ in ("builtins", "__main__"):
        return "<string>"
    return vars(module).get("__file__")


@_cached_by_class
def is_resource(cls: type) -> bool:
    """Whether this is a library's class of connections, clients, files or locks.

    What changes inside a resource is not the agent's memory, and is rebuilt on its next use.
    """
    file = file_of(cls)
    if file and call_sites.is_users(file):
        return False
    if str(cls.__module__).startswith(_COORDINATING):
        return True
    has_method = any(name in vars(base) for base in cls.__mro__ for name in _RESOURCE_METHODS)
    return package_of(cls) in _STATELESS_PACKAGES or (has_method and not is_iterator(cls))


@_cached_by_class
def is_iterator(cls: type) -> bool:
    has_next = any("__next__" in vars(base) or "__anext__" in vars(base) for base in cls.__mro__)
    return has_next and not issubclass(cls, io.IOBase) and "Cursor" not in cls.__name__


@_cached_by_class
def is_constant(cls: type) -> bool:
    """Whether an instance never changes, and holds nothing that does."""
    if cls in SCALARS or issubclass(cls, enum.Enum | PurePath | uuid.UUID | str | int | float):
        return True
    is_native = file_of(cls) is None and cls not in (tuple, frozenset)
    return is_native and not has_identity(cls)


def is_users_object(value: Any) -> bool:
    file = file_of(type(value))
    return bool(file and call_sites.is_users(file))


def has_identity(cls: Any) -> bool:
    """Whether two equal instances can be told apart, because they can change."""
    return cls.__hash__ in (None, object.__hash__)


def parts_of_callable(value: Any) -> list[tuple[str, Any]]:
    """Returns the objects that a bound method, a partial or a descriptor leads to, by name."""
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
    return [(name, getattr(value, name)) for name in names]


def text_without_address(value: Any) -> str:
    """Describes a value without its address, which would differ from one process to the next."""
    if type(value) is str:
        return repr(value)
    if type(value) in (tuple, frozenset):
        return str([text_without_address(item) for item in value])
    if is_constant(type(value)):
        with suppress(Exception):
            text = repr(value)
            if " at 0x" not in text:
                return text
    return type(value).__name__


def state_reader(value: Any) -> Callable[[], object] | None:
    """For an object whose changes cannot be repeated, returns a function that reads its state."""
    cls = type(value)
    if issubclass(cls, io.StringIO | io.BytesIO):
        return lambda: value.closed or (value.getvalue(), value.tell())
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return value.getstate  # type: ignore[no-any-return]
    if cls is itertools.count:
        return value.__repr__  # type: ignore[no-any-return]
    if cls is contextvars.ContextVar:
        return lambda: id(value.get(None))
    if _is_database_in_memory(value):
        return lambda: _database_state(value)
    if file_of(cls) is None and cls not in (bytes, list, dict):
        with suppress(TypeError, ValueError, BufferError):
            memoryview(value).release()
            return lambda: blake3(memoryview(value).tobytes()).digest()
    return None


def is_comparable_frame(value: Any) -> bool:
    cls = type(value)
    is_frame = package_of(cls) == "pandas" and cls.__name__ in ("DataFrame", "Series")
    return is_frame and value.size <= _MAX_CELLS


def state_of_frame(frame: Any) -> object:
    """pandas' own hash is far quicker than encoding, but fails on a cell that holds a list."""
    try:
        cells = sys.modules["pandas"].util.hash_pandas_object(frame).to_numpy().tobytes()
    except Exception:
        cells = encode(frame).data
    columns = list(frame.dtypes.items()) if frame.ndim == 2 else (frame.name, frame.dtype)
    return blake3(cells).digest(), repr(columns)


def position_of_counter(value: Any) -> int | None:
    """Returns the next number of an `itertools.count` with a step of 1, read from its `repr`."""
    if type(value) is not itertools.count:
        return None
    found = re.fullmatch(r"count\((-?\d+)\)", repr(value))
    return int(found[1]) if found else None


def advance_counter(counter: Any, position: int) -> bool:
    """A counter that is already further on, as in the recording process, is left as it is."""
    current = position_of_counter(counter)
    if current is None:
        return False
    deque(itertools.islice(counter, max(position - current, 0)), maxlen=0)
    return True


def _is_database_in_memory(value: Any) -> bool:
    sqlite3 = sys.modules.get("sqlite3")
    if sqlite3 is None or not issubclass(type(value), sqlite3.Connection):
        return False
    with suppress(sqlite3.Error):
        return not _query(value, "PRAGMA database_list")[2]
    return False


def _database_state(connection: Any) -> object:
    with suppress(sys.modules["sqlite3"].Error):
        return connection.total_changes, _query(connection, "PRAGMA schema_version")
    return None


def _query(connection: Any, statement: str) -> Any:
    """Uses a cursor of its own, to which the connection's `row_factory` does not apply."""
    return sys.modules["sqlite3"].Cursor(connection).execute(statement).fetchone()


def read_items(target: Any) -> dict[Any, Any] | list[Any] | set[Any] | None:
    """Returns a shallow copy of a container, or None for any other object."""
    if type(target) is dict or type(target) is list:
        return target.copy()
    base = native_base(type(target))
    if issubclass(base, dict):
        return dict(base.items(target))
    if base in (list, deque):
        return list(base.__iter__(target))
    return set(set.__iter__(target)) if base is set else None


def write_items(target: Any, items: Any) -> None:
    base = native_base(type(target))
    if base is list:
        list.__setitem__(target, slice(None), items)
    elif base is deque:
        deque.clear(target)
        deque.extend(target, items)
    else:
        set.intersection_update(target, items)
        set.update(target, items)


def write_entries(target: Any, removed: list[Any], entries: dict[Any, Any]) -> None:
    base = native_base(type(target))
    for key in removed:
        base.pop(target, key, None)
    for key, value in entries.items():
        base.__setitem__(target, key, value)


def read_attributes(target: Any) -> dict[str, Any]:
    """Returns a copy of the attributes. A dict stands for a module's globals, and is copied."""
    cls = type(target)
    if cls is CellType:
        try:
            return {CONTENTS: target.cell_contents}
        except ValueError:
            return {}
    if cls is dict:
        return dict(target)
    if issubclass(cls, type | ModuleType):
        return dict(vars(target))
    with suppress(Exception):
        return attributes_of(target)
    return {}


def write_attributes(target: Any, removed: list[str], attributes: dict[str, Any]) -> None:
    cls = type(target)
    if cls is CellType:
        if CONTENTS in attributes:
            target.cell_contents = attributes[CONTENTS]
    elif cls is dict:
        write_entries(target, removed, attributes)
    elif issubclass(cls, type):
        for name in removed:
            if name in vars(target):
                type.__delattr__(target, name)
        for name, value in attributes.items():
            type.__setattr__(target, name, value)
    else:
        for name in removed:
            with suppress(AttributeError):
                object.__delattr__(target, name)
        set_attributes(target, attributes)
