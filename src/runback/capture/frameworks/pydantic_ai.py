"""pydantic-ai's tools. Its output tools and tool search only steer the run, and are not steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import MethodType
from typing import Any

from runback.capture.framework_api.tools import (
    FrameworkCall,
    declare_context,
    declare_tool_class,
    editable,
    for_each_subclass,
    is_watched,
    patch,
    tool_schema,
)


def hook(library: Any) -> None:
    declare_tool_class("pydantic_ai.tools", "ToolDefinition")
    patch(library.FunctionToolset, "call_tool", _call_tool)

    def patch_own_toolset(cls: Any) -> None:
        """The user's own toolsets do their work in `call_tool`. Wrappers only forward it."""
        forwarding = library.WrapperToolset, library.CombinedToolset, library.FunctionToolset
        is_own = cls.__module__.partition(".")[0] != "pydantic_ai"
        if is_own and "call_tool" in vars(cls) and not issubclass(cls, forwarding):
            patch(cls, "call_tool", _call_tool)

    for_each_subclass(library.AbstractToolset, patch_own_toolset)
    declare_context(library.RunContext, "deps")


class _Tool(FrameworkCall):
    arguments: dict[str, Any]
    """The validated objects, which a replacement gets. The step's input is their JSON."""

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function(**self.arguments)


def _as_json(arguments: dict[str, Any]) -> Any:
    """Converts validated arguments back to JSON, since not every object can be stored."""
    try:
        return import_module("pydantic_core").to_jsonable_python(arguments)
    except ValueError:
        return arguments


def _own_code(call_tool: Callable[..., Any], toolset: Any) -> Any:
    """Returns the method in which a user's toolset does the work of all its tools, or None."""
    is_library = call_tool.__module__.startswith("pydantic_ai")
    return None if is_library else MethodType(call_tool, toolset)


async def _call_tool(
    call_tool: Callable[..., Any], toolset: Any, name: str, tool_args: Any, ctx: Any, tool: Any
) -> Any:
    invoke = partial(call_tool, toolset, name, tool_args, ctx, tool)
    if not is_watched():
        return await invoke()
    # A toolset that was given a prefix knows its tools by other names than the model does.
    known_as = getattr(ctx, "_dispatched_tool_name", None) or name
    definition = tool.tool_def
    function_schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    call = _Tool(
        known_as,
        _as_json(tool_args),
        invoke,
        schema=tool_schema(known_as, definition.description, definition.parameters_json_schema),
        function=getattr(function_schema, "function", None) or _own_code(call_tool, toolset),
        context=ctx,
        invoke_with=editable(lambda given: call_tool(toolset, name, given, ctx, tool), tool_args),
    )
    call.arguments = tool_args
    return await call.run_async()
