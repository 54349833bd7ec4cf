"""smolagents' tools and managed agents, whether the model calls them in JSON or in code."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from runback.capture.framework_api.tools import (
    FrameworkCall,
    declare_tool_class,
    editable,
    is_watched,
    patch,
    tool_schema,
)


def hook(library: Any) -> None:
    declare_tool_class("smolagents.tools", "Tool")
    declare_tool_class("smolagents.agents", "MultiStepAgent")
    tools = import_module("smolagents.tools")
    for cls in (tools.Tool, tools.PipelineTool):
        patch(cls, "__call__", partial(_call_tool, tools.handle_agent_output_types))
    patch(library.MultiStepAgent, "__call__", _call_agent)


def _named(inputs: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns a call's arguments by name. smolagents also accepts them all as one dict."""
    if len(args) == 1 and not kwargs and isinstance(args[0], dict) and args[0].keys() <= {*inputs}:
        return dict(args[0])
    if len(args) > len(inputs):
        return {"*": list(args), **kwargs}
    return dict(zip(inputs, args, strict=False)) | kwargs


def _call_tool(
    wrap_output: Callable[[Any, str], Any],
    call: Callable[..., Any],
    tool: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not is_watched() or tool.name == "final_answer":
        return call(tool, *args, **kwargs)
    sanitize = kwargs.pop("sanitize_inputs_outputs", False)
    if sanitize:
        # This is done outside the step, so that the step holds the plain result and no wrapper.
        types = import_module("smolagents.agent_types")
        args, kwargs = types.handle_agent_input_types(*args, **kwargs)
    result = FrameworkCall(
        tool.name,
        _named(tool.inputs, args, kwargs),
        partial(call, tool, *args, **kwargs),
        schema=tool_schema(
            tool.name, tool.description, {"type": "object", "properties": tool.inputs}
        ),
        function=tool.forward,
        invoke_with=editable(lambda given: call(tool, **given), _named(tool.inputs, args, kwargs)),
    ).run()
    return wrap_output(result, tool.output_type) if sanitize else result


def _call_agent(call: Callable[..., Any], agent: Any, /, task: str, **kwargs: Any) -> Any:
    return FrameworkCall(
        agent.name or type(agent).__name__,
        {"task": task, **kwargs},
        lambda: call(agent, task, **kwargs),
        schema=tool_schema(
            agent.name,
            agent.description,
            {"type": "object", "properties": getattr(agent, "inputs", {})},
        ),
        kind="agent",
        effect=False,
    ).run()
