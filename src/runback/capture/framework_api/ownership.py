"""Tells whether a tool belongs to a framework that has an adapter.

The adapter then decides about the tool's calls: it makes them steps, or leaves out those that only
steer the agent, such as a handoff. A framework keeps no list of its tools that could be asked, so
they are looked for among the live objects. That is slow, and callers remember the answer.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

from runback.runtime.base import heap


class _Holder(NamedTuple):
    """A class whose objects are tools, or hold some."""

    module: str
    name: str
    tools: Callable[[Any], Iterable[str]]
    calls_the_model: bool = True
    """Whether the framework's own code is on the stack when it calls a model."""


def _named(attribute: str = "name") -> Callable[[Any], Iterable[str]]:
    return lambda tool: [attrgetter(attribute)(tool)]


_HOLDERS = (
    _Holder("langchain_core.tools.base", "BaseTool", _named()),
    _Holder("agents.tool", "FunctionTool", _named()),
    _Holder("agents.tool", "CustomTool", _named()),
    _Holder("agents.tool", "ShellTool", _named()),
    _Holder("agents.tool", "LocalShellTool", _named()),
    _Holder("agents.tool", "ApplyPatchTool", _named()),
    _Holder("agents.tool", "ComputerTool", lambda _: ["computer"]),
    _Holder("agents.handoffs", "Handoff", _named("tool_name")),
    _Holder("pydantic_ai.tools", "ToolDefinition", _named()),
    _Holder("smolagents.tools", "Tool", _named()),
    _Holder("smolagents.agents", "MultiStepAgent", _named()),
    _Holder("crewai.tools.base_tool", "BaseTool", _named()),
    _Holder("crewai.tools.structured_tool", "CrewStructuredTool", _named()),
    _Holder("autogen_core.tools", "BaseTool", _named(), calls_the_model=False),
    _Holder("composio.core.models.tools", "Tools", attrgetter("_tool_schemas"), False),
)


def belongs_to_a_framework(tool: str) -> bool:
    if "mcp" in sys.modules:
        from runback.capture.frameworks.mcp.catalogue import is_listed

        if is_listed(tool):
            return True
    calling = _packages_on_the_stack()
    readers: dict[type, Callable[[Any], Iterable[str]]] = {}
    for holder in _HOLDERS:
        root = getattr(sys.modules.get(holder.module), holder.name, None)
        is_in_use = holder.module.partition(".")[0] in calling or not holder.calls_the_model
        if isinstance(root, type) and is_in_use:
            readers |= dict.fromkeys(_family(root), holder.tools)
    wanted = _spelling(tool)
    for found in heap.instances_of(*readers) if readers else ():
        # An object may be only half made.
        with suppress(AttributeError, TypeError):
            if any(_spelling(name) == wanted for name in readers[type(found)](found)):
                return True
    return False


def _packages_on_the_stack() -> set[str]:
    packages, frame = set(), sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        packages.add(str(frame.f_globals.get("__name__")).partition(".")[0])
    return packages


def _family(root: type) -> list[type]:
    family = [root]
    for cls in family:
        family += type.__subclasses__(cls)
    return family


def _spelling(name: str) -> str:
    """A framework may turn "Find Order" into find_order for the model."""
    return re.sub(r"[\W_]", "", name).lower()
