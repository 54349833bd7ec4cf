"""AutoGen's tools, plain and streaming."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from functools import partial
from importlib import import_module
from typing import Any

from runback.capture.framework_api.tools import (
    FrameworkCall,
    Tree,
    call_and_await,
    declare_context,
    declare_tool_class,
    editable,
    patch,
)

_FORWARDING_MODULES = (
    "autogen_agentchat.base._handoff",
    # Agents and teams as tools. Their results hold new ids and times, so they cannot be compared.
    "autogen_agentchat.tools._task_runner_tool",
    # The MCP adapter makes the step, and knows whether the tool only reads.
    "autogen_ext.tools.mcp._base",
)
"""The modules whose tools only forward the work. They run in every mode, and are not steps."""


def hook(library: Any) -> None:
    declare_tool_class("autogen_core.tools", "BaseTool", calls_the_model=False)
    tools = import_module("autogen_core.tools")
    patch(tools.BaseTool, "run_json", _run)
    patch(tools.BaseStreamTool, "run_json_stream", _run_stream)
    declare_context(library.CancellationToken)


def _only_forwards(tool: Any) -> bool:
    origins = (getattr(tool, "_func", None), *type(tool).__mro__)
    return any(getattr(origin, "__module__", None) in _FORWARDING_MODULES for origin in origins)


async def _run(run: Callable[..., Any], tool: Any, args: Any, *rest: Any, **options: Any) -> Any:
    invoke = partial(run, tool, args, *rest, **options)
    if _only_forwards(tool):
        return await invoke()
    invoke_with = editable(lambda given: run(tool, given, *rest, **options), args)
    call = _Call(tool, args, invoke, invoke_with)
    return await call.run_async()


def _run_stream(run: Callable[..., Any], tool: Any, args: Any, *rest: Any, **options: Any) -> Any:
    invoke = partial(run, tool, args, *rest, **options)
    return invoke() if _only_forwards(tool) else _StreamCall(tool, args, invoke).run_stream()


class _Call(FrameworkCall):
    def __init__(
        self,
        tool: Any,
        args: Any,
        invoke: Callable[[], Any],
        invoke_with: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        function = getattr(tool, "_func", tool.run)
        # A model may send any JSON. The tool will reject it, and that error is the step's result.
        arguments = dict(args) if hasattr(args, "keys") else {"arguments": args}
        super().__init__(
            tool.name,
            arguments,
            invoke,
            schema=_schema(tool),
            function=function,
            invoke_with=invoke_with,
        )


def _schema(tool: Any) -> Any:
    try:
        return tool.schema
    except Exception:
        # A tool that cannot be described to a model can still be called.
        return None


class _StreamCall(_Call):
    """The last chunk is the tool's result, so an override or a replacement gives only that."""

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        return [super().from_override(result, recorded[-1] if recorded else None)]

    async def invoke_replacement(self, function: Callable[..., Any]) -> AsyncIterator[Any]:
        yield await call_and_await(function, self.input)
