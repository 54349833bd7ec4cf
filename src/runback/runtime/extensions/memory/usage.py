"""Reads from a function's bytecode which names it mentions, and whether it can write."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from runback.runtime.base import call_sites
from runback.runtime.base.interception import nested_code, original_code
from runback.runtime.extensions.memory import objects

_WRITING_NAMES = frozenset(
    (
        *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault"),
        *("pop", "popleft", "popitem", "remove", "discard", "clear", "subtract"),
        *("sort", "reverse", "rotate", "move_to_end", "shuffle", "insort"),
        *("difference_update", "intersection_update", "symmetric_difference_update"),
        *("heappush", "heappop", "heapify", "heapreplace", "heappushpop"),
        *("setattr", "delattr", "setitem", "__setitem__", "__setattr__", "next", "anext", "write"),
    )
)
_STORES = ("ATTR", "SUBSCR", "SLICE", "GLOBAL", "DEREF")
_REACHES_ANYTHING = frozenset(("globals", "environ", "chdir", "putenv"))
_OPERATORS = ("item__", "attr__", "call__", "iter__", "contains__", "add__", "or__")
"""The endings of special methods that code can call without naming them."""


class CodeUsage(NamedTuple):
    """The names in a function's code."""

    globals: frozenset[str]
    variables: frozenset[str]
    names: frozenset[str]
    """Both globals and attributes."""
    attributes: frozenset[str]
    imports: frozenset[str]
    assigns_globals: bool
    assigns: bool
    """Whether the code assigns to anything but its own variables, or uses an operator like `+=`."""
    may_write: bool
    """Whether the code assigns, or calls a method such as `append`."""


@functools.lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> CodeUsage:
    used_globals: set[str] = set()
    variables: set[str] = set()
    names: set[str] = set()
    attributes: set[str] = set()
    imports: set[str] = set()
    stores: set[str] = set()
    has_in_place_operator = False
    for block in (code, *nested_code(code)):
        names.update(block.co_names)
        for instruction in dis.get_instructions(block):
            operation, value = instruction.opname, instruction.argval
            is_own_cell = operation.endswith("_DEREF") and value not in code.co_freevars
            if operation.startswith(("STORE_", "DELETE_")) and not is_own_cell:
                stores.add(operation.partition("_")[2])
            if operation == "BINARY_OP" and instruction.argrepr.endswith("="):
                has_in_place_operator = True
            elif operation == "IMPORT_NAME":
                imports.add(value)
            elif operation.endswith(("_ATTR", "_METHOD")):
                attributes.add(value)
            elif operation.endswith(("_GLOBAL", "_NAME")):
                used_globals.add(value)
            elif "FAST" in operation or "DEREF" in operation:
                # Since Python 3.13, one instruction may name two variables.
                variables.update(value if type(value) is tuple else [value])
    assigns = has_in_place_operator or not stores.isdisjoint(_STORES)
    return CodeUsage(
        frozenset(used_globals),
        frozenset(variables),
        frozenset(names),
        frozenset(attributes),
        frozenset(imports),
        assigns_globals="GLOBAL" in stores,
        assigns=assigns,
        may_write=assigns or not names.isdisjoint(_WRITING_NAMES),
    )


def is_self_contained(function: FunctionType) -> bool:
    """A quick test for a function that uses nothing but its arguments, constants and libraries."""
    usage = usage_of(original_code(function))
    if usage.assigns_globals or usage.imports or not _REACHES_ANYTHING.isdisjoint(usage.names):
        return False
    if function.__closure__:
        return False
    for value in (*map(function.__globals__.get, usage.globals), *(function.__defaults__ or ())):
        if type(value) in objects.SCALARS:
            continue
        if type(value) is not ModuleType or call_sites.is_users_module(value):
            return False
    return True


class LibraryNames:
    """The attributes that a tool can reach through the methods of libraries' classes.

    A library's code is not followed. Only the names in the methods that the tool can call matter.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)
        self.unread_members: dict[type, dict[str, Any]] = {}
        """For each library class: the members whose code has not been read yet."""

    def add_class(self, cls: type) -> None:
        self.unread_members[cls] = dict(vars(cls))

    def expand(self) -> None:
        """Adds the names in every method that the names so far lead to."""
        count = -1
        while count != len(self.names):
            count = len(self.names)
            for members in self.unread_members.values():
                for name in list(members):
                    is_operator = name.startswith("__") and name.endswith(_OPERATORS)
                    if name in self.names or is_operator:
                        self._read_member(members.pop(name))

    def _read_member(self, member: Any) -> None:
        parts = [part for _, part in objects.parts_of_callable(member)]
        for function in (member, *parts):
            if type(function) is FunctionType:
                self.names.update(usage_of(original_code(function)).names)
