"""MCP's requests as calls, whether they come from a Python client or through the proxy's shim."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from runback.capture import details
from runback.capture.framework_api.calls import FrameworkCall
from runback.core.codec import Tree, serialise
from runback.core.errors import Error
from runback.providers.loose import Object, as_dict, without
from runback.runtime.state.call import Call
from runback.runtime.state.run import RunContext

SETTING_UP = ("initialize", "logging/setLevel", "resources/subscribe", "resources/unsubscribe")
DESCRIBING = (
    *("server/discover", "tools/list", "prompts/list"),
    *("resources/list", "resources/templates/list"),
)
_READS = (
    *(*SETTING_UP, *DESCRIBING, "subscriptions/listen"),
    *("resources/read", "prompts/get", "completion/complete"),
    *("tasks/get", "tasks/list", "tasks/result"),
)
"""By their whole names: a server may add methods of its own, such as `orders/complete`."""


class _ServerCall(FrameworkCall):
    is_remote = True
    meta: Object

    def _under(self, run: RunContext) -> Call:
        if meta := details.of_meta(run, self.meta):
            self.input = self.input | {"_meta": meta}
        return super()._under(run)

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function(**without(self.input, "_meta"))


def request(method: str, params: Object, perform: Callable[[], Any]) -> FrameworkCall:
    """Any request but the call of a tool."""
    asked = without(params, "_meta", "clientInfo")
    call = _ServerCall(method, asked, perform, effect=method not in _READS)
    call.meta = as_dict(params.get("_meta"))
    return call


def plain(model: Any) -> Any:
    return model.model_dump(by_alias=True, mode="json", exclude_none=True)


class ServerTool(_ServerCall):
    def __init__(self, params: Object, perform: Callable[[], Any], listed: Object | None) -> None:
        """`listed` is what the server said of the tool, if it was asked."""
        self.arguments = as_dict(params.get("arguments"))
        self.meta = as_dict(params.get("_meta"))
        # A server that needs more input is called again, with what the client answered.
        asked = self.arguments | {key: params[key] for key in ("inputResponses",) if key in params}
        hints = as_dict(as_dict(listed).get("annotations"))
        only_reads = hints.get("readOnlyHint") is True
        super().__init__(
            str(params.get("name")), asked, perform, schema=listed, effect=not only_reads
        )
        if hints.get("readOnlyHint") is False or hints.get("destructiveHint") is True:
            self.is_unlabelled = False

    def has_failed(self, output: Any) -> bool:
        return bool(as_dict(output).get("isError"))

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        return self.as_result(result)

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return self.as_result(function(**self.arguments))

    def as_result(self, value: Any) -> Object:
        """A result as `show` prints it, or else what a server would make of a tool's value."""
        value = plain(value) if hasattr(value, "model_dump") else value
        if isinstance(as_dict(value).get("content"), list):
            return {"resultType": "complete", **value}
        text = value if isinstance(value, str) else serialise(value).decode()
        result = {"resultType": "complete", "content": [{"type": "text", "text": text}]}
        schema = as_dict(as_dict(self.schema).get("outputSchema"))
        if not schema:
            return result
        # Servers put a value that is no object under this key.
        is_boxed = [*as_dict(schema.get("properties"))] == ["result"]
        if is_boxed and [*as_dict(value)] != ["result"]:
            value = {"result": value}
        if schema.get("type") == "object" and not isinstance(value, dict):
            raise Error(
                f"The server says that {self.name} returns an object.",
                'Give one, or an error: {"content": [{"type": "text", "text": "..."}], '
                '"isError": true}',
            )
        return {**result, "structuredContent": value}
