"""Builds the calls that the synthetic agent makes: to the model, to tools and to the user."""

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
from runback.core.log.recording import Recording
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

_TIMEOUT_SECONDS = 600
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number"}


class SyntheticCall(Call):
    """A call of a tool, or a turn of the user. It has no function, and its mode never runs it."""

    can_be_replaced = True

    def __init__(self, kind: StepKind, name: str, given: dict[str, Any], *, effect: bool) -> None:
        self.kind = kind
        self.name = name
        self.input = given
        self.effect = effect

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function(**self.input)


def base_url(change: Change) -> str | None:
    """There is no default, so a recorded conversation is sent only where the user has said."""
    return os.environ.get("OPENAI_BASE_URL") or change.edit.endpoint


def has_model(recording: Recording, change: Change) -> bool:
    """Whether a fork knows both where to send a request, and which model to ask for."""
    facts = [step.facts for step in recording.records]
    is_in_trace = any(each.get("model") or each.get("answered_by") for each in facts)
    is_named = change.edit.model or os.environ.get("RUNBACK_MODEL") or is_in_trace
    return bool(is_named and base_url(change))


def model_call(run: RunContext, change: Change, body: dict[str, Tree]) -> ModelCall:
    base = base_url(change)
    key = os.environ.get("RUNBACK_MODEL_API_KEY")
    if os.environ.get("OPENAI_BASE_URL"):
        key = os.environ.get("OPENAI_API_KEY") or key
    headers = [("content-type", "application/json")]
    if key:
        headers.append(("authorization", f"Bearer {key}"))

    def send(request: HttpRequest) -> list[Any]:
        import httpx

        if base is None:
            run.control.fail(Error(*NO_ENDPOINT))
        with unrecorded(), httpx.Client(verify=certificates(), timeout=_TIMEOUT_SECONDS) as client:
            response = client.post(request.url, headers=[*request.headers], content=request.body)
        kept = [("content-type", response.headers.get("content-type", "application/json"))]
        return [
            Head(response.status_code, kept, response.reason_phrase, is_decoded=True),
            response.content,
        ]

    url = f"{(base or '/v1').rstrip('/')}/chat/completions"
    provider = providers.named("openai.chat")
    assert provider
    request = HttpRequest("POST", url, headers, serialise(body))
    return ModelCall(request, BodyParser().read(request.body), send, provider)


@functools.cache
def certificates() -> Any:
    """Is cached, because loading the certificates takes longer than a local model's reply."""
    import httpx

    return httpx.create_ssl_context()


def inferred_tools(calls: Iterable[ToolCall]) -> list[dict[str, Tree]]:
    """Returns schemas that fit the recorded calls. Without schemas a model can call no tool."""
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
    return {"type": _JSON_TYPES[type(value)]} if type(value) in _JSON_TYPES else {}
