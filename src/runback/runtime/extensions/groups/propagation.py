"""Finds the token of the run that asked for the one now starting.

A request's headers are looked for up the stack, which works under any server and needs no hook.
Only where an ASGI application hands its work to another thread or task does a hook carry them.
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
from typing import Any, NamedTuple

from runback.core.log.groups import Token
from runback.runtime.base import patching

HEADER = "runback-link"
VARIABLE = "RUNBACK_LINK"


class Caller(NamedTuple):
    token: Token
    is_waiting: bool
    """False for work that starts once the response has gone, and so has no part in it."""


@dataclass
class _Request:
    text: str
    is_answered: bool = False
    is_over: bool = False
    has_started_run: bool = False


_REQUEST: ContextVar[_Request | None] = ContextVar("runback_request", default=None)
_FOUND: ContextVar[str | None] = ContextVar("runback_found")
"""What was on the stack of the thread that a context was carried from."""


def context_for_thread() -> Context:
    """The context, for another thread in which `caller` is to give what it would here."""
    context = copy_context()
    context.run(_FOUND.set, _on_the_stack())
    return context


def caller() -> Caller | None:
    request = _REQUEST.get()
    # A task that a request leaves behind may be a worker, whose later runs are not that request's.
    if request and not (request.is_over and request.has_started_run):
        request.has_started_run = True
        text, is_waiting = request.text, not request.is_answered
    else:
        text = _FOUND.get(None) or _on_the_stack() or os.environ.get(VARIABLE, "")
        is_waiting = True
    token = Token.parse(text) if text else None
    return Caller(token, is_waiting) if token else None


def _on_the_stack() -> str | None:
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        name, variables = frame.f_code.co_name, frame.f_code.co_varnames
        if not ("environ" in variables or "receive" in variables or name in _HOLDERS):
            continue
        # Any function may have variables of these names.
        with suppress(Exception):
            if "environ" in variables and "wsgi.version" in (environ := frame.f_locals["environ"]):
                return str(environ.get("HTTP_RUNBACK_LINK", ""))
            if "receive" in variables and "scope" in variables:
                return _in_scope(frame.f_locals["scope"])
            if holder := _HOLDERS.get(name):
                return str(frame.f_locals[holder].headers.get(HEADER, ""))
    return None


_HOLDERS = {"handle_one_request": "self", "_handle_request": "request"}
"""The function of `http.server` and of aiohttp that serves a request, and what has its headers."""


def _in_scope(scope: Any) -> str:
    headers = scope["headers"] if scope["type"] == "http" else ()
    return next((text.decode("latin-1") for name, text in headers if name == HEADER.encode()), "")


async def _serve(app: Callable[..., Awaitable[Any]], scope: Any, receive: Any, send: Any) -> Any:
    text = ""
    with suppress(LookupError, TypeError, ValueError):
        text = _in_scope(scope)
    # Also without one: a connection's next request can inherit the context of its last.
    _REQUEST.set(request := _Request(text) if text else None)
    if request is None:
        return await app(scope, receive, send)

    async def watched(message: Any) -> None:
        await send(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            request.is_answered = True

    try:
        return await app(scope, receive, watched)
    finally:
        request.is_answered = request.is_over = True


def _hook_server(module: Any) -> None:
    def around(run: Callable[..., Any], cycle: Any, app: Any) -> Any:
        return run(cycle, partial(_serve, app))

    with suppress(AttributeError):
        patching.patch(module.RequestResponseCycle, "run_asgi", around)


def _hook_application(name: str, module: Any) -> None:
    if (cls := getattr(module, name, None)) is None:
        return
    call = cls.__call__

    # With these very parameters: a server tells an application from a factory by calling it.
    @wraps(call)
    async def serve(self: Any, scope: Any, receive: Any, send: Any) -> Any:
        return await _serve(partial(call, self), scope, receive, send)

    cls.__call__ = serve


_APPLICATIONS = {
    "starlette.applications": "Starlette",
    "django.core.handlers.asgi": "ASGIHandler",
    "quart.app": "Quart",
}


@cache
def install() -> None:
    """When an agent is defined: by its first run, the request is already under way."""
    for parser in ("h11", "httptools"):
        patching.when_imported(f"uvicorn.protocols.http.{parser}_impl", _hook_server)
    for module, name in _APPLICATIONS.items():
        patching.when_imported(module, partial(_hook_application, name))
