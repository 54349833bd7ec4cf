"""The steps that the stand-in takes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

from runback import providers
from runback.capture.http.calls import ModelCall
from runback.capture.http.documents import BodyParser
from runback.capture.http.wire import Head, HttpRequest
from runback.core.codec import Tree, serialise
from runback.core.errors import Error
from runback.core.log.vocabulary import StepKind
from runback.core.replay.changes import Change
from runback.providers.conversation import ToolCall
from runback.runtime.base.context import unrecorded
from runback.runtime.state.call import Call
from runback.runtime.state.run import RunContext

NO_ENDPOINT = (
    "A fork of an imported run has to ask a model, and no endpoint is given.",
    'Give `model="NAME@https://host/v1"`, or set OPENAI_BASE_URL. '
    "The endpoint must offer chat completions.",
)

_SECONDS = 600
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number"}


class Asked(Call):
    """A tool, or the user. Its body never runs: the mode sees to that."""

    can_be_replaced = True

    def __init__(self, kind: StepKind, name: str, given: dict[str, Any], *, effect: bool) -> None:
        self.kind, self.name, self.input, self.effect = kind, name, given, effect

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function(**self.input)


def base_url(change: Change) -> str | None:
    """A recorded conversation goes only where the user has said that it may."""
    return os.environ.get("OPENAI_BASE_URL") or change.edit.endpoint


def model_call(run: RunContext, change: Change, body: dict[str, Tree]) -> ModelCall:
    base, headers = base_url(change), [("content-type", "application/json")]
    own_key = os.environ.get("OPENAI_BASE_URL") and os.environ.get("OPENAI_API_KEY")
    if key := own_key or os.environ.get("RUNBACK_MODEL_API_KEY"):
        headers.append(("authorization", f"Bearer {key}"))

    def send(request: HttpRequest) -> list[Any]:
        import httpx

        if base is None:
            run.control.fail(Error(*NO_ENDPOINT))
        with unrecorded(), httpx.Client(verify=_certificates(), timeout=_SECONDS) as client:
            got = client.post(request.url, headers=[*request.headers], content=request.body)
        kind = [("content-type", got.headers.get("content-type", "application/json"))]
        return [Head(got.status_code, kind, got.reason_phrase, is_decoded=True), got.content]

    url = f"{(base or '/v1').rstrip('/')}/chat/completions"
    dialect = providers.named("openai.chat")
    assert dialect
    request = HttpRequest("POST", url, headers, serialise(body))
    return ModelCall(request, BodyParser().read(request.body), send, dialect)


@functools.cache
def _certificates() -> Any:
    """Loading them takes longer than a local model's answer."""
    import httpx

    return httpx.create_ssl_context()


def inferred_tools(calls: Iterable[ToolCall]) -> list[dict[str, Tree]]:
    """Schemas that fit the calls that were made. Without any, a model could call no tool."""
    seen: dict[str, dict[str, Tree]] = {}
    for call in calls:
        given = call.arguments if isinstance(call.arguments, dict) else {}
        seen.setdefault(call.name, {}).update({k: v for k, v in given.items() if v is not None})
    functions = ({"name": name, "parameters": _schema(seen[name])} for name in sorted(seen))
    return [{"type": "function", "function": function} for function in functions]


def _schema(value: Tree) -> dict[str, Tree]:
    if isinstance(value, list):
        return {"type": "array", "items": _schema(value[0]) if value else {}}
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: _schema(item) for key, item in value.items()}}
    return {"type": _TYPES[type(value)]} if type(value) in _TYPES else {}
