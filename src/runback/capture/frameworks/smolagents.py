"""smolagents' tools and managed agents, whether the model calls them in JSON or in code."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from runback.capture.framework_api.calls import FrameworkCall, editable, tool_schema
from runback.runtime.base.patching import patch
from runback.runtime.state.process_runs import tasks_under_policy


def hook(library: Any) -> None:
    tools = import_module("smolagents.tools")
    for cls in (tools.Tool, tools.PipelineTool):
        patch(cls, "__call__", partial(_call_tool, tools.handle_agent_output_types))
    patch(library.MultiStepAgent, "__call__", _call_agent)


def _named(inputs: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if len(args) == 1 and not kwargs and isinstance(args[0], dict) and args[0].keys() <= {*inputs}:
        return dict(args[0])
    if len(args) > len(inputs):
        return {"*": list(args), **kwargs}
    return dict(zip(inputs, args, strict=False)) | kwargs


def _call_tool(
    dress: Callable[[Any, str], Any],
    call: Callable[..., Any],
    tool: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not tasks_under_policy() or tool.name == "final_answer":
        return call(tool, *args, **kwargs)
    if sanitize := kwargs.pop("sanitize_inputs_outputs", False):
        # Done out here, so that the step holds the tool's own result and not its wrapper.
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
        perform_with=editable(lambda given: call(tool, **given), _named(tool.inputs, args, kwargs)),
    ).run()
    return dress(result, tool.output_type) if sanitize else result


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
