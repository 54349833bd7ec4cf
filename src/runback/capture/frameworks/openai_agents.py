"""The OpenAI Agents SDK's tools. Handoffs take another path, and are not steps.

The SDK inspects a tool's handlers and compares them by identity, so the handlers are never
replaced. Each call is made on a copy of the tool.
"""

from __future__ import annotations

import copy
import functools
import inspect
import json
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from runback.capture.framework_api.tools import (
    FrameworkCall,
    declare_context,
    declare_tool_class,
    is_watched,
    patch,
    report_missing_hook,
    tool_schema,
    when_imported,
)

_INVOKERS = ("_invoke_function_tool_with_metadata", "invoke_function_tool")
_ACTION_MODULES = ("agents.run_internal.tool_actions", "agents._run_impl")
_COMPUTER_METHODS = ("_execute_action_and_capture", "_get_screenshot_sync", "_get_screenshot_async")
"""These three list a name as the latest version has it, and then as older versions do."""
_EDITS = ("create_file", "update_file", "delete_file")


def hook(library: Any) -> None:
    if "agents.run_context" not in sys.modules and not hasattr(library, "FunctionTool"):
        # This is a package of the user's own that is also called `agents`.
        return
    for name in ("CustomTool", "ShellTool", "LocalShellTool", "ApplyPatchTool"):
        declare_tool_class("agents.tool", name)
    declare_tool_class("agents.tool", "ComputerTool", lambda _: ["computer"])
    declare_tool_class("agents.handoffs", "Handoff", lambda handoff: [handoff.tool_name])
    for cls in (library.RunContextWrapper, library.ToolContext):
        declare_context(cls, "context")
    # In a version without these hooks, tool discovery finds the functions behind the tools.
    if hasattr(library, "get_function_tool_origin"):
        _hook_function_tools(library)

    # The package may still be importing, so its module of actions is hooked when that is loaded.
    actions = _ACTION_MODULES[0] if find_spec("agents.run_internal") else _ACTION_MODULES[1]
    if find_spec(actions) is None:
        import_module(actions)  # This raises, which reports the missing module.
    when_imported(actions, _hook_actions)


def _hook_function_tools(library: Any) -> None:
    declare_tool_class("agents.tool", "FunctionTool")
    invoker = library._FailureHandlingFunctionToolInvoker
    origin_of = library.get_function_tool_origin
    name = _INVOKERS[0] if hasattr(library, _INVOKERS[0]) else _INVOKERS[1]
    patch(invoker, "__call__", functools.partial(_invoke_decorated, origin_of))
    patch(library, name, functools.partial(_invoke_plain, origin_of, invoker))
    if runner := sys.modules.get("agents.run_internal.tool_execution"):
        # The runner has imported the function by name. `getattr` raises if it no longer does.
        getattr(runner, name)
        setattr(runner, name, getattr(library, name))


def _copy_with(original: Any, **attributes: Any) -> Any:
    clone = copy.copy(original)
    vars(clone).update(attributes)
    return clone


def _is_step(origin: Any) -> bool:
    """A tool with no origin is internal to the SDK, and the MCP adapter records an MCP tool."""
    return is_watched() and origin is not None and origin.type != "mcp"


def _arguments(text: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text or "{}")
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"input": text}


def _function_of(tool: Any, invoke: Callable[..., Any]) -> Any:
    """Returns the user's function behind a tool. Older versions keep it only in a closure."""
    if hasattr(tool, "__wrapped__"):
        return tool.__wrapped__
    if inspect.isfunction(invoke) and invoke.__module__ == "agents.tool":
        return inspect.getclosurevars(invoke).nonlocals.get("the_func", invoke)
    return invoke


def _as_step(tool: Any, origin: Any, invoke: Callable[..., Any]) -> Callable[..., Any]:
    is_agent = origin.type == "agent_as_tool"

    # The SDK reads the annotations to know which kind of context to pass.
    @functools.wraps(invoke)
    async def recorded(context: Any, text: str) -> Any:
        return await FrameworkCall(
            tool.qualified_name,
            _arguments(text),
            lambda: invoke(context, text),
            schema=tool_schema(tool.name, tool.description, tool.params_json_schema),
            function=_function_of(tool, invoke),
            kind="agent" if is_agent else "tool",
            effect=not is_agent,
            context=context,
            invoke_with=lambda edits: invoke(context, json.dumps(_arguments(text) | edits)),
        ).run_async()

    return recorded


def _invoke_decorated(
    origin_of: Callable[[Any], Any], call: Callable[..., Any], invoker: Any, ctx: Any, input: str
) -> Any:
    """Puts the step inside the handler that turns an exception into a message for the model."""
    tool = invoker._function_tool
    origin = None if tool is None else origin_of(tool)
    if _is_step(origin):
        handler = _as_step(tool, origin, invoker._invoke_tool_impl)
        invoker = _copy_with(invoker, _invoke_tool_impl=handler)
    return call(invoker, ctx, input)


def _invoke_plain(
    origin_of: Callable[[Any], Any],
    invoker: type,
    invoke: Callable[..., Any],
    *,
    function_tool: Any,
    **call: Any,
) -> Any:
    """Makes a step of a `FunctionTool` that was built without the decorator."""
    handler = function_tool.on_invoke_tool
    origin = None if isinstance(handler, invoker) else origin_of(function_tool)
    if _is_step(origin):
        function_tool = _copy_with(
            function_tool, on_invoke_tool=_as_step(function_tool, origin, handler)
        )
    return invoke(function_tool=function_tool, **call)


def _hook_actions(actions: Any) -> None:
    """Hooks the built-in tools that act on this machine, such as the shell."""
    try:
        is_recent = hasattr(actions.ComputerAction, _COMPUTER_METHODS[0])
        for method in _COMPUTER_METHODS[:1] if is_recent else _COMPUTER_METHODS[1:]:
            patch(actions.ComputerAction, method, _use_computer)
        hooks = [
            (actions.ShellAction, "shell_tool", _shell),
            (actions.LocalShellAction, "local_shell_tool", _shell),
            (actions.ApplyPatchAction, "apply_patch_tool", _editor),
        ]
        if hasattr(sys.modules["agents.tool"], "CustomTool"):
            hooks.append((actions.CustomToolAction, "custom_tool", _custom))
        for action, field, record in hooks:
            patch(action, "execute", functools.partial(_execute, field, record))
    except AttributeError as problem:
        report_missing_hook("agents", problem)


def _execute(
    field: str, record: Callable[[Any], Any], execute: Callable[..., Any], *, call: Any, **rest: Any
) -> Any:
    if is_watched():
        call = _copy_with(call, **{field: record(getattr(call, field))})
    return execute(call=call, **rest)


def _run_action(
    name: str, arguments: dict[str, Any], handler: Callable[..., Any], *args: Any
) -> Any:
    # The run's context is the first argument, or an attribute of that argument.
    context = getattr(args[0], "ctx_wrapper", args[0])
    call = FrameworkCall(name, arguments, lambda: handler(*args), function=handler, context=context)
    return call.run_async()


def _shell(tool: Any) -> Any:
    def executor(request: Any) -> Any:
        action = {
            name: value for name, value in vars(request.data.action).items() if value is not None
        }
        return _run_action(tool.name, action, tool.executor, request)

    return _copy_with(tool, executor=executor) if tool.executor else tool


def _custom(tool: Any) -> Any:
    def invoke(context: Any, text: str) -> Any:
        return _run_action(tool.name, {"input": text}, tool.on_invoke_tool, context, text)

    return _copy_with(tool, on_invoke_tool=invoke)


def _editor(tool: Any) -> Any:
    def edit(operation: Any) -> Any:
        fields = {
            name: getattr(operation, name, None) for name in ("type", "path", "diff", "move_to")
        }
        return _run_action(tool.name, fields, getattr(tool.editor, operation.type), operation)

    return _copy_with(tool, editor=SimpleNamespace(**dict.fromkeys(_EDITS, edit)))


def _use_computer(use: Callable[..., Any], computer: Any, tool_call: Any) -> Any:
    actions = tool_call.model_dump(mode="json", include={"action", "actions"}, exclude_none=True)
    return _run_action("computer", actions, use, computer, tool_call)
