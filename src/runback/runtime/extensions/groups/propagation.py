"""Finds the token of the step whose request or child process starts a new run.

The token comes in an HTTP header or an environment variable. The request's headers are searched for
up the call stack, which works under any server and needs no hook. An ASGI application may do its
work in another thread or task, so for those a hook keeps the token in a context variable.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from functools import cache, partial, wraps
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from runback.runtime.base import patching

if TYPE_CHECKING:
    from runback.core.log.groups import Token

HEADER = "runback-link"
VARIABLE = "RUNBACK_LINK"
RUN_HEADER = b"runback-run"
"""The response header that names each run which `record --each` made for the request."""

announces_runs = False
"""Whether responses get that header."""

_HEADER_HOLDERS = {"handle_one_request": "self", "_handle_request": "request"}
"""The request handlers of `http.server` and aiohttp, each with the local that has the headers."""


class Requester(NamedTuple):
    """The step of another run that has caused this run to start."""

    token: Token
    awaits_result: bool
    """False for work that starts after the response has been sent, and so is no part of it."""


@dataclass
class _AsgiRequest:
    token_text: str
    has_responded: bool = False
    is_over: bool = False
    has_started_run: bool = False


_current_request: ContextVar[_AsgiRequest | None] = ContextVar("runback_request", default=None)
_inherited_token: ContextVar[str | None] = ContextVar("runback_found", default=None)
"""The token that was on the stack of the thread from which this context was copied."""
_runs_of_request: ContextVar[list[str] | None] = ContextVar("runback_runs", default=None)


def announce_run(run_id: str) -> None:
    """Names the run in the response to the ASGI request that is being handled, if there is one."""
    runs = _runs_of_request.get()
    if runs is not None:
        runs.append(run_id)


def _naming_runs(send: Any) -> Callable[[Any], Awaitable[None]]:
    runs: list[str] = []
    _runs_of_request.set(runs)

    async def send_with_runs(message: Any) -> None:
        if runs and message["type"] == "http.response.start":
            added = [(RUN_HEADER, run_id.encode()) for run_id in runs]
            message = {**message, "headers": [*message.get("headers", ()), *added]}
        await send(message)

    return send_with_runs


def context_for_thread() -> Context:
    """Copies the context, so that `find_requester` finds the same token in another thread."""
    context = copy_context()
    context.run(_inherited_token.set, _token_on_stack())
    return context


def find_requester() -> Requester | None:
    from runback.core.log.groups import Token

    request = _current_request.get()
    # A task that a request leaves behind may be a worker, whose later runs are not that request's.
    if request and not (request.is_over and request.has_started_run):
        request.has_started_run = True
        text = request.token_text
        awaits_result = not request.has_responded
    else:
        text = _inherited_token.get() or _token_on_stack() or os.environ.get(VARIABLE, "")
        awaits_result = True
    token = Token.parse(text) if text else None
    return Requester(token, awaits_result) if token else None


def _token_on_stack() -> str | None:
    """Reads the header from the innermost frame that handles an HTTP request."""
    frame = sys._getframe().f_back
    while frame is not None:
        name, variables = frame.f_code.co_name, frame.f_code.co_varnames
        if "environ" in variables or "receive" in variables or name in _HEADER_HOLDERS:
            # Any function may have variables with these names, and they may hold anything.
            with suppress(Exception):
                text = _token_in_frame(frame)
                if text is not None:
                    return text
        frame = frame.f_back
    return None


def _token_in_frame(frame: FrameType) -> str | None:
    """Returns "" for a request without the header, and None if the frame handles no request."""
    variables = frame.f_code.co_varnames
    if "environ" in variables:
        environ = frame.f_locals["environ"]
        if "wsgi.version" in environ:
            return str(environ.get("HTTP_RUNBACK_LINK", ""))
    if "receive" in variables and "scope" in variables:
        return _token_in_asgi_scope(frame.f_locals["scope"])
    if holder := _HEADER_HOLDERS.get(frame.f_code.co_name):
        return str(frame.f_locals[holder].headers.get(HEADER, ""))
    return None


def _token_in_asgi_scope(scope: Any) -> str:
    if scope["type"] == "http":
        for name, value in scope["headers"]:
            if name == HEADER.encode():
                return str(value.decode("latin-1"))
    return ""


async def _call_asgi_app(
    app: Callable[..., Awaitable[Any]], scope: Any, receive: Any, send: Any
) -> Any:
    text = ""
    with suppress(LookupError, TypeError, ValueError):
        text = _token_in_asgi_scope(scope)
    if announces_runs:
        send = _naming_runs(send)
    request = _AsgiRequest(text) if text else None
    # This is set even without a token, since a request can inherit the context of the one before.
    _current_request.set(request)
    if request is None:
        return await app(scope, receive, send)

    async def send_and_note(message: Any) -> None:
        await send(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            request.has_responded = True

    try:
        return await app(scope, receive, send_and_note)
    finally:
        request.has_responded = True
        request.is_over = True


def _hook_server(module: Any) -> None:
    def around(run: Callable[..., Any], cycle: Any, app: Any) -> Any:
        return run(cycle, partial(_call_asgi_app, app))

    with suppress(AttributeError):
        patching.patch(module.RequestResponseCycle, "run_asgi", around)


def _hook_application(name: str, module: Any) -> None:
    cls = getattr(module, name, None)
    if cls is None:
        return
    call = cls.__call__

    # The parameters must be exact: a server tells an application from a factory by calling it.
    @wraps(call)
    async def call_with_token(self: Any, scope: Any, receive: Any, send: Any) -> Any:
        return await _call_asgi_app(partial(call, self), scope, receive, send)

    cls.__call__ = call_with_token


_APPLICATIONS = {
    "starlette.applications": "Starlette",
    "django.core.handlers.asgi": "ASGIHandler",
    "quart.app": "Quart",
}


@cache
def install() -> None:
    """Is called when an agent is defined, because by its first run the request has begun."""
    for parser in ("h11", "httptools"):
        patching.when_imported(f"uvicorn.protocols.http.{parser}_impl", _hook_server)
    for module, name in _APPLICATIONS.items():
        patching.when_imported(module, partial(_hook_application, name))
