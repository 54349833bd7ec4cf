"""Hooks requests at `HTTPAdapter.send`, which is below redirects, cookies and authentication.

The agent reads from an ordinary urllib3 response on top of an ordinary `http.client` response. Only
the socket under them is replaced, so `raw`, decoding and chunking behave as they always do.
"""

from __future__ import annotations

import http.client
import io
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from runback.capture.http.client_api import (
    Body,
    Exchange,
    Head,
    HttpRequest,
    LiveResponse,
    as_text,
    framed,
    is_chunked,
    patch,
    register,
    scrub_headers,
    scrub_url,
)

_CHUNK_BYTES = 1 << 16


def hook(library: Any) -> None:
    urllib3 = import_module("urllib3")

    def send(
        original: Callable[..., Any], adapter: Any, request: Any, *args: Any, **options: Any
    ) -> Any:
        exchange = _Exchange(request, lambda sent: original(adapter, sent, *args, **options))
        exchange.library, exchange.urllib3, exchange.adapter = library, urllib3, adapter
        exchange.stream_option = bool(args[0] if args else options.get("stream"))
        return exchange.run()

    _register_types(library, urllib3)
    patch(library.adapters.HTTPAdapter, "send", send)


class _Exchange(Exchange):
    library: Any
    urllib3: Any
    adapter: Any
    stream_option: bool

    def read_request(self) -> HttpRequest:
        request = self.request
        headers = [(_text(name), _text(value)) for name, value in request.headers.items()]
        return HttpRequest(request.method, request.url, headers, _bytes_of(request.body))

    def build_request(self, request: HttpRequest) -> Any:
        if request is self.original and isinstance(self.request.body, bytes | str | None):
            return self.request
        # A file or a generator has been read by now, so its bytes take its place.
        outgoing = self.request.copy()
        outgoing.url = request.url
        if request.headers is not self.original.headers:
            outgoing.headers = type(outgoing.headers)(request.headers)
        if "content-length" in outgoing.headers:
            outgoing.body = request.body
            outgoing.headers["content-length"] = str(len(request.body))
        else:
            outgoing.body = [request.body]
        return outgoing

    def read_response(self, response: Any) -> LiveResponse:
        raw = response.raw

        def close() -> None:
            raw.close()
            raw.release_conn()

        version = "HTTP/1.0" if raw.version == 10 else "HTTP/1.1"
        head = Head(raw.status, list(raw.headers.items()), raw.reason or "", version)
        return LiveResponse(head, _chunks_of(raw), close)

    def build_response(self, head: Head, body: Body, live: Any) -> Any:
        raw = self._urllib3_response(head, body)
        if live is None:
            return self.adapter.build_response(self.request, raw)
        raw.retries = getattr(live.raw, "retries", None)
        live.raw = raw
        live.request = self.request
        return live

    def is_streaming(self) -> bool:
        return self.stream_option

    def prepare_error(self, error: Any) -> None:
        if isinstance(error, self.library.RequestException):
            error.request = self.request

    def _urllib3_response(self, head: Head, body: Body) -> Any:
        file = io.BufferedReader(_SocketFile(head, body))
        socket: Any = SimpleNamespace(makefile=lambda _: file)
        inner = http.client.HTTPResponse(socket, method=self.original.method)
        inner.begin()
        if inner.length:
            # The step decides where the body ends, since compressing it again changes its length.
            inner.length = None
        raw = self.urllib3.HTTPResponse(
            inner,
            headers=list(head.headers),
            status=head.status,
            version=inner.version,
            reason=head.reason,
            preload_content=False,
            decode_content=False,
            original_response=inner,
            enforce_content_length=False,
            request_method=self.original.method,
            request_url=self.request.path_url,
        )
        if body.encoding:
            raw.length_remaining = None
        return raw


def _text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _bytes_of(body: Any) -> bytes:
    """Reads a request's body, which may be text, bytes, a file or an iterable of chunks."""
    if body is None:
        return b""
    if isinstance(body, str):
        return body.encode()
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body)
    if not hasattr(body, "read"):
        return b"".join(map(_bytes_of, body))
    chunks = []
    while chunk := body.read(_CHUNK_BYTES):
        chunks.append(_bytes_of(chunk))
    return b"".join(chunks)


def _chunks_of(raw: Any) -> Iterator[bytes]:
    if raw.chunked or not hasattr(raw, "read1"):
        yield from raw.stream(_CHUNK_BYTES, decode_content=False)
    else:
        while chunk := raw.read1(_CHUNK_BYTES, decode_content=False):
            yield chunk


class _SocketFile(io.RawIOBase):
    """A response as the bytes that a socket would give."""

    def __init__(self, head: Head, body: Body) -> None:
        version = "HTTP/1.0" if head.version == "HTTP/1.0" else "HTTP/1.1"
        lines = [f"{version} {head.status} {head.reason}", *map(": ".join, head.headers), "", ""]
        self._pending = memoryview("\r\n".join(lines).encode("latin-1", "replace"))
        self._body = body
        self._chunks = iter(body)
        self._is_chunked = is_chunked(head)
        self._has_ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._pending and not self._has_ended:
            self._pending = memoryview(self._next_bytes())
        size = min(len(buffer), len(self._pending))
        buffer[:size] = self._pending[:size]
        self._pending = self._pending[size:]
        return size

    def _next_bytes(self) -> bytes:
        chunk = next(self._chunks, None)
        if chunk is None:
            self._has_ended = True
            return framed(b"") if self._is_chunked else b""
        # An empty chunk must not be framed, since that would mark the end.
        return framed(chunk) if chunk and self._is_chunked else chunk

    def close(self) -> None:
        super().close()
        self._body.close()


def _register_types(library: Any, urllib3: Any) -> None:
    """Lets the codec store the requests, responses and connections that errors hold."""

    def pack_response(response: Any) -> dict[str, Any]:
        # As in requests, False stands for a body that was not read. Asking for it then raises.
        content = False if response._content is False else as_text(response.content or b"")
        return {
            "status_code": response.status_code,
            "reason": response.reason,
            "encoding": response.encoding,
            "url": scrub_url(response.url) if response.url else response.url,
            "headers": dict(scrub_headers(response.headers.items())),
            "request": response.request,
            "history": response.history,
            "content": content,
        }

    def unpack_response(packed: dict[str, Any]) -> Any:
        response = library.Response()
        response.headers.update(packed.pop("headers"))
        content = packed.pop("content")
        response._content = False if content is False else _bytes_of(content)
        response._content_consumed = True
        vars(response).update(packed)
        return response

    def unpack_request(packed: list[str]) -> Any:
        request = library.PreparedRequest()
        request.method, request.url = packed
        request.prepare_headers({})
        return request

    register(library.Response, encode=pack_response, decode=unpack_response)
    register(
        library.PreparedRequest,
        encode=lambda request: [request.method, scrub_url(request.url)],
        decode=unpack_request,
    )
    pools = urllib3.HTTPConnectionPool, urllib3.HTTPSConnectionPool
    for cls in (*pools, *(pool.ConnectionCls for pool in pools)):
        register(cls, encode=lambda peer: [peer.host, peer.port], decode=partial(_construct, cls))


def _construct(cls: type, arguments: list[Any]) -> Any:
    return cls(*arguments)
