"""Keeps a transport's process and requests out of the run, and opens it only if it is needed."""

from __future__ import annotations

import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from runback.capture.framework_api.state import ASYNC, RunContext, current_task, unrecorded
from runback.capture.framework_api.tools import digest_of, patch
from runback.capture.frameworks.mcp import catalogue
from runback.capture.guard.processes import withhold_unless_fenced
from runback.core.outcome import Outcome

_TRANSPORTS = {
    "mcp.client.stdio": "stdio_client",
    "mcp.client.streamable_http": "streamable_http_client",
    "mcp.client.sse": "sse_client",
}

_servers: dict[int, str] = {}


def hook() -> None:
    for path, name in _TRANSPORTS.items():
        module = import_module(path)
        original = getattr(module, name)
        # In 1.x this transport yields a third value: a function that gives the session's id.
        has_id = hasattr(module, "streamablehttp_client") and not _is_dispatched()
        patch(module, name, partial(_transport, has_id))
        _rebind(name, original, getattr(module, name))


def server_behind(write_stream: object) -> str | None:
    return _servers.get(id(write_stream))


def _is_dispatched() -> bool:
    return "mcp.shared.dispatcher" in sys.modules


def _rebind(name: str, original: object, patched: object) -> None:
    """Modules that were loaded before the first run have imported the function by name."""
    for module in sys.modules.copy().values():
        with suppress(AttributeError):
            # The module's own `__getattribute__` would load a lazy module.
            names = object.__getattribute__(module, "__dict__")
            if names.get(name) is original:
                names[name] = patched


def _server_name(target: Any) -> str:
    """Names a server. Its arguments or address may hold credentials, so they are hashed."""
    if command := getattr(target, "command", None):
        short = os.path.basename(command)
        whole = repr(target.args)
    else:
        whole = str(target)
        short = urlsplit(whole).hostname or ""
    return f"{short} {digest_of(whole.encode(errors='replace'))[1:5].hex()}"


@asynccontextmanager
async def _transport(
    has_id: bool, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    target = args[0] if args else kwargs.get("server") or kwargs.get("url")
    server = _server_name(target)
    is_process = hasattr(target, "command")
    task = current_task()
    run = task.run if task else None
    transport = partial(original, *args, **kwargs)
    if run and not run.mode.is_live:
        failure = (catalogue.recorded(run, server, "connect") or Outcome()).error
        transport = partial(_open_on_demand, run, server, transport, has_id, is_process, failure)
    async with AsyncExitStack() as stack:
        opened = await ASYNC.call(lambda: stack.enter_async_context(_Unrecorded(transport())))
        if run:
            catalogue.note(run, server, "connect", Outcome(error=opened.error))
        streams = opened.unwrap()
        _servers[id(streams[1])] = server
        stack.callback(_servers.pop, id(streams[1]))
        yield streams


class _Unrecorded:
    """Enters and leaves a context manager outside the run, so its tasks are outside it too."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    async def __aenter__(self) -> Any:
        with unrecorded():
            return await self._manager.__aenter__()

    async def __aexit__(self, *problem: object) -> Any:
        with unrecorded():
            return await self._manager.__aexit__(*problem)


@asynccontextmanager
async def _open_on_demand(
    run: RunContext,
    server: str,
    transport: Callable[[], Any],
    has_id: bool,
    is_process: bool,
    failure: BaseException | None,
) -> AsyncIterator[Any]:
    """Yields streams like the transport's own. The first message opens the real transport."""
    if failure:
        raise failure
    anyio = import_module("anyio")
    to_client, read = anyio.create_memory_object_stream(0)
    write, from_client = anyio.create_memory_object_stream(0)
    is_open = False

    async def forward(source: Any, target: Any) -> None:
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async with target:
                async for message in source:
                    await target.send(message)

    async def relay() -> None:
        nonlocal is_open
        first = await anext(from_client, None)
        if first is None:
            return
        # A client may keep its connection for a later run, which then decides.
        if not run.control.is_closed:
            catalogue.require_live_server(run, server, "a request")
            if is_process:
                withhold_unless_fenced(run, f"the MCP server {server}")
        async with transport() as streams, anyio.create_task_group() as pumps:
            is_open = True
            pumps.start_soon(forward, streams[0], to_client)
            await streams[1].send(first)
            await forward(from_client, streams[1])
            pumps.cancel_scope.cancel()

    async with to_client, read, write, from_client, anyio.create_task_group() as tasks:
        tasks.start_soon(relay)
        yield (read, write, lambda: None) if has_id else (read, write)
        # An open transport shuts itself down, which stops the server cleanly.
        write.close()
        if not is_open:
            tasks.cancel_scope.cancel()
