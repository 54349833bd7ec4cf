"""AutoGen's tools, plain and streaming."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from functools import partial
from importlib import import_module
from typing import Any

from runback.capture.framework_api.calls import FrameworkCall, editable, leave_out
from runback.core.codec import Tree
from runback.runtime.base.concurrency import ASYNC
from runback.runtime.base.patching import patch
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.wrappers import BegunStep, wrap

_STEERING = (
    "autogen_agentchat.base._handoff",
    # Agents and teams as tools. Their results hold new ids and times, so they cannot be compared.
    "autogen_agentchat.tools._task_runner_tool",
    # The MCP client takes the step, and knows whether the tool only reads.
    "autogen_ext.tools.mcp._base",
)
"""Modules whose tools only pass the work on. They run in every mode, and are no steps."""


def hook(library: Any) -> None:
    tools = import_module("autogen_core.tools")
    patch(tools.BaseTool, "run_json", _run)
    patch(tools.BaseStreamTool, "run_json_stream", _run_stream)
    leave_out(library.CancellationToken)


def _steers(tool: Any) -> bool:
    origins = (getattr(tool, "_func", None), *type(tool).__mro__)
    return any(getattr(origin, "__module__", None) in _STEERING for origin in origins)


async def _run(run: Callable[..., Any], tool: Any, args: Any, *rest: Any, **options: Any) -> Any:
    perform = partial(run, tool, args, *rest, **options)
    if _steers(tool):
        return await perform()
    perform_with = editable(lambda given: run(tool, given, *rest, **options), args)
    call = _Call(tool, args, perform, perform_with)
    return await call.run_async()


def _run_stream(run: Callable[..., Any], tool: Any, args: Any, *rest: Any, **options: Any) -> Any:
    perform = partial(run, tool, args, *rest, **options)
    return perform() if _steers(tool) else _StreamCall(tool, args, perform).stream()


class _Call(FrameworkCall):
    def __init__(
        self,
        tool: Any,
        args: Any,
        perform: Callable[[], Any],
        perform_with: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        function = getattr(tool, "_func", tool.run)
        # A model may send any JSON. The tool will reject it, and that error is the answer.
        arguments = dict(args) if hasattr(args, "keys") else {"arguments": args}
        super().__init__(
            tool.name,
            arguments,
            perform,
            schema=_schema(tool),
            function=function,
            perform_with=perform_with,
        )


def _schema(tool: Any) -> Any:
    try:
        return tool.schema
    except Exception:
        # A tool that cannot be described to a model can still be called.
        return None


class _StreamCall(_Call):
    """The last part is the tool's result, so a value that stands in for it is the only part."""

    def stream(self) -> Any:
        def begin(args: object, kwargs: object) -> BegunStep | None:
            task = self._task_for_step()
            return BegunStep(task.run, begin_step(task, self)) if task else None

        return wrap(self._perform, begin)()

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        return [super().from_override(result, recorded[-1] if recorded else None)]

    async def invoke_replacement(self, function: Callable[..., Any]) -> AsyncIterator[Any]:
        yield (await ASYNC.call(partial(function, **self.input))).unwrap()
