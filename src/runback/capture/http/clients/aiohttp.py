"""Hooks aiohttp, which async calls of the Gemini SDK and of LiteLLM go through.

The hook adds an innermost client middleware to each request. That sees every redirect and retry,
and leaves cookies, history and `raise_for_status` to aiohttp in a replay too.
"""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from runback.capture.http import wire
from runback.capture.http.bodies import Body, is_chunked, is_empty
from runback.capture.http.exchange import open_response, task_for_request
from runback.capture.http.wire import Head, HttpRequest
from runback.capture.links import link_header
from runback.core.codec import register
from runback.core.credentials import scrub_text, scrub_url
from runback.core.log.diagnostics import Gap
from runback.runtime.base.concurrency import ASYNC
from runback.runtime.base.context import unrecorded
from runback.runtime.base.patching import patch
from runback.runtime.pipeline.streams import StepStream
from runback.runtime.state.task import TaskContext, current_task


def hook(library: Any) -> None:
    if "middlewares" not in inspect.signature(library.ClientSession._request).parameters:
        raise LookupError("it has no client middlewares, which came with aiohttp 3.12")
    if not hasattr(library.StreamReader, "_wait"):
        raise LookupError("StreamReader._wait is gone")
    adapter = _Adapter(library)
    adapter.register_types()
    patch(library.ClientSession, "_request", adapter.request)


class _Adapter:
    def __init__(self, library: Any) -> None:
        self.library = library
        self.url = import_module("yarl").URL
        self.multidict = import_module("multidict")
        self.reader = type("StreamReader", (_Reader, library.StreamReader), {})
        # The parser that is written in C spells well-known header names its own way.
        is_native = library.http_parser.HttpResponseParser.__module__.endswith("._http_parser")
        known = vars(library.hdrs).values() if is_native else ()
        self._spellings = {n.lower(): n for n in known if isinstance(n, self.multidict.istr)}

    async def request(self, send: Callable[..., Any], session: Any, *args: Any, **rest: Any) -> Any:
        if current_task():

            def option(name: str) -> Any:
                return getattr(session, f"_{name}") if rest.get(name) is None else rest[name]

            take = partial(self._take, option("auto_decompress"), option("read_bufsize"))
            rest["middlewares"] = (*(option("middlewares") or ()), take)
        return await send(session, *args, **rest)

    async def _take(self, decodes: bool, limit: int, request: Any, send: Callable[..., Any]) -> Any:
        task = task_for_request(
            request.method, str(request.url), str(request.headers.get("user-agent"))
        )
        if task is None:
            with unrecorded():
                return await send(request)
        if "upgrade" in request.headers:
            # A WebSocket is no step. It stays in the run's scope, where the guard sees it.
            return await send(request)
        return await _Exchange(self, task, request, send, decodes).run(limit)

    def headers(self, pairs: Any) -> Any:
        return self.multidict.CIMultiDictProxy(self.multidict.CIMultiDict(map(tuple, pairs)))

    def apply(self, response: Any, head: Head) -> None:
        major, _, minor = head.version.removeprefix("HTTP/").partition(".")
        response.version = self.library.HttpVersion(int(major), int(minor or 0))
        response.status, response.reason = head.status, head.reason
        response._raw_headers = tuple(
            (name.encode("latin-1"), value.encode("latin-1")) for name, value in head.headers
        )
        response._headers = self.headers(
            (self._spellings.get(name.lower(), name), value.decode(errors="surrogateescape"))
            for (name, _), (_, value) in zip(head.headers, response._raw_headers, strict=True)
        )
        response._raw_cookie_headers = tuple(response._headers.getall("set-cookie", ())) or None

    def register_types(self) -> None:
        """Errors hold the request, the response or the connection, and handlers read them."""
        library = self.library
        register(
            self.url,
            encode=lambda url: scrub_url(str(url)),
            decode=partial(self.url, encoded=True),
        )
        register(
            self.multidict.CIMultiDictProxy,
            encode=lambda headers: _scrubbed((str(name), text) for name, text in headers.items()),
            decode=self.headers,
        )
        register(
            library.RequestInfo,
            encode=lambda info: [info.url, info.method, self.headers(()), info.real_url],
            decode=lambda packed: library.RequestInfo(*packed),
        )
        register(library.ClientResponse, encode=_pack_response, decode=self._unpack_response)
        key = library.client_reqrep.ConnectionKey
        register(
            key,
            # The TLS context is kept as the text that an error's message shows of it.
            encode=lambda k: [*k[:3], k.ssl if isinstance(k.ssl, bool) else str(k.ssl), k.proxy],
            decode=lambda packed: key(*packed, *[None] * (len(key._fields) - len(packed))),
        )
        message = library.http_parser.RawResponseMessage
        register(message, encode=lambda head: scrub_text(str(head)), decode=str)

    def _unpack_response(self, packed: dict[str, Any]) -> Any:
        response, info = object.__new__(self.library.ClientResponse), packed["request"]
        vars(response).update(
            _cache={}, _traces=[], _loop=None, _request_info=info, _body=packed["body"]
        )
        response.method, response._url, response._real_url = info.method, info.url, info.real_url
        self.apply(response, Head(*packed["head"]))
        return response


def _scrubbed(headers: Any) -> list[list[str]]:
    return [list(pair) for pair in wire.scrub_headers(headers)]


def _pack_response(response: Any) -> dict[str, Any]:
    head = _head(response)
    return {
        "head": [head.status, _scrubbed(head.headers), head.reason, head.version],
        "request": response.request_info,
        "body": response._body,
    }


def _head(response: Any, is_decoded: bool = False) -> Head:
    headers = [
        (key.decode("latin-1"), text.decode("latin-1")) for key, text in response.raw_headers
    ]
    version = "HTTP/{}.{}".format(*response.version)
    return Head(response.status, headers, response.reason or "", version, is_decoded)


class _Exchange:
    def __init__(
        self,
        adapter: _Adapter,
        task: TaskContext,
        request: Any,
        send: Callable[..., Any],
        decodes: bool,
    ) -> None:
        self._adapter, self._task, self._decodes = adapter, task, decodes
        self._request, self._send = request, send
        self._response: Any = None
        self._live_content: Any = None
        self._is_reading = self._was_cancelled = False
        self._on_its_way = b""
        """What the latest read took from the connection. If it was cancelled, the next gets it."""

    async def run(self, limit: int) -> Any:
        request = self._request
        headers = [(str(name), value) for name, value in request.headers.items()]
        self._asked = HttpRequest(
            request.method, str(request.url), headers, await self._read_body()
        )
        flow = open_response(self._task, self._asked, self._live, ASYNC, is_streaming=True)
        try:
            head = (await flow.next()).unwrap()
        except BaseException:
            if self._response is not None:
                self._response.close()
            raise
        if flow.replayed:
            self._response = self._live_content = None
        self._body = Body(flow, head, as_sent=not self._decodes)
        if is_empty(request.method, head):
            await self._body.prefetch()
        response = self._response or self._rebuild(head)
        response.content = self._adapter.reader(_Unconnected(), limit, loop=request.loop)
        response.content.read_from(self, is_chunked=is_chunked(head))
        return response

    async def next_chunk(self) -> bytes | None:
        if self._was_cancelled:
            # aiohttp lets an agent cancel a read and try again, but the step has ended by then.
            gap = Gap(None, None, "a response was read on after a read of it had been cancelled")
            if self._live_content is None:
                self._task.run.control.refuse(gap)
            self._task.run.recorder.note_gap(gap)
            chunk, self._on_its_way = self._on_its_way, b""
            return chunk or await self._live_content.readany() or None
        self._is_reading, self._on_its_way = True, b""
        try:
            return await self._body.chunk()
        except BaseException as cause:
            self._was_cancelled = not isinstance(cause, Exception)
            raise
        finally:
            self._is_reading = False

    def drop(self, error: BaseException) -> None:
        """The response was closed. A read that is under way ends the step, with this error."""
        if self._live_content is not None and not self._live_content.is_eof():
            self._live_content.set_exception(error)
        if not self._is_reading and isinstance(self._body.flow, StepStream):
            self._body.flow.abandon()

    async def _read_body(self) -> bytes:
        """A file or a generator can be read only once, so its bytes take its place."""
        payload, as_bytes = self._request.body, self._adapter.library.BytesPayload
        if isinstance(payload, bytes):
            return payload
        if isinstance(payload, as_bytes):
            return bytes(await payload.as_bytes())
        body = bytearray()

        async def write(chunk: bytes, **_: Any) -> None:
            body.extend(chunk)

        await payload.write(SimpleNamespace(write=write))
        await payload.close()
        self._request._body = as_bytes(body, content_type=payload.content_type)
        return bytes(body)

    async def _live(self, asked: HttpRequest) -> AsyncIterator[Any]:
        request = self._request
        if asked is not self._asked:
            request.url = self._adapter.url(asked.url, encoded=True)
            if asked.headers is not self._asked.headers:
                request.headers.clear()
                request.headers.extend([("Host", request.url.authority), *asked.headers])
            await request.update_body(asked.body)
        # Entered again here, the total timeout is the step's answer instead of its cancellation.
        with request._timer, link_header(request.headers, asked.url):
            self._response = await self._send(request)
        content = self._live_content = self._response.content
        yield _head(self._response, self._decodes)
        while not content.at_eof():
            chunk, _ = await content.readchunk()
            if chunk:
                self._on_its_way = chunk
                yield chunk

    def _rebuild(self, head: Head) -> Any:
        request = self._request
        options = {
            "writer": None,
            "continue100": None,
            "timer": None,
            "traces": request._traces,
            "request_info": request.request_info,
            "loop": request.loop,
            "session": request.session,
        }
        if "stream_writer" in self._adapter.library.ClientResponse.__init__.__code__.co_varnames:
            options["stream_writer"] = SimpleNamespace(output_size=len(self._asked.body))
        response = request.response_class(request.method, request.original_url, **options)
        self._adapter.apply(response, head)
        return response


class _Unconnected:
    """Stands for the protocol behind a reader that needs no flow control."""

    def pause_reading(self, **_: Any) -> None:
        pass

    resume_reading = pause_reading


class _Reader:
    """Mixed into aiohttp's `StreamReader`: where that would wait for data, this fetches it."""

    @property
    def _base(self) -> Any:
        return super()

    def read_from(self, exchange: _Exchange, *, is_chunked: bool) -> None:
        self._exchange, self._is_chunked = exchange, is_chunked

    async def _wait(self, func_name: str) -> None:
        base = self._base
        try:
            chunk = await self._exchange.next_chunk()
        except Exception as error:
            base.set_exception(error)
            raise
        if chunk is None:
            base.feed_eof()
        elif self._is_chunked:
            base.begin_http_chunk_receiving()
            base.feed_data(chunk)
            base.end_http_chunk_receiving()
        else:
            base.feed_data(chunk)

    async def wait_eof(self) -> None:
        while not self._base.is_eof():
            await self._wait("wait_eof")

    def set_exception(self, error: BaseException, *cause: BaseException) -> None:
        self._base.set_exception(error, *cause)
        self._exchange.drop(error)
