"""Hooks aiohttp, which the async calls of the Gemini SDK and of LiteLLM use.

The hook adds an innermost client middleware to each request. The middleware sees every redirect and
retry, and leaves cookies, history and `raise_for_status` to aiohttp, in a replay too.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from runback.capture.http.client_api import (
    Body,
    Exchange,
    Failure,
    Head,
    HttpRequest,
    LiveResponse,
    decode_headers,
    encode_headers,
    failure_text,
    is_chunked,
    is_in_run,
    patch,
    register,
    scrub_headers,
    scrub_text,
    scrub_url,
)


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
        self.url_class = import_module("yarl").URL
        self.multidict = import_module("multidict")
        self.reader_class = type("StreamReader", (_Reader, library.StreamReader), {})
        # The parser that is written in C has its own spelling of well-known header names.
        self._spellings = {}
        if library.http_parser.HttpResponseParser.__module__.endswith("._http_parser"):
            for name in vars(library.hdrs).values():
                if isinstance(name, self.multidict.istr):
                    self._spellings[name.lower()] = name

    async def request(
        self, original: Callable[..., Any], session: Any, *args: Any, **options: Any
    ) -> Any:
        def option(name: str) -> Any:
            return getattr(session, f"_{name}") if options.get(name) is None else options[name]

        if is_in_run():
            own = partial(self._middleware, option("auto_decompress"), option("read_bufsize"))
            options["middlewares"] = (*(option("middlewares") or ()), own)
        return await original(session, *args, **options)

    async def _middleware(
        self, decompresses: bool, buffer_size: int, request: Any, send: Callable[..., Any]
    ) -> Any:
        return await _Exchange(self, request, send, decompresses, buffer_size).run_async()

    def headers(self, pairs: Any) -> Any:
        return self.multidict.CIMultiDictProxy(self.multidict.CIMultiDict(map(tuple, pairs)))

    def set_head(self, response: Any, head: Head) -> None:
        major, _, minor = head.version.removeprefix("HTTP/").partition(".")
        response.version = self.library.HttpVersion(int(major), int(minor or 0))
        response.status = head.status
        response.reason = head.reason
        response._raw_headers = tuple(encode_headers(head.headers))
        response._headers = self.headers(
            (self._spellings.get(name.lower(), name), value.decode(errors="surrogateescape"))
            for (name, _), (_, value) in zip(head.headers, response._raw_headers, strict=True)
        )
        response._raw_cookie_headers = tuple(response._headers.getall("set-cookie", ())) or None

    def register_types(self) -> None:
        """Lets the codec store the requests, responses and connections that errors hold."""
        library = self.library
        register(
            self.url_class,
            encode=lambda url: scrub_url(str(url)),
            decode=partial(self.url_class, encoded=True),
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
        register(library.client_reqrep.ConnectionKey, encode=_pack_key, decode=self._unpack_key)
        message = library.http_parser.RawResponseMessage
        register(message, encode=lambda head: scrub_text(str(head)), decode=str)

    def _unpack_key(self, packed: list[Any]) -> Any:
        cls = self.library.client_reqrep.ConnectionKey
        missing = len(cls._fields) - len(packed)
        return cls(*packed, *[None] * missing)

    def _unpack_response(self, packed: dict[str, Any]) -> Any:
        info = packed["request"]
        response = object.__new__(self.library.ClientResponse)
        vars(response).update(
            _cache={}, _traces=[], _loop=None, _request_info=info, _body=packed["body"]
        )
        response.method, response._url, response._real_url = info.method, info.url, info.real_url
        self.set_head(response, Head(*packed["head"]))
        return response


def _scrubbed(headers: Any) -> list[list[str]]:
    return [list(pair) for pair in scrub_headers(headers)]


def _pack_key(key: Any) -> list[Any]:
    # A TLS context is stored as the text that an error's message shows of it.
    tls = key.ssl if isinstance(key.ssl, bool) else str(key.ssl)
    return [*key[:3], tls, key.proxy]


def _pack_response(response: Any) -> dict[str, Any]:
    head = _head_of(response)
    return {
        "head": [head.status, _scrubbed(head.headers), head.reason, head.version],
        "request": response.request_info,
        "body": response._body,
    }


def _head_of(response: Any, *, is_decoded: bool = False) -> Head:
    headers = decode_headers(response.raw_headers)
    version = "HTTP/{}.{}".format(*response.version)
    return Head(response.status, headers, response.reason or "", version, is_decoded)


class _Exchange(Exchange):
    def __init__(
        self,
        adapter: _Adapter,
        request: Any,
        send: Callable[..., Any],
        decompresses: bool,
        buffer_size: int,
    ) -> None:
        super().__init__(request, send)
        # A WebSocket is no step.
        self.can_be_step = "upgrade" not in request.headers
        # aiohttp decompresses below the middleware, so a `Body` reaches the agent as it is.
        self.decodes_body = not decompresses
        self._adapter = adapter
        self._buffer_size = buffer_size
        self._response: Any = None
        self._connection: _Connection | None = None

    async def run_async(self) -> Any:
        try:
            return await super().run_async()
        except BaseException:
            if self._response is not None:
                self._response.close()
            raise

    async def read_request(self) -> HttpRequest:
        request = self.request
        headers = [(str(name), value) for name, value in request.headers.items()]
        return HttpRequest(request.method, str(request.url), headers, await self._read_body())

    async def _read_body(self) -> bytes:
        payload = self.request.body
        bytes_payload = self._adapter.library.BytesPayload
        if isinstance(payload, bytes):
            return payload
        if isinstance(payload, bytes_payload):
            return bytes(await payload.as_bytes())
        body = bytearray()

        async def write(chunk: bytes, **_: Any) -> None:
            body.extend(chunk)

        await payload.write(SimpleNamespace(write=write))
        await payload.close()
        # A file or a generator can be read only once, so its bytes take its place.
        self.request._body = bytes_payload(body, content_type=payload.content_type)
        return bytes(body)

    async def build_request(self, request: HttpRequest) -> Any:
        outgoing = self.request
        if request is not self.original:
            outgoing.url = self._adapter.url_class(request.url, encoded=True)
            if request.headers is not self.original.headers:
                outgoing.headers.clear()
                outgoing.headers.extend([("Host", outgoing.url.authority), *request.headers])
            await outgoing.update_body(request.body)
        return outgoing

    async def send_in_step(self, request: Any) -> Any:
        # With the timer entered again here, a total timeout becomes the step's error. Otherwise it
        # would reach the step as a cancellation.
        with request._timer:
            self._response = await super().send_in_step(request)
        return self._response

    def read_response(self, response: Any) -> LiveResponse:
        self._connection = _Connection(response.content)
        return LiveResponse(_head_of(response, is_decoded=not self.decodes_body), self._connection)

    def build_response(self, head: Head, body: Body, live: Any) -> Any:
        if live is None:
            self._response = self._connection = None
        response = self._new_response(head) if live is None else live
        reader = self._adapter.reader_class(
            _NoFlowControl(), self._buffer_size, loop=self.request.loop
        )
        reader.read_from(_Source(self, body, self._connection), is_chunked=is_chunked(head))
        response.content = reader
        return response

    def error_for(self, failure: Failure) -> Any:
        library = self._adapter.library
        if failure == "cut_off":
            return library.ClientPayloadError(failure_text(failure))
        error = super().error_for(failure)
        if failure == "refused":
            return library.ClientConnectorError(self.request.connection_key, error)
        return error

    def _new_response(self, head: Head) -> Any:
        request = self.request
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
            options["stream_writer"] = SimpleNamespace(output_size=len(self.original.body))
        response = request.response_class(request.method, request.original_url, **options)
        self._adapter.set_head(response, head)
        return response


class _Connection:
    """Iterates over the chunks of a live response."""

    def __init__(self, content: Any) -> None:
        self.content = content
        self.undelivered = b""
        """The chunk that the latest read took. If that read is cancelled, the next one gets it."""

    def __aiter__(self) -> _Connection:
        return self

    async def __anext__(self) -> bytes:
        while not self.content.at_eof():
            chunk: bytes = (await self.content.readchunk())[0]
            if chunk:
                self.undelivered = chunk
                return chunk
        raise StopAsyncIteration


class _Source:
    """Gives a `_Reader` the step's chunks. `connection` is None for a recorded response."""

    def __init__(self, exchange: Exchange, body: Body, connection: _Connection | None) -> None:
        self._exchange = exchange
        self._body = body
        self._connection = connection
        self._is_reading = False
        self._was_cancelled = False

    async def next_chunk(self) -> bytes | None:
        if self._was_cancelled:
            return await self._read_after_cancellation()
        self._is_reading = True
        if self._connection:
            self._connection.undelivered = b""
        try:
            return await self._body.chunk()
        except BaseException as cause:
            self._was_cancelled = not isinstance(cause, Exception)
            raise
        finally:
            self._is_reading = False

    async def _read_after_cancellation(self) -> bytes | None:
        """aiohttp lets an agent cancel a read and try again, but the step has ended by then."""
        connection = self._connection
        reason = "the agent kept reading a response after a read of it had been cancelled"
        self._exchange.report_gap(reason, can_continue=connection is not None)
        assert connection
        chunk, connection.undelivered = connection.undelivered, b""
        return chunk or await connection.content.readany() or None

    def close(self, error: BaseException) -> None:
        """Ends the step. If a read is in progress, that read ends it, with this error."""
        if self._connection and not self._connection.content.is_eof():
            self._connection.content.set_exception(error)
        if not self._is_reading:
            self._body.abandon()


class _NoFlowControl:
    """Takes the place of the protocol behind a reader that has no connection to pause."""

    def pause_reading(self, **_: Any) -> None:
        pass

    resume_reading = pause_reading


class _Reader:
    """A mixin for aiohttp's `StreamReader`, which fetches data where that would wait for it."""

    @property
    def _base(self) -> Any:
        return super()

    def read_from(self, source: _Source, *, is_chunked: bool) -> None:
        self._source = source
        self._is_chunked = is_chunked

    async def _wait(self, func_name: str) -> None:
        base = self._base
        try:
            chunk = await self._source.next_chunk()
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
        """aiohttp calls this when the response is closed."""
        self._base.set_exception(error, *cause)
        self._source.close(error)
