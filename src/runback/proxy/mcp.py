"""The proxy's side of the MCP shim: each request to a server is a step.

The shim sends the request, and is either given the result or told to perform the request. So only
the shim ever starts a server, and nothing that reaches the proxy's port can make the proxy run a
command.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from runback.capture.framework_api.calls import FrameworkCall
from runback.capture.frameworks.mcp.calls import ServerTool, request
from runback.capture.functions.conversation import conversations_of
from runback.core.errors import Stop
from runback.core.stored_names import stored_as
from runback.providers.loose import as_dict, objects
from runback.proxy.channel import Channel, Message, failure
from runback.runtime.base.context import entered
from runback.runtime.state.task import TaskContext

PATH = "/mcp"
PROTOCOL = "runback-mcp"
"""What the shim asks to upgrade its HTTP connection to."""


@stored_as("runback.capture.proxy.mcp:ServerError")
class ServerError(Exception):
    """The server answered with a JSON-RPC error, which is the exception's argument."""


class McpSteps:
    """Makes a step of each request, and remembers how each server has described its tools."""

    def __init__(self) -> None:
        self._listed: dict[tuple[str, str], Message] = {}

    def answer(self, task: TaskContext, message: Message, shim: Channel) -> Message:
        server = str(message.get("server"))
        method = str(message.get("method"))
        params = as_dict(message.get("params"))
        perform = partial(_perform, shim)
        if method == "tools/call":
            listed = self._listed.get((server, str(params.get("name"))))
            return _run_step(task, ServerTool(params, perform, listed))
        answer = _run_step(task, request(method, {"server": server, **params}, perform))
        if method == "tools/list":
            tools = objects(as_dict(answer.get("result")).get("tools"))
            self._listed |= {(server, str(tool.get("name"))): tool for tool in tools}
            if conversations := conversations_of(task.run, is_proxied=True):
                conversations.permissions.note_listed(str(tool.get("name")) for tool in tools)
        return answer


def _run_step(task: TaskContext, call: FrameworkCall) -> Message:
    try:
        with entered(task):
            return {"result": call.run()}
    except ServerError as error:
        return {"error": error.args[0]}
    except Stop as stop:
        return failure(f"The run has stopped: {stop}.")
    except Exception as problem:
        return failure(f"The replacement for {call.name} raised {problem!r}.")


def _perform(shim: Channel) -> Any:
    shim.send({"perform": True})
    answer = shim.receive()
    if answer is None:
        # The server may or may not have acted, so this is an interruption and not a result.
        raise Stop("the call was given up")
    if "error" in answer:
        raise ServerError(answer["error"])
    return answer.get("result")
