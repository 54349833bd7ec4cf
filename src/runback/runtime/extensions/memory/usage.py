"""What a function's code mentions, read from its bytecode."""

from __future__ import annotations

import dis
import functools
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


class Usage(NamedTuple):
    """The names in a function's code."""

    globals: frozenset[str]
    variables: frozenset[str]
    names: frozenset[str]
    imports: frozenset[str]
    assigns_globals: bool
    may_write: bool
    """Whether it assigns to anything but a local variable, or calls a method such as `append`."""


@functools.lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> Usage:
    used_globals: set[str] = set()
    variables: set[str] = set()
    names: set[str] = set()
    imports: set[str] = set()
    stores: set[str] = set()
    has_in_place_operator = False
    for each in (code, *nested_code(code)):
        names.update(each.co_names)
        for instruction in dis.get_instructions(each):
            operation, value = instruction.opname, instruction.argval
            if operation.startswith(("STORE_", "DELETE_")):
                stores.add(operation.partition("_")[2])
            if operation == "BINARY_OP" and instruction.argrepr.endswith("="):
                has_in_place_operator = True
            elif operation == "IMPORT_NAME":
                imports.add(value)
            elif operation.endswith(("_GLOBAL", "_NAME")):
                used_globals.add(value)
            elif "FAST" in operation or "DEREF" in operation:
                variables.update(value if type(value) is tuple else [value])
    assigns = has_in_place_operator or not stores.isdisjoint(_STORES)
    return Usage(
        frozenset(used_globals),
        frozenset(variables),
        frozenset(names),
        frozenset(imports),
        assigns_globals="GLOBAL" in stores,
        may_write=assigns or not names.isdisjoint(_WRITING_NAMES),
    )


def is_self_contained(function: FunctionType) -> bool:
    """A quick test for a function that uses nothing but its arguments, constants and libraries."""
    usage = usage_of(original_code(function))
    if usage.assigns_globals or usage.imports or not _REACHES_ANYTHING.isdisjoint(usage.names):
        return False
    if function.__closure__:
        return False
    used = [function.__globals__.get(name) for name in usage.globals]
    return all(map(_holds_no_memory, [*used, *(function.__defaults__ or ())]))


def _holds_no_memory(value: Any) -> bool:
    cls = type(value)
    if cls is ModuleType:
        return not call_sites.is_users_module(value)
    return cls in objects.SCALARS
