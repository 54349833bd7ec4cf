"""CrewAI's tools, whether the model calls them natively or in text."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from runback.capture.framework_api.tools import (
    FrameworkCall,
    declare_tool_class,
    for_each_subclass,
    is_watched,
    patch,
)

_DELEGATING = {"BaseAgentTool"}
_READING = {"ReadFileTool", "RecallMemoryTool", "DeferredToolResultReader"}
_NOT_STEPS = {
    # These change only what is in the model's context.
    *("LoadSkillTool", "AddImageTool"),
    # The MCP adapter makes the step, and knows whether the tool only reads.
    *("MCPNativeTool", "MCPToolWrapper"),
}


def hook(library: Any) -> None:
    declare_tool_class("crewai.tools.base_tool", "BaseTool")
    declare_tool_class("crewai.tools.structured_tool", "CrewStructuredTool")
    base = import_module("crewai.tools.base_tool").BaseTool
    structured = import_module("crewai.tools.structured_tool").CrewStructuredTool
    sanitise = import_module("crewai.utilities.string_utils").sanitize_tool_name
    # If this version lacks one of these methods, fail now and not in the middle of a run.
    _ = base.run, base.arun, base._claim_usage, base._validate_kwargs
    _ = structured._increment_usage_count, structured._parse_args

    def patch_tool_class(cls: Any) -> None:
        for name in {"run", "arun"} & vars(cls).keys():
            patch(cls, name, partial(_run, sanitise))

    # A tool may override `run`, and then never reaches the base's.
    for_each_subclass(base, patch_tool_class)
    for name in ("invoke", "ainvoke"):
        patch(structured, name, partial(_invoke, sanitise))


def _run(
    sanitise: Callable[[str], str], run: Callable[..., Any], tool: Any, /, *args: Any, **kwargs: Any
) -> Any:
    def count_usage() -> None:
        if not args:
            tool._validate_kwargs(kwargs)
        tool._claim_usage()

    invoke = partial(run, tool, *args, **kwargs)
    if not is_watched():
        return invoke()
    fields = list(getattr(tool.args_schema, "model_fields", ()))
    given = dict(zip(fields, args, strict=False)) if len(args) <= len(fields) else {"*": list(args)}
    return _call_tool(run, sanitise(tool.name), tool, given | kwargs, invoke, count_usage)


def _invoke(
    sanitise: Callable[[str], str],
    original: Callable[..., Any],
    tool: Any,
    /,
    input: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def count_usage() -> None:
        tool._parse_args(input)
        if not tool.has_reached_max_usage_count():
            tool._increment_usage_count()

    invoke = partial(original, tool, input, *args, **kwargs)
    if not is_watched():
        return invoke()
    given = input
    with suppress(TypeError, ValueError):
        given = json.loads(input)
    arguments = dict(given) if isinstance(given, dict) else {"input": given}
    defined = getattr(tool, "_original_tool", None) or tool
    return _call_tool(original, sanitise(tool.name), defined, arguments, invoke, count_usage)


def _call_tool(
    method: Callable[..., Any],
    name: str,
    tool: Any,
    arguments: dict[str, Any],
    invoke: Callable[[], Any],
    count_usage: Callable[[], None],
) -> Any:
    crewai_classes = {
        cls.__name__ for cls in type(tool).__mro__ if cls.__module__.startswith("crewai.")
    }
    if crewai_classes & _NOT_STEPS:
        return invoke()
    is_async = inspect.iscoroutinefunction(method)
    function = getattr(tool, "func", None) or getattr(tool, "_arun" if is_async else "_run", None)
    call = _Call(
        name,
        arguments,
        invoke,
        schema=_schema(name, tool),
        function=function,
        kind="agent" if crewai_classes & _DELEGATING else "tool",
        effect=not crewai_classes & (_DELEGATING | _READING),
    )
    call.count_usage = count_usage
    return call.run_async() if is_async else call.run()


def _schema(name: str, tool: Any) -> dict[str, Any]:
    schema = {"name": name, "description": tool.description}
    # CrewAI also leaves out the parameters that it cannot describe.
    with suppress(Exception):
        schema["parameters"] = tool.args_schema.model_json_schema()
    return schema


class _Call(FrameworkCall):
    """A call counts towards the tool's `max_usage_count`, even if the tool itself does not run."""

    count_usage: Callable[[], None]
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
            self._count_if_skipped()

    async def run_async(self) -> Any:
        try:
            return await super().run_async()
        finally:
            self._count_if_skipped()

    def _count_if_skipped(self) -> None:
        # Arguments that the tool rejects do not count.
        with suppress(ValueError):
            if not self._has_run:
                self.count_usage()
