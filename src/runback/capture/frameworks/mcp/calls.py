"""MCP's requests as calls, whether they come from a Python client or through the proxy's shim."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from runback.capture import details
from runback.capture.framework_api.state import RunContext
from runback.capture.framework_api.tools import FrameworkCall, Tree, serialise
from runback.core.errors import Error
from runback.providers.loose import Object, as_dict, without

SETTING_UP = ("initialize", "logging/setLevel", "resources/subscribe", "resources/unsubscribe")
LISTS = ("tools/list", "prompts/list", "resources/list", "resources/templates/list")
DESCRIBING = ("server/discover", *LISTS)
_READS = (
    *(*SETTING_UP, *DESCRIBING, "subscriptions/listen"),
    *("resources/read", "prompts/get", "completion/complete"),
    *("tasks/get", "tasks/list", "tasks/result"),
)
"""These are whole names, since a server may add a method such as `orders/complete`."""


class _ServerCall(FrameworkCall):
    is_remote = True
    meta: Object

    def prepare_for(self, run: RunContext) -> Any:
        if meta := details.of_meta(run, self.meta):
            self.input = self.input | {"_meta": meta}
        return super().prepare_for(run)

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function(**without(self.input, "_meta"))


def request(method: str, params: Object, invoke: Callable[[], Any]) -> FrameworkCall:
    """Describes any request other than the call of a tool."""
    arguments = without(params, "_meta", "clientInfo")
    call = _ServerCall(method, arguments, invoke, effect=method not in _READS)
    call.meta = as_dict(params.get("_meta"))
    return call


def only_reads(method: str, tool: Object | None) -> bool:
    """Whether the request cannot change the server. `tool` is a called tool's entry in its list."""
    return method in _READS or as_dict(as_dict(tool).get("annotations")).get("readOnlyHint") is True


def to_json(model: Any) -> Any:
    return model.model_dump(by_alias=True, mode="json", exclude_none=True)


class ServerTool(_ServerCall):
    def __init__(self, params: Object, invoke: Callable[[], Any], listed: Object | None) -> None:
        """`listed` is the tool's entry in the server's list, if the client has fetched that."""
        self.arguments = as_dict(params.get("arguments"))
        self.meta = as_dict(params.get("_meta"))
        # A server that needs more input is called again, with what the client answered.
        arguments = dict(self.arguments)
        if "inputResponses" in params:
            arguments["inputResponses"] = params["inputResponses"]
        hints = as_dict(as_dict(listed).get("annotations"))
        effect = not only_reads("tools/call", listed)
        super().__init__(str(params.get("name")), arguments, invoke, schema=listed, effect=effect)
        if hints.get("readOnlyHint") is False or hints.get("destructiveHint") is True:
            self.is_unlabelled = False

    def has_failed(self, output: Any) -> bool:
        return bool(as_dict(output).get("isError"))

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        return self.as_result(result)

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return self.as_result(function(**self.arguments))

    def as_result(self, value: Any) -> Object:
        """Accepts a result as `runback show` prints it, or wraps a value as a server would."""
        value = to_json(value) if hasattr(value, "model_dump") else value
        if isinstance(as_dict(value).get("content"), list):
            return {"resultType": "complete", **value}
        text = value if isinstance(value, str) else serialise(value).decode()
        result = {"resultType": "complete", "content": [{"type": "text", "text": text}]}
        schema = as_dict(as_dict(self.schema).get("outputSchema"))
        if not schema:
            return result
        # Servers put a value that is not an object under the key "result".
        is_boxed = [*as_dict(schema.get("properties"))] == ["result"]
        if is_boxed and [*as_dict(value)] != ["result"]:
            value = {"result": value}
        if schema.get("type") == "object" and not isinstance(value, dict):
            raise Error(
                f"The MCP server says that {self.name} returns an object.",
                'Give an object, or an error: {"content": [{"type": "text", "text": "..."}], '
                '"isError": true}',
            )
        return {**result, "structuredContent": value}
