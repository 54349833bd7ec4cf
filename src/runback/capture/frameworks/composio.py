"""Composio's tools, called directly or through a session. Its API requests are nested steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from operator import attrgetter
from typing import Any

from runback.capture.framework_api.tools import (
    FrameworkCall,
    Tree,
    declare_tool_class,
    decode,
    patch,
    tool_schema,
)

_SEARCH_TOOLS = ("COMPOSIO_SEARCH_TOOLS", "COMPOSIO_GET_TOOL_SCHEMAS")
"""A session's built-in tools, which only look up other tools."""


def hook(library: Any) -> None:
    declare_tool_class(
        "composio.core.models.tools", "Tools", attrgetter("_tool_schemas"), calls_the_model=False
    )
    tools = import_module("composio.core.models.tools").Tools
    sessions = import_module("composio.core.models.tool_router_session")
    patch(tools, "execute", _execute)
    patch(tools, "_wrap_execute_tool_for_tool_router", _executor)
    patch(sessions.ToolRouterSession, "_create_routing_execute_fn", _routing_executor)
    response = sessions.ToolRouterSessionExecuteResponse
    patch(sessions.ToolRouterSession, "execute", partial(_execute_in_session, response))


def _execute(
    execute: Callable[..., Any], tools: Any, /, slug: str, arguments: Any, **options: Any
) -> Any:
    invoke = partial(execute, tools, slug, arguments, **options)
    # Composio can derive the arguments from a sentence.
    text = {"text": options["text"]} if options.get("text") else {}
    return _Call(slug, text | dict(arguments or {}), invoke, tools._tool_schemas.get(slug)).run()


def _executor(make: Callable[..., Any], tools: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _as_steps(make(tools, *args, **kwargs), tools)


def _routing_executor(
    make: Callable[..., Any], session: Any, /, tools_model: Any, *args: Any, **kwargs: Any
) -> Any:
    return _as_steps(make(session, tools_model, *args, **kwargs), tools_model)


def _as_steps(execute: Callable[..., Any], tools: Any) -> Callable[..., Any]:
    @wraps(execute)
    def step(slug: str, arguments: Any) -> Any:
        invoke = partial(execute, slug, arguments)
        return _Call(slug, dict(arguments or {}), invoke, tools._tool_schemas.get(slug)).run()

    return step


def _execute_in_session(
    response: Any, execute: Callable[..., Any], session: Any, /, tool_slug: str, **options: Any
) -> Any:
    invoke = partial(execute, session, tool_slug, **options)
    call = _SessionCall(tool_slug, dict(options.get("arguments") or {}), invoke, None)
    call.response = response
    return call.run()


class _Call(FrameworkCall):
    def __init__(
        self, slug: str, arguments: dict[str, Any], invoke: Callable[[], Any], tool: Any
    ) -> None:
        schema = tool_schema(slug, tool.description, tool.input_parameters) if tool else None
        tags = getattr(tool, "tags", None) or ()
        only_reads = slug in _SEARCH_TOOLS or "readOnlyHint" in tags
        super().__init__(slug, arguments, invoke, schema=schema, effect=not only_reads)
        if "destructiveHint" in tags:
            self.is_unlabelled = False

    def has_failed(self, output: Any) -> bool:
        return isinstance(output, dict) and output.get("successful") is False

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        return self._as_response(result)

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return self._as_response(super().invoke_replacement(function))

    def _as_response(self, value: Any) -> Any:
        """Accepts a response as `runback show` prints it, or just its data."""
        if isinstance(value, dict) and "successful" in value and value.keys() & {"data", "error"}:
            return {"data": {}, "error": None, **value}
        return {"data": value, "error": None, "successful": True}


class _SessionCall(_Call):
    """`session.execute` returns a pydantic model, where the other entry points return a dict."""

    response: Any

    def has_failed(self, output: Any) -> bool:
        return bool(output and output.error)

    def serialize(self, output: Any) -> Any:
        return output.model_dump(exclude_unset=True, warnings=False)

    def deserialize(self, data: bytes) -> Any:
        return self.response.model_construct(**decode(data))

    def _as_response(self, value: Any) -> Any:
        if not (isinstance(value, dict) and "result_type" in value):
            value = super()._as_response(value)
            value["result_type"] = "completed" if value.pop("successful") else "failed"
        return self.response.model_construct(**{"log_id": "", **value})
