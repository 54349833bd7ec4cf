"""Hooks httpx and httpx2, on which the OpenAI, Anthropic and Gemini SDKs are built.

The hook is the clients' private `_send_single_request`. It sees every transport, each redirect and
each retry. A public transport would miss clients that bring their own, and a patched `send` changes
how the OpenAI SDK buffers.
"""

from __future__ import annotations

import datetime as dt
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import lru_cache, partial
from types import FrameType
from typing import Any

from runback.capture.http.client_api import (
    Body,
    Exchange,
    Failure,
    Head,
    HttpRequest,
    LiveResponse,
    as_text,
    decode_headers,
    encode_headers,
    failure_text,
    patch,
    register,
    scrub_headers,
    scrub_url,
    skips_in_process_requests,
)

_HOOK = "_send_single_request"
_IN_PROCESS_TRANSPORTS = ("ASGITransport", "WSGITransport", "_TestClientTransport")
_FRAMING_HEADERS = ("content-length", "transfer-encoding")
_hooked: set[type] = set()


def hook(library: Any) -> None:
    # httpx2 can also be imported as httpx, and must still be hooked only once.
    if library.Client in _hooked:
        return
    _hooked.add(library.Client)
    # httpx checks that a response's stream is of its own class.
    sync_body: Any = type("RecordedStream", (_Body, library.SyncByteStream), {})
    async_body: Any = type("RecordedStream", (_Body, library.AsyncByteStream), {})

    def send(original: Callable[..., Any], client: Any, request: Any) -> Any:
        transport: type = type(client._transport_for_url(request.url))
        if _is_in_process(transport) and skips_in_process_requests():
            return original(client, request)
        exchange = _Exchange(request, partial(original, client))
        exchange.library, exchange.client, exchange.body_class = library, client, sync_body
        return exchange.run()

    async def send_async(original: Callable[..., Any], client: Any, request: Any) -> Any:
        transport: type = type(client._transport_for_url(request.url))
        if _is_in_process(transport) and skips_in_process_requests():
            return await original(client, request)
        exchange = _AsyncExchange(request, partial(original, client))
        exchange.library, exchange.client, exchange.body_class = library, client, async_body
        return await exchange.run_async()

    patch(library.Client, _HOOK, send)
    patch(library.AsyncClient, _HOOK, send_async)
    _register_types(library)


@lru_cache(maxsize=64)
def _is_in_process(transport: type) -> bool:
    """Whether this class of transport only calls an app in this process."""
    return any(cls.__name__ in _IN_PROCESS_TRANSPORTS for cls in transport.__mro__)


class _Body(Body):
    live_stream: Any = None

    @property
    def elapsed(self) -> Any:
        """httpx2 looks here for `Response.elapsed`."""
        return getattr(self.live_stream, "elapsed", None)


class _Exchange(Exchange):
    can_read_ahead = True
    library: Any
    client: Any

    def read_request(self) -> Any:
        request = self.request
        headers = decode_headers(request.headers.raw)
        return HttpRequest(request.method, str(request.url), headers, request.read())

    def build_request(self, request: HttpRequest) -> Any:
        if request is self.original:
            return self.request
        headers = [pair for pair in request.headers if pair[0].lower() not in _FRAMING_HEADERS]
        return self.library.Request(
            request.method,
            request.url,
            headers=encode_headers(headers),
            content=request.body,
            extensions=self.request.extensions,
        )

    def read_response(self, response: Any) -> LiveResponse:
        chunks = [response.content] if response.is_closed else response.stream
        return LiveResponse(_head_of(response), chunks, response.stream.close)

    def build_response(self, head: Head, body: Any, live: Any) -> Any:
        if live is not None:
            body.live_stream = live.stream
            live.stream = body
            return live
        extensions = {"http_version": head.version.encode()}
        if head.reason:
            extensions["reason_phrase"] = head.reason.encode()
        response = self.library.Response(
            head.status,
            headers=encode_headers(head.headers),
            stream=body,
            request=self.request,
            extensions=extensions,
            default_encoding=self.client._default_encoding,
        )
        response.elapsed = dt.timedelta()
        self.client.cookies.extract_cookies(response)
        return response

    def is_streaming(self) -> bool:
        """Finds the `stream` argument of `Client.send`, which is not passed down to the hook."""
        # The frames that are skipped are this method, `run` and the hook.
        frame: FrameType | None = sys._getframe(3)
        for _ in range(6):
            if frame is None:
                break
            if frame.f_code.co_name == "send" and "follow_redirects" in frame.f_code.co_varnames:
                return bool(frame.f_locals.get("stream", True))
            frame = frame.f_back
        return True

    def is_complete(self, head: Head, live: Any) -> bool:
        return live is not None and live.is_closed

    def error_for(self, failure: Failure) -> Any:
        errors = {
            "refused": self.library.ConnectError,
            "timeout": self.library.ReadTimeout,
            "cut_off": self.library.RemoteProtocolError,
        }
        return errors[failure](failure_text(failure))

    def prepare_error(self, error: Any) -> None:
        if isinstance(error, self.library.RequestError):
            error.request = self.request


class _AsyncExchange(_Exchange):
    async def read_request(self) -> Any:
        await self.request.aread()
        return super().read_request()

    def read_response(self, response: Any) -> LiveResponse:
        chunks = _one_chunk(response.content) if response.is_closed else response.stream
        return LiveResponse(_head_of(response), chunks, response.stream.aclose)


async def _one_chunk(content: bytes) -> AsyncIterator[bytes]:
    yield content


def _head_of(response: Any) -> Head:
    return Head(
        response.status_code,
        decode_headers(response.headers.raw),
        response.reason_phrase,
        response.http_version,
        # A transport may have read and decoded the body already, as a mock does.
        is_decoded=response.is_closed,
    )


def _register_types(library: Any) -> None:
    """Lets the codec store requests and responses, which the errors of the SDKs hold."""

    def pack_response(response: Any) -> dict[str, Any]:
        packed = {"status_code": response.status_code, "request": response._request}
        headers = scrub_headers(decode_headers(response.headers.raw))
        packed["headers"] = [
            [name, value] for name, value in headers if name.lower() != "content-encoding"
        ]
        with suppress(library.ResponseNotRead):
            packed["content"] = as_text(response.content)
        return packed

    def unpack_response(packed: dict[str, Any]) -> Any:
        return library.Response(**{**packed, "headers": encode_headers(packed["headers"])})

    register(
        library.Request,
        encode=lambda request: [request.method, scrub_url(str(request.url))],
        decode=lambda packed: library.Request(*packed),
    )
    register(library.Response, encode=pack_response, decode=unpack_response)
    register(library.URL, encode=lambda url: scrub_url(str(url)), decode=library.URL)
