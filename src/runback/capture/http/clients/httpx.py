"""Hooks httpx and httpx2, on which the OpenAI, Anthropic and Gemini SDKs are built.

The hook is the clients' private `_send_single_request`. It sees every transport, each redirect and
each retry. A public transport would miss clients that bring their own, and a patched `send` changes
how the OpenAI SDK buffers.
"""

from __future__ import annotations

import datetime as dt
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from runback.capture import details
from runback.capture.http import wire
from runback.capture.http.bodies import Body
from runback.capture.http.exchange import open_response, task_for_request
from runback.capture.http.wire import Head, HttpRequest
from runback.capture.links import link_header
from runback.core.codec import register
from runback.core.credentials import scrub_url
from runback.core.outcome import Outcome
from runback.runtime.base.concurrency import ASYNC, SYNC, Concurrency, run_sync
from runback.runtime.base.context import unrecorded
from runback.runtime.base.patching import patch
from runback.runtime.state.task import TaskContext, current_task

_HOOK = "_send_single_request"
_IN_PROCESS = ("ASGITransport", "WSGITransport", "_TestClientTransport")
_hooked: set[type] = set()


def hook(library: Any) -> None:
    # httpx2 can stand in for httpx, and must still be hooked only once.
    if library.Client in _hooked:
        return
    _hooked.add(library.Client)
    adapter = _Adapter(library)
    patch(library.Client, _HOOK, adapter.send)
    patch(library.AsyncClient, _HOOK, adapter.send_async)
    _register_types(library)


def _is_streamed() -> bool:
    """Whether the caller of `send` reads the body itself. If not, it is stored in one commit."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(6):
        if frame is None:
            break
        if frame.f_code.co_name == "send" and "follow_redirects" in frame.f_code.co_varnames:
            return bool(frame.f_locals.get("stream", True))
        frame = frame.f_back
    return True


def _is_in_process(client: Any, request: Any) -> bool:
    """Whether the request only calls an app in this process. The app's own calls are the steps."""
    classes = type(client._transport_for_url(request.url)).__mro__
    if not any(cls.__name__ in _IN_PROCESS for cls in classes):
        return False
    task = current_task()
    return task is None or details.are_recorded(task.run)


def _headers(message: Any) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), text.decode("latin-1")) for name, text in message.headers.raw]


def _raw(headers: wire.Headers) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), text.encode("latin-1")) for name, text in headers]


class _Adapter:
    def __init__(self, library: Any) -> None:
        self.library = library
        self.streams = {
            SYNC: type("RecordedStream", (_SyncBody, library.SyncByteStream), {}),
            ASYNC: type("RecordedStream", (_AsyncBody, library.AsyncByteStream), {}),
        }

    def send(self, send: Callable[..., Any], client: Any, request: Any) -> Any:
        if _is_in_process(client, request):
            return send(client, request)
        task = task_for_request(
            request.method, str(request.url), str(request.headers.get("user-agent"))
        )
        if task is None:
            with unrecorded():
                return send(client, request)
        request.read()
        exchange = _Exchange(self, client, request, partial(send, client), SYNC)
        return run_sync(exchange.run(task, _is_streamed())).unwrap()

    async def send_async(self, send: Callable[..., Any], client: Any, request: Any) -> Any:
        if _is_in_process(client, request):
            return await send(client, request)
        task = task_for_request(
            request.method, str(request.url), str(request.headers.get("user-agent"))
        )
        if task is None:
            with unrecorded():
                return await send(client, request)
        is_streamed = _is_streamed()
        await request.aread()
        exchange = _Exchange(self, client, request, partial(send, client), ASYNC)
        return (await exchange.run(task, is_streamed)).unwrap()


class _Exchange:
    def __init__(
        self,
        adapter: _Adapter,
        client: Any,
        request: Any,
        send: Callable[..., Any],
        io: Concurrency,
    ) -> None:
        self._adapter, self._client, self._request = adapter, client, request
        self._send, self._io = send, io
        self._asked = HttpRequest(
            request.method, str(request.url), _headers(request), request.content
        )
        self._response: Any = None
        self._stream: Any = None

    async def run(self, task: TaskContext, is_streamed: bool) -> Outcome:
        send = self._live_async if self._io.is_async else self._live
        flow = open_response(
            task, self._asked, send, self._io, is_streaming=is_streamed, can_read_ahead=True
        )
        head, error = await flow.next()
        if error:
            if isinstance(error, self._adapter.library.RequestError):
                error.request = self._request
            return Outcome(error=error)
        if flow.replayed:
            # A live replay has asked today's world, but hands over the recorded answer.
            self._response = self._stream = None
        response = self._response or self._rebuild(head)
        body = self._adapter.streams[self._io](flow, head)
        body.live = self._stream
        if not flow.is_streaming or response.is_closed:
            await body.prefetch()
        response.stream = body
        return Outcome(response)

    def _live(self, asked: HttpRequest) -> Iterator[Any]:
        with link_header((request := self._outgoing(asked)).headers, asked.url):
            parts = self._opened(self._send(request))
        try:
            yield from parts
            if not self._response.is_closed:
                yield from self._stream
        finally:
            self._stream.close()

    async def _live_async(self, asked: HttpRequest) -> AsyncIterator[Any]:
        with link_header((request := self._outgoing(asked)).headers, asked.url):
            parts = self._opened(await self._send(request))
        try:
            for part in parts:
                yield part
            if not self._response.is_closed:
                async for chunk in self._stream:
                    yield chunk
        finally:
            await self._stream.aclose()

    def _outgoing(self, asked: HttpRequest) -> Any:
        if asked is self._asked:
            return self._request
        framing = ("content-length", "transfer-encoding")
        return self._adapter.library.Request(
            asked.method,
            asked.url,
            headers=_raw([pair for pair in asked.headers if pair[0].lower() not in framing]),
            content=asked.body,
            extensions=self._request.extensions,
        )

    def _opened(self, response: Any) -> list[Any]:
        """The head; and the body too, if the transport has read it already, as a mock does."""
        self._response, self._stream = response, response.stream
        line = response.reason_phrase, response.http_version
        head = Head(response.status_code, _headers(response), *line, response.is_closed)
        return [head, response.content] if response.is_closed else [head]

    def _rebuild(self, head: Head) -> Any:
        extensions = {"http_version": head.version.encode()}
        if head.reason:
            extensions["reason_phrase"] = head.reason.encode()
        response = self._adapter.library.Response(
            head.status,
            headers=_raw(head.headers),
            stream=self._adapter.library.SyncByteStream(),
            request=self._request,
            extensions=extensions,
            default_encoding=self._client._default_encoding,
        )
        response.elapsed = dt.timedelta()
        self._client.cookies.extract_cookies(response)
        return response


class _Body(Body):
    live: Any = None

    @property
    def elapsed(self) -> Any:
        """Where httpx2 looks for `Response.elapsed`."""
        return getattr(self.live, "elapsed", None)


class _SyncBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        while (chunk := run_sync(self.chunk())) is not None:
            yield chunk

    def close(self) -> None:
        run_sync(self.flow.close())


class _AsyncBody(_Body):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (chunk := await self.chunk()) is not None:
            yield chunk

    async def aclose(self) -> None:
        await self.flow.close()


def _register_types(library: Any) -> None:
    """Errors of the SDKs hold the request and the response, and handlers read them."""

    def pack_response(response: Any) -> dict[str, Any]:
        packed = {"status_code": response.status_code, "request": response._request}
        headers = wire.scrub_headers(_headers(response))
        packed["headers"] = [
            list(pair) for pair in headers if pair[0].lower() != "content-encoding"
        ]
        with suppress(library.ResponseNotRead):
            packed["content"] = wire.as_text(response.content)
        return packed

    register(
        library.Request,
        encode=lambda request: [request.method, scrub_url(str(request.url))],
        decode=lambda packed: library.Request(*packed),
    )
    register(
        library.Response,
        encode=pack_response,
        decode=lambda packed: library.Response(**{**packed, "headers": _raw(packed["headers"])}),
    )
    register(library.URL, encode=lambda url: scrub_url(str(url)), decode=library.URL)
