"""The OpenAI Agents SDK's tools. Handoffs take another path, and are no steps.

The SDK inspects a tool's handlers and compares them by identity, so they are never replaced: the
call is made on a copy.
"""

from __future__ import annotations

import copy
import functools
import json
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from runback.capture.framework_api.calls import FrameworkCall, leave_out, tool_schema
from runback.capture.missing_hooks import report_missing_hook
from runback.runtime.base.patching import patch, when_imported
from runback.runtime.state.process_runs import tasks_under_policy

_INVOKE = "_invoke_function_tool_with_metadata"
_ACTIONS = "agents.run_internal.tool_actions"
_EDITS = ("create_file", "update_file", "delete_file")


def hook(library: Any) -> None:
    if "agents.run_context" not in sys.modules and not hasattr(library, "FunctionTool"):
        # The user's own package of that name.
        return
    invoker = library._FailureHandlingFunctionToolInvoker
    origin_of = library.get_function_tool_origin
    patch(invoker, "__call__", functools.partial(_invoke_decorated, origin_of))
    patch(library, _INVOKE, functools.partial(_invoke_plain, origin_of, invoker))
    if runner := sys.modules.get("agents.run_internal.tool_execution"):
        getattr(runner, _INVOKE)
        setattr(runner, _INVOKE, getattr(library, _INVOKE))

    for cls in (library.RunContextWrapper, library.ToolContext):
        leave_out(cls, "context")

    # The package may be only half imported, so that this module cannot be imported yet.
    if find_spec(_ACTIONS) is None:
        import_module(_ACTIONS)
    when_imported(_ACTIONS, _hook_actions)


def _with(original: Any, **attributes: Any) -> Any:
    twin = copy.copy(original)
    vars(twin).update(attributes)
    return twin


def _is_step(origin: Any) -> bool:
    """A tool of no origin is the SDK's own plumbing, and an MCP tool is the MCP adapter's."""
    return bool(tasks_under_policy()) and origin is not None and origin.type != "mcp"


def _arguments(text: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text or "{}")
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"input": text}


def _recorded(tool: Any, origin: Any, invoke: Callable[..., Any]) -> Callable[..., Any]:
    is_agent = origin.type == "agent_as_tool"

    # The SDK reads the annotations to know which kind of context to pass.
    @functools.wraps(invoke)
    async def recorded(context: Any, text: str) -> Any:
        return await FrameworkCall(
            tool.qualified_name,
            _arguments(text),
            lambda: invoke(context, text),
            schema=tool_schema(tool.name, tool.description, tool.params_json_schema),
            function=getattr(tool, "__wrapped__", invoke),
            kind="agent" if is_agent else "tool",
            effect=not is_agent,
            context=context,
            perform_with=lambda edits: invoke(context, json.dumps(_arguments(text) | edits)),
        ).run_async()

    return recorded


def _invoke_decorated(
    origin_of: Callable[[Any], Any], call: Callable[..., Any], invoker: Any, ctx: Any, input: str
) -> Any:
    """The step lies inside the handler that turns an exception into words for the model."""
    tool = invoker._function_tool
    if tool is not None and _is_step(origin := origin_of(tool)):
        body = _recorded(tool, origin, invoker._invoke_tool_impl)
        invoker = _with(invoker, _invoke_tool_impl=body)
    return call(invoker, ctx, input)


def _invoke_plain(
    origin_of: Callable[[Any], Any],
    invoker: type,
    invoke: Callable[..., Any],
    *,
    function_tool: Any,
    **call: Any,
) -> Any:
    """For a `FunctionTool` that was built by hand."""
    body = function_tool.on_invoke_tool
    if not isinstance(body, invoker) and _is_step(origin := origin_of(function_tool)):
        function_tool = _with(function_tool, on_invoke_tool=_recorded(function_tool, origin, body))
    return invoke(function_tool=function_tool, **call)


def _hook_actions(actions: Any) -> None:
    """The tools that the model knows by type, and that act on this machine."""
    try:
        patch(actions.ComputerAction, "_execute_action_and_capture", _use_computer)
        for action, field, record in (
            (actions.ShellAction, "shell_tool", _shell),
            (actions.LocalShellAction, "local_shell_tool", _shell),
            (actions.CustomToolAction, "custom_tool", _custom),
            (actions.ApplyPatchAction, "apply_patch_tool", _editor),
        ):
            patch(action, "execute", functools.partial(_execute, field, record))
    except AttributeError as problem:
        report_missing_hook("agents", problem)


def _execute(
    field: str, record: Callable[[Any], Any], execute: Callable[..., Any], *, call: Any, **rest: Any
) -> Any:
    if tasks_under_policy():
        call = _with(call, **{field: record(getattr(call, field))})
    return execute(call=call, **rest)


def _step(name: str, arguments: dict[str, Any], handler: Callable[..., Any], *args: Any) -> Any:
    # The run's context is the first argument, or lies in the request that is.
    context = getattr(args[0], "ctx_wrapper", args[0])
    call = FrameworkCall(name, arguments, lambda: handler(*args), function=handler, context=context)
    return call.run_async()


def _shell(tool: Any) -> Any:
    def executor(request: Any) -> Any:
        action = {name: v for name, v in vars(request.data.action).items() if v is not None}
        return _step(tool.name, action, tool.executor, request)

    return _with(tool, executor=executor) if tool.executor else tool


def _custom(tool: Any) -> Any:
    def invoke(context: Any, text: str) -> Any:
        return _step(tool.name, {"input": text}, tool.on_invoke_tool, context, text)

    return _with(tool, on_invoke_tool=invoke)


def _editor(tool: Any) -> Any:
    def edit(operation: Any) -> Any:
        fields = {name: getattr(operation, name) for name in ("type", "path", "diff", "move_to")}
        return _step(tool.name, fields, getattr(tool.editor, operation.type), operation)

    return _with(tool, editor=SimpleNamespace(**dict.fromkeys(_EDITS, edit)))


def _use_computer(use: Callable[..., Any], computer: Any, tool_call: Any) -> Any:
    asked = tool_call.model_dump(mode="json", include={"action", "actions"}, exclude_none=True)
    return _step("computer", asked, use, computer, tool_call)
