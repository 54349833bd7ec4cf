"""pydantic-ai's tools. Its output tools and tool search only steer the run, and are not steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import MethodType
from typing import Any
from uuid import UUID

from runback.capture.framework_api.state import recorded_id
from runback.capture.framework_api.tools import (
    FrameworkCall,
    declare_context,
    declare_tool_class,
    editable,
    for_each_subclass,
    has_capture_version,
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
    graph = import_module("pydantic_ai._agent_graph")
    if hasattr(graph, "uuid7"):
        patch(graph, "uuid7", _draw_id)


def _draw_id(draw: Callable[[], UUID]) -> UUID:
    """Records the id of a run or of a conversation, which tools and messages are given."""
    return UUID(recorded_id("pydantic-ai run", str(draw())))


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


def _name_for_model(ctx: Any) -> Any:
    """A toolset that was given a prefix knows its tools by other names than the model does."""
    if hasattr(ctx, "_dispatched_tool_name"):
        return ctx._dispatched_tool_name
    # In older versions, only the model's own message has the name.
    for message in reversed(ctx.messages) if has_capture_version(1) else ():
        for part in message.parts:
            if part.part_kind == "tool-call" and part.tool_call_id == ctx.tool_call_id:
                return part.tool_name
    return None


async def _call_tool(
    call_tool: Callable[..., Any], toolset: Any, name: str, tool_args: Any, ctx: Any, tool: Any
) -> Any:
    invoke = partial(call_tool, toolset, name, tool_args, ctx, tool)
    if not is_watched():
        return await invoke()
    known_as = _name_for_model(ctx) or name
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
