"""Recognises a function that cannot change anything, so that its step needs no snapshot.

Many tools only look something up in a table. Copying the table before each call, and comparing it
afterwards, would cost far more than the rest of the step.

The test is strict, and a function that fails it is merely followed as usual. The code must assign
to nothing but its own variables, use only the methods that read built-in types, and reach nothing
but plain data, a few pure modules, and other functions that pass the same test.
"""

from __future__ import annotations

import collections
import dis
import functools
import marshal
import re
from types import CodeType, FunctionType, ModuleType
from typing import Any

from runback.runtime.base import call_sites
from runback.runtime.base.interception import original_code
from runback.runtime.extensions.memory.objects import SCALARS, read_attributes
from runback.runtime.extensions.memory.usage import CodeUsage, usage_of

_MIN_TABLE_ROWS = 32
_MAX_VALUES = 2000
"""This also ends the walk through a container that holds itself."""
_CONTAINERS = frozenset((dict, list, tuple, set, frozenset))
_LOADS = ("LOAD_", "RESUME", "COPY_FREE_VARS")
_SUBSCRIPT = ("BINARY_OP", "[]")
"""How Python 3.14 and later spell `BINARY_SUBSCR`."""

_PURE_MODULES = frozenset(("copy", "json", "math", "re", "time"))
_IMMUTABLE_TYPES = (str, bytes, frozenset, re.Match, re.Pattern)
_READING_ATTRIBUTES = frozenset(
    (
        *(name for cls in _IMMUTABLE_TYPES for name in dir(cls) if not name.startswith("_")),
        *("get", "items", "keys", "values", "dumps", "loads", "deepcopy", "compile"),
        *("ceil", "floor", "sqrt", "sleep", "time"),
    )
)
_METHODS_OF_CONTAINERS = frozenset((*dir(dict), *dir(list), *dir(set), *dir(bytearray)))
"""A named tuple may have a field such as `sort`, but the code could mean a list's method by it."""
_REFLECTIVE_BUILTINS = frozenset(
    (
        *("getattr", "setattr", "delattr", "vars", "globals", "locals", "super"),
        *("eval", "exec", "breakpoint", "__import__", "__builtins__"),
    )
)
_PLAIN_TUPLE_MEMBERS = frozenset(vars(collections.namedtuple("Plain", ())))


def only_reads(function: FunctionType) -> bool:
    """Whether a call with plain arguments leaves them, and all other memory, as they are."""
    attributes: set[str] = set()
    fields: set[str] = set()
    functions = set()
    values: list[Any] = [function]
    for value in values:
        cls = type(value)
        if cls in SCALARS:
            continue
        if cls in _CONTAINERS:
            if len(value) < _MIN_TABLE_ROWS:
                values += value
                if cls is dict:
                    values += value.values()
            elif not (_is_one_lookup(original_code(function)) or _is_plain_table(value)):
                return False
        elif cls is FunctionType and value.__module__ not in _PURE_MODULES:
            usage = _usage_of_reader(original_code(value))
            if usage is None:
                return False
            if value not in functions:
                functions.add(value)
                attributes |= usage.attributes
                values += _variables_of(value, usage)
        elif issubclass(cls, tuple) and _is_plain_named_tuple(cls):
            fields.update(value._fields)
            values += value
        elif not _is_pure(value):
            return False
        if len(values) > _MAX_VALUES:
            return False
    return attributes - _READING_ATTRIBUTES <= fields - _METHODS_OF_CONTAINERS


def _is_plain_table(table: Any) -> bool:
    """Whether a long container holds only built-in types. Its rows can change between calls."""
    try:
        # This accepts the built-in types alone, and runs none of the user's code.
        marshal.dumps(table)
    except ValueError:
        return False
    return True


@functools.lru_cache(maxsize=4096)
def _is_one_lookup(code: CodeType) -> bool:
    """Whether the code is just `return table[key]`, which does nothing with the row that it finds.

    Such code is harmless whatever the rows are, so a large table need not be looked through.
    """
    instructions = list(dis.get_instructions(code))
    if len(instructions) < 2:
        return False
    *before, lookup, last = instructions
    is_lookup = lookup.opname == "BINARY_SUBSCR" or (lookup.opname, lookup.argrepr) == _SUBSCRIPT
    only_loads = all(each.opname.startswith(_LOADS) for each in before)
    return only_loads and is_lookup and last.opname == "RETURN_VALUE"


@functools.lru_cache(maxsize=4096)
def _usage_of_reader(code: CodeType) -> CodeUsage | None:
    """Returns None for a library's code, and for code that may write without calling a method."""
    if not call_sites.is_users(code.co_filename):
        return None
    usage = usage_of(code)
    if usage.assigns or usage.imports or not _REFLECTIVE_BUILTINS.isdisjoint(usage.globals):
        return None
    return usage


def _variables_of(function: FunctionType, usage: CodeUsage) -> list[Any]:
    """Returns the values that a function uses besides its arguments. A builtin gives None."""
    values = list(map(function.__globals__.get, usage.globals))
    for cell in function.__closure__ or ():
        values += read_attributes(cell).values()
    # The code may read any attribute of the function that is named like a reading method.
    values += [value for name, value in vars(function).items() if name in _READING_ATTRIBUTES]
    return [*values, function.__defaults__, function.__kwdefaults__]


@functools.lru_cache(maxsize=256)
def _is_plain_named_tuple(cls: type) -> bool:
    """Whether the class replaces no operator and no method of a built-in type."""
    if cls.__bases__ != (tuple,) or "_fields" not in vars(cls):
        return False
    for name, member in vars(cls).items():
        is_method = callable(member) or isinstance(member, property | classmethod)
        is_special = name.startswith("__") and name not in _PLAIN_TUPLE_MEMBERS
        if is_method and (is_special or name in _READING_ATTRIBUTES):
            return False
    return True


def _is_pure(value: Any) -> bool:
    """Whether this is a pure module, one of its functions, or a regular expression."""
    cls = type(value)
    if cls is ModuleType:
        return value.__name__ in _PURE_MODULES and not call_sites.is_users_module(value)
    if cls is FunctionType or cls is type(len):
        return value.__module__ in _PURE_MODULES and value.__name__ in _READING_ATTRIBUTES
    return cls is re.Pattern
