"""A client session's requests, taken as they go on the wire: below its caches and middleware."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from runback.capture.frameworks.mcp import calls, catalogue
from runback.capture.frameworks.mcp.calls import DESCRIBING, SETTING_UP, ServerTool, plain
from runback.capture.frameworks.mcp.transports import server_behind
from runback.core.outcome import Outcome
from runback.runtime.base.concurrency import ASYNC
from runback.runtime.base.context import unrecorded
from runback.runtime.base.patching import patch
from runback.runtime.state.process_runs import tasks_under_policy
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import current_task

Send = Callable[[], Awaitable[Any]]

_LINK = "_runback_link"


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
        patch(session, name, _linked)


async def _enter(enter: Callable[..., Any], session: Any) -> Any:
    _link(session)
    # What the server asks of the client is part of an answer, and so is not asked in a replay.
    with unrecorded():
        return await enter(session)


async def _exit(leave: Callable[..., Any], session: Any, *problem: object) -> Any:
    link = _link(session)
    if task := current_task():
        link.catalogue.hold_in(task.run)
    link.catalogue.close()
    return await leave(session, *problem)


async def _linked(method: Callable[..., Any], session: Any, /, *args: Any, **kwargs: Any) -> Any:
    _link(session)
    return await method(session, *args, **kwargs)


def _link(session: Any) -> _Link:
    link: _Link | None = vars(session).get(_LINK)
    if link is None:
        wire = getattr(session, "_dispatcher", session)
        link = vars(session)[_LINK] = _Link(server_behind(getattr(wire, "_write_stream", None)))
        if wire is not session:
            patch(wire, "send_raw_request", partial(_raw_request, link))
            patch(wire, "notify", partial(_raw_notification, link))
        for method, kept in (("initialize", "initialize"), ("server/discover", "discover")):
            if result := getattr(session, f"{kept}_result", None):
                link.catalogue.learn(None, method, Outcome(plain(result)))
    return link


async def _raw_request(
    link: _Link, send: Callable[..., Any], method: str, params: Any, *args: Any, **kwargs: Any
) -> Any:
    return await link.ask(method, params or {}, partial(send, method, params, *args, **kwargs))


async def _raw_notification(
    link: _Link, send: Callable[..., Any], *args: Any, **kwargs: Any
) -> None:
    await link.tell(partial(send, *args, **kwargs))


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
    asked, live = plain(request), partial(send, session, request, _Unparsed, *args, **kwargs)
    result = await _link(session).ask(asked["method"], asked.get("params", {}), live)
    return result_type.model_validate(result)


async def _typed_notification(
    send: Callable[..., Any], session: Any, *args: Any, **kwargs: Any
) -> None:
    await _link(session).tell(partial(send, session, *args, **kwargs))


class _Link:
    """One session's way to its server."""

    def __init__(self, server: str | None) -> None:
        self.catalogue = catalogue.Catalogue(server)
        self._owed: list[Send] = []
        """The handshake that a fork took from the recording, for when it needs the server."""
        self._catching_up = asyncio.Lock()
        self._has_spoken = False

    async def ask(self, method: str, params: dict[str, Any], send: Send) -> Any:
        task = current_task()
        run = task.run if task else None
        live = partial(self._send, send)
        if method in SETTING_UP or method in DESCRIBING:
            return await self._look_up(run, method, params.get("cursor"), send)
        if run is None and (method != "tools/call" or not tasks_under_policy()):
            return await live()
        if run:
            self.catalogue.hold_in(run)
        if method == "ping":
            return await live() if run and run.mode.is_live else {}
        if method == "subscriptions/listen":
            return await live()
        if method == "tools/call":
            return await _AsyncTool(params, live, self.catalogue.tool(params["name"])).run_async()
        return await calls.request(method, params, live).run_async()

    async def tell(self, send: Send) -> None:
        task = current_task()
        run = task.run if task else None
        if run is None or run.mode.is_live or (self._has_spoken and not run.mode.is_frozen):
            with unrecorded():
                await send()
        elif self._owed:
            self._owed.append(send)

    async def _look_up(self, run: RunContext | None, method: str, cursor: Any, send: Send) -> Any:
        # An empty cursor is a cursor too.
        question = method if cursor is None else f"{method} {cursor}"
        server = self.catalogue.server
        answer = catalogue.recorded(run, server, question) if run and not run.mode.is_live else None
        if answer is None:
            answer = await ASYNC.call(partial(self._send, send, f"the answer to {method}"))
        elif method in SETTING_UP and answer.error is None:
            self._owed.append(send)
        self.catalogue.learn(run, question, answer)
        return answer.unwrap()

    async def _send(self, send: Send, need: str = "a request") -> Any:
        if task := current_task():
            catalogue.require_world(task.run, self.catalogue.server, need)
        self._has_spoken = True
        with unrecorded():
            if self._owed:
                async with self._catching_up:
                    while self._owed:
                        await self._owed[0]()
                        del self._owed[0]
            return await send()


class _AsyncTool(ServerTool):
    async def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return self.as_result((await ASYNC.call(partial(function, **self.arguments))).unwrap())
