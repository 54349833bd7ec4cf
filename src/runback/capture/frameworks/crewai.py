"""CrewAI's tools, whether the model calls them natively or in text."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from runback.capture.framework_api.calls import FrameworkCall
from runback.runtime.base.patching import for_each_subclass, patch
from runback.runtime.state.process_runs import tasks_under_policy

_DELEGATING = {"BaseAgentTool"}
_READING = {"ReadFileTool", "RecallMemoryTool", "DeferredToolResultReader"}
_NO_STEP = {
    # These change only what the agent has in view.
    *("LoadSkillTool", "AddImageTool"),
    # The MCP client takes the step, and knows whether the tool only reads.
    *("MCPNativeTool", "MCPToolWrapper"),
}


def hook(library: Any) -> None:
    base = import_module("crewai.tools.base_tool").BaseTool
    structured = import_module("crewai.tools.structured_tool").CrewStructuredTool
    sanitise = import_module("crewai.utilities.string_utils").sanitize_tool_name
    _ = base.run, base.arun, base._claim_usage, base._validate_kwargs
    _ = structured._increment_usage_count, structured._parse_args

    def cover(cls: Any) -> None:
        for name in {"run", "arun"} & vars(cls).keys():
            patch(cls, name, partial(_run, sanitise))

    # A tool may override `run`, and then never reaches the base's.
    for_each_subclass(base, cover)
    for name in ("invoke", "ainvoke"):
        patch(structured, name, partial(_invoke, sanitise))


def _run(
    sanitise: Callable[[str], str], run: Callable[..., Any], tool: Any, /, *args: Any, **kwargs: Any
) -> Any:
    def count() -> None:
        if not args:
            tool._validate_kwargs(kwargs)
        tool._claim_usage()

    perform = partial(run, tool, *args, **kwargs)
    if not tasks_under_policy():
        return perform()
    fields = list(getattr(tool.args_schema, "model_fields", ()))
    given = dict(zip(fields, args, strict=False)) if len(args) <= len(fields) else {"*": list(args)}
    return _take(run, sanitise(tool.name), tool, given | kwargs, perform, count)


def _invoke(
    sanitise: Callable[[str], str],
    invoke: Callable[..., Any],
    tool: Any,
    /,
    input: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def count() -> None:
        tool._parse_args(input)
        if not tool.has_reached_max_usage_count():
            tool._increment_usage_count()

    perform = partial(invoke, tool, input, *args, **kwargs)
    if not tasks_under_policy():
        return perform()
    given = input
    with suppress(TypeError, ValueError):
        given = json.loads(input)
    arguments = dict(given) if isinstance(given, dict) else {"input": given}
    original = getattr(tool, "_original_tool", None) or tool
    return _take(invoke, sanitise(tool.name), original, arguments, perform, count)


def _take(
    method: Callable[..., Any],
    name: str,
    tool: Any,
    arguments: dict[str, Any],
    perform: Callable[[], Any],
    count: Callable[[], None],
) -> Any:
    own = {cls.__name__ for cls in type(tool).__mro__ if cls.__module__.startswith("crewai.")}
    if own & _NO_STEP:
        return perform()
    is_async = inspect.iscoroutinefunction(method)
    call = _Call(
        name,
        arguments,
        perform,
        schema=_schema(name, tool),
        function=getattr(tool, "func", None)
        or getattr(tool, "_arun" if is_async else "_run", None),
        kind="agent" if own & _DELEGATING else "tool",
        effect=not own & (_DELEGATING | _READING),
    )
    call.count = count
    return call.run_async() if is_async else call.run()


def _schema(name: str, tool: Any) -> dict[str, Any]:
    schema = {"name": name, "description": tool.description}
    # CrewAI too goes on without the parameters that it cannot describe.
    with suppress(Exception):
        schema["parameters"] = tool.args_schema.model_json_schema()
    return schema


class _Call(FrameworkCall):
    """A call that is answered for the tool still counts towards its `max_usage_count`."""

    count: Callable[[], None]
    _has_run = False

    def invoke(self) -> Any:
        self._has_run = True
        return super().invoke()

    def has_failed(self, output: Any) -> bool:
        return type(output).__name__ == "ToolFailure"

    def run(self) -> Any:
        try:
            return super().run()
        finally:
            self._count_if_answered()

    async def run_async(self) -> Any:
        try:
            return await super().run_async()
        finally:
            self._count_if_answered()

    def _count_if_answered(self) -> None:
        # Arguments that the tool rejects do not count.
        with suppress(ValueError):
            if not self._has_run:
                self.count()
