"""pydantic-ai's tools. Its output tools and tool search only steer the run, and are no steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import MethodType
from typing import Any

from runback.capture.framework_api.calls import FrameworkCall, editable, leave_out, tool_schema
from runback.runtime.base.patching import for_each_subclass, patch
from runback.runtime.state.process_runs import tasks_under_policy


def hook(library: Any) -> None:
    root = library.AbstractToolset
    patch(library.FunctionToolset, "call_tool", _call_tool)

    def cover(cls: Any) -> None:
        """The user's own toolsets do their work in `call_tool`. Wrappers only pass it on."""
        passes_on = library.WrapperToolset, library.CombinedToolset, library.FunctionToolset
        is_own = cls.__module__.partition(".")[0] != "pydantic_ai"
        if is_own and "call_tool" in vars(cls) and not issubclass(cls, passes_on):
            patch(cls, "call_tool", _call_tool)

    for_each_subclass(root, cover)

    leave_out(library.RunContext, "deps")


class _Tool(FrameworkCall):
    arguments: dict[str, Any]

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function(**self.arguments)


def _as_json(arguments: dict[str, Any]) -> Any:
    """Validation has made objects of what the model wrote, and not all of them can be stored."""
    try:
        return import_module("pydantic_core").to_jsonable_python(arguments)
    except ValueError:
        return arguments


def _own_code(call_tool: Callable[..., Any], toolset: Any) -> Any:
    """The user's own toolset does the work of all its tools in one method."""
    is_library = call_tool.__module__.startswith("pydantic_ai")
    return None if is_library else MethodType(call_tool, toolset)


async def _call_tool(
    call_tool: Callable[..., Any], toolset: Any, name: str, tool_args: Any, ctx: Any, tool: Any
) -> Any:
    perform = partial(call_tool, toolset, name, tool_args, ctx, tool)
    if not tasks_under_policy():
        return await perform()
    # A toolset that was given a prefix knows its tools by other names than the model does.
    known_as = getattr(ctx, "_dispatched_tool_name", None) or name
    definition = tool.tool_def
    described = getattr(getattr(tool, "call_func", None), "__self__", None)
    call = _Tool(
        known_as,
        _as_json(tool_args),
        perform,
        schema=tool_schema(known_as, definition.description, definition.parameters_json_schema),
        function=getattr(described, "function", None) or _own_code(call_tool, toolset),
        context=ctx,
        perform_with=editable(lambda given: call_tool(toolset, name, given, ctx, tool), tool_args),
    )
    call.arguments = tool_args
    return await call.run_async()
