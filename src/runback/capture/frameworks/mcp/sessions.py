"""Records a client session's requests as they are sent, below its caches and middleware."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from runback.capture.framework_api.state import ASYNC, RunContext, current_task, unrecorded
from runback.capture.framework_api.tools import call_and_await, is_watched, patch
from runback.capture.frameworks.mcp import calls, catalogue
from runback.capture.frameworks.mcp.calls import DESCRIBING, LISTS, SETTING_UP, ServerTool, to_json
from runback.capture.frameworks.mcp.transports import server_behind
from runback.core.outcome import Outcome

Send = Callable[[], Awaitable[Any]]

_CONNECTION = "_runback_link"


def hook(session: Any) -> None:
    patch(session, "__aenter__", _enter)
    patch(session, "__aexit__", _exit)
    if not hasattr(session, "send_discover"):
        patch(session, "send_request", _typed_request)
        patch(session, "send_notification", _typed_notification)
        return
    if "dispatcher" not in inspect.signature(session).parameters:
        raise AttributeError("ClientSession has no dispatcher")
    # A session may have been entered before the first run, when nothing was hooked.
    for name in ("send_request", "send_notification", "send_discover"):
        patch(session, name, _with_connection)


async def _enter(enter: Callable[..., Any], session: Any) -> Any:
    _connection_of(session)
    # A server's requests to the client happen inside a step, so a replay does not repeat them.
    with unrecorded():
        return await enter(session)


async def _exit(leave: Callable[..., Any], session: Any, *problem: object) -> Any:
    connection = _connection_of(session)
    if task := current_task():
        connection.catalogue.store_in(task.run)
    connection.catalogue.close()
    return await leave(session, *problem)


async def _with_connection(
    method: Callable[..., Any], session: Any, /, *args: Any, **kwargs: Any
) -> Any:
    _connection_of(session)
    return await method(session, *args, **kwargs)


def _connection_of(session: Any) -> _Connection:
    connection: _Connection | None = vars(session).get(_CONNECTION)
    if connection is None:
        wire = getattr(session, "_dispatcher", session)
        connection = vars(session)[_CONNECTION] = _Connection(
            server_behind(getattr(wire, "_write_stream", None))
        )
        if wire is not session:
            patch(wire, "send_raw_request", partial(_raw_request, connection))
            patch(wire, "notify", partial(_raw_notification, connection))
        for method, kept in (("initialize", "initialize"), ("server/discover", "discover")):
            if result := getattr(session, f"{kept}_result", None):
                connection.catalogue.add(None, method, Outcome(to_json(result)))
    return connection


async def _raw_request(
    connection: _Connection,
    send: Callable[..., Any],
    method: str,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return await connection.request(
        method, params or {}, partial(send, method, params, *args, **kwargs)
    )


async def _raw_notification(
    connection: _Connection, send: Callable[..., Any], *args: Any, **kwargs: Any
) -> None:
    await connection.notify(partial(send, *args, **kwargs))


class _Unparsed:
    """A result type for 1.x that leaves the result as it came."""

    model_validate = dict


async def _typed_request(
    send: Callable[..., Any],
    session: Any,
    request: Any,
    result_type: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    message = to_json(request)
    live = partial(send, session, request, _Unparsed, *args, **kwargs)
    result = await _connection_of(session).request(
        message["method"], message.get("params", {}), live
    )
    return result_type.model_validate(result)


async def _typed_notification(
    send: Callable[..., Any], session: Any, *args: Any, **kwargs: Any
) -> None:
    await _connection_of(session).notify(partial(send, session, *args, **kwargs))


class _Connection:
    """One session's connection to its server."""

    def __init__(self, server: str | None) -> None:
        self.catalogue = catalogue.Catalogue(server)
        self._deferred: list[Send] = []
        """The handshake that a fork replayed. It is sent if the fork comes to need the server."""
        self._sending_deferred = asyncio.Lock()
        self._has_sent = False

    async def request(self, method: str, params: dict[str, Any], send: Send) -> Any:
        task = current_task()
        run = task.run if task else None
        live = partial(self._send, send)
        if method in SETTING_UP or method in DESCRIBING:
            return await self._look_up(run, method, params.get("cursor"), send)
        if run is None and (method != "tools/call" or not is_watched()):
            return await live()
        if run:
            self.catalogue.store_in(run)
        if method == "ping":
            return await live() if run and run.mode.is_live else {}
        if method == "subscriptions/listen":
            return await live()
        listed = self.catalogue.tool(params["name"]) if method == "tools/call" else None
        if not calls.only_reads(method, listed):
            live = partial(self._send_change, send)
        if method == "tools/call":
            return await _AsyncTool(params, live, listed).run_async()
        return await calls.request(method, params, live).run_async()

    async def notify(self, send: Send) -> None:
        task = current_task()
        run = task.run if task else None
        if run is None or run.mode.is_live or (self._has_sent and not run.mode.is_frozen):
            with unrecorded():
                await send()
        elif self._deferred:
            self._deferred.append(send)

    async def _look_up(self, run: RunContext | None, method: str, cursor: Any, send: Send) -> Any:
        # An empty cursor is a cursor too.
        question = method if cursor is None else f"{method} {cursor}"
        server = self.catalogue.server
        response = None
        if run and not run.mode.is_live:
            is_stale = method in LISTS and catalogue.has_changed(run, server)
            if not is_stale:
                response = catalogue.recorded(run, server, question)
        if response is None:
            response = await ASYNC.call(partial(self._send, send, f"the answer to {method}"))
        elif method in SETTING_UP and response.error is None:
            self._deferred.append(send)
        self.catalogue.add(run, question, response)
        return response.unwrap()

    async def _send_change(self, send: Send) -> Any:
        if task := current_task():
            catalogue.note_change(task.run, self.catalogue.server)
        return await self._send(send)

    async def _send(self, send: Send, need: str = "a request") -> Any:
        if task := current_task():
            catalogue.require_live_server(task.run, self.catalogue.server, need)
        self._has_sent = True
        with unrecorded():
            if self._deferred:
                async with self._sending_deferred:
                    while self._deferred:
                        await self._deferred[0]()
                        del self._deferred[0]
            return await send()


class _AsyncTool(ServerTool):
    async def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return self.as_result(await call_and_await(function, self.arguments))
