"""Tells whether a tool that a model asks for belongs to a framework that has an adapter.

If so, the adapter decides about the tool's calls. It makes them steps, or leaves out those that
only steer the agent, such as a handoff. Frameworks keep no list of their tools, so the tools are
searched for among the live objects. The search is slow, and callers remember its result.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from runback.runtime.base import heap

_ReadNames = Callable[[Any], Iterable[str]]


class _ToolClass(NamedTuple):
    module: str
    name: str
    read_names: _ReadNames
    calls_the_model: bool


_tool_classes: list[_ToolClass] = []
_lookups: list[Callable[[str], bool]] = []


def _own_name(tool: Any) -> Iterable[str]:
    return [tool.name]


def declare_tool_class(
    module: str, name: str, read_names: _ReadNames = _own_name, *, calls_the_model: bool = True
) -> None:
    """Declares a class whose objects are a framework's tools, or hold some.

    The module need not be imported yet. `read_names` returns the names of an object's tools.
    `calls_the_model` says whether the framework's own code is on the stack when a model is called.
    """
    _tool_classes.append(_ToolClass(module, name, read_names, calls_the_model))


def declare_tool_lookup(has_tool: Callable[[str], bool]) -> None:
    """For an adapter that knows its tools by name, so that they need not be searched for."""
    _lookups.append(has_tool)


def belongs_to_a_framework(tool: str) -> bool:
    if any(has_tool(tool) for has_tool in _lookups):
        return True
    readers = _classes_in_use()
    if not readers:
        return False
    wanted = _normalized(tool)
    for found in heap.instances_of(*readers):
        # An object may still be under construction.
        with suppress(AttributeError, TypeError):
            if any(_normalized(name) == wanted for name in readers[type(found)](found)):
                return True
    return False


def _classes_in_use() -> dict[type, _ReadNames]:
    calling = _packages_on_the_stack()
    readers: dict[type, _ReadNames] = {}
    for declared in _tool_classes:
        root = getattr(sys.modules.get(declared.module), declared.name, None)
        is_in_use = declared.module.partition(".")[0] in calling or not declared.calls_the_model
        if isinstance(root, type) and is_in_use:
            readers |= dict.fromkeys(_with_subclasses(root), declared.read_names)
    return readers


def _packages_on_the_stack() -> set[str]:
    packages = set()
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        packages.add(str(frame.f_globals.get("__name__")).partition(".")[0])
    return packages


def _with_subclasses(root: type) -> list[type]:
    classes = [root]
    for cls in classes:
        classes += type.__subclasses__(cls)
    return classes


def _normalized(name: str) -> str:
    """A framework may turn "Find Order" into find_order for the model."""
    return re.sub(r"[\W_]", "", name).lower()
