"""Hooks requests, at `HTTPAdapter.send`: below redirects, cookies and authentication.

The agent reads from an ordinary urllib3 response over an ordinary `http.client` one. Only the
socket under those is ours, so `raw`, decoding and chunking behave as they always do.
"""

from __future__ import annotations

import http.client
import io
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from runback.capture.http import wire
from runback.capture.http.bodies import Body, framed, is_chunked, is_empty
from runback.capture.http.exchange import open_response, task_for_request
from runback.capture.http.wire import Head, HttpRequest
from runback.capture.links import link_header
from runback.core.codec import register
from runback.core.credentials import scrub_url
from runback.runtime.base.concurrency import SYNC, run_sync
from runback.runtime.base.context import unrecorded
from runback.runtime.base.patching import patch
from runback.runtime.state.task import TaskContext

_CHUNK = 1 << 16


def hook(library: Any) -> None:
    urllib3 = import_module("urllib3")

    def send(original: Callable[..., Any], adapter: Any, request: Any, *a: Any, **k: Any) -> Any:
        task = task_for_request(request.method, request.url, str(request.headers.get("user-agent")))
        if task is None:
            with unrecorded():
                return original(adapter, request, *a, **k)
        exchange = _Exchange(urllib3, adapter, request, lambda r: original(adapter, r, *a, **k))
        try:
            return exchange.run(task, is_streamed=bool(a[0] if a else k.get("stream")))
        except library.RequestException as error:
            error.request = request
            raise

    _register_types(library, urllib3)
    patch(library.adapters.HTTPAdapter, "send", send)


def _text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _bytes_of(body: Any) -> bytes:
    if body is None or isinstance(body, str):
        return (body or "").encode()
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body)
    parts = iter(lambda: body.read(_CHUNK) or None, None) if hasattr(body, "read") else body
    return b"".join(map(_bytes_of, parts))


class _Exchange:
    def __init__(self, urllib3: Any, adapter: Any, request: Any, send: Callable[..., Any]) -> None:
        self._urllib3, self._adapter, self._request, self._send = urllib3, adapter, request, send
        headers = [(_text(name), _text(value)) for name, value in request.headers.items()]
        self._asked = HttpRequest(request.method, request.url, headers, _bytes_of(request.body))
        self._response: Any = None

    def run(self, task: TaskContext, *, is_streamed: bool) -> Any:
        flow = open_response(task, self._asked, self._live, SYNC, is_streaming=is_streamed)
        head = run_sync(flow.next()).unwrap()
        body, response = Body(flow, head), None if flow.replayed else self._response
        if not is_streamed or is_empty(self._asked.method, head):
            run_sync(body.prefetch())
        raw = self._raw(head, body)
        if response is None:
            return self._adapter.build_response(self._request, raw)
        raw.retries = getattr(response.raw, "retries", None)
        response.raw, response.request = raw, self._request
        return response

    def _live(self, asked: HttpRequest) -> Iterator[Any]:
        with link_header((request := self._outgoing(asked)).headers, asked.url):
            self._response = self._send(request)
        raw = self._response.raw
        try:
            version = "HTTP/1.0" if raw.version == 10 else "HTTP/1.1"
            yield Head(raw.status, list(raw.headers.items()), raw.reason or "", version)
            if raw.chunked or not hasattr(raw, "read1"):
                yield from raw.stream(_CHUNK, decode_content=False)
            else:
                while chunk := raw.read1(_CHUNK, decode_content=False):
                    yield chunk
        finally:
            raw.close()
            raw.release_conn()

    def _outgoing(self, asked: HttpRequest) -> Any:
        if asked is self._asked and isinstance(self._request.body, bytes | str | None):
            return self._request
        # A file or a generator has been read, so its bytes take its place.
        request = self._request.copy()
        request.url, request.body = asked.url, [asked.body]
        if asked.headers is not self._asked.headers:
            request.headers = type(request.headers)(asked.headers)
        if "content-length" in request.headers:
            request.body, request.headers["content-length"] = asked.body, str(len(asked.body))
        return request

    def _raw(self, head: Head, body: Body) -> Any:
        socket: Any = SimpleNamespace(makefile=lambda _: io.BufferedReader(_Wire(head, body)))
        inner = http.client.HTTPResponse(socket, method=self._asked.method)
        inner.begin()
        # The step says where the body ends: one that is compressed anew has another length.
        inner.length = inner.length and None
        raw = self._urllib3.HTTPResponse(
            inner,
            headers=list(head.headers),
            status=head.status,
            version=inner.version,
            reason=head.reason,
            preload_content=False,
            decode_content=False,
            original_response=inner,
            enforce_content_length=False,
            request_method=self._asked.method,
            request_url=self._request.path_url,
        )
        if body.encoding:
            raw.length_remaining = None
        return raw


class _Wire(io.RawIOBase):
    """A response as the bytes that a socket would give."""

    def __init__(self, head: Head, body: Body) -> None:
        version = "HTTP/1.0" if head.version == "HTTP/1.0" else "HTTP/1.1"
        lines = [f"{version} {head.status} {head.reason}", *map(": ".join, head.headers), "", ""]
        self._pending = memoryview("\r\n".join(lines).encode("latin-1", "replace"))
        self._body, self._is_chunked, self._has_ended = body, is_chunked(head), False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._pending and not self._has_ended:
            chunk = run_sync(self._body.chunk())
            self._has_ended = chunk is None
            if chunk != b"":
                self._pending = memoryview((framed if self._is_chunked else bytes)(chunk or b""))
        size = min(len(buffer), len(self._pending))
        buffer[:size], self._pending = self._pending[:size], self._pending[size:]
        return size

    def close(self) -> None:
        super().close()
        run_sync(self._body.flow.close())


def _register_types(library: Any, urllib3: Any) -> None:
    """Errors hold the request, the response or the connection, and handlers read them."""

    def pack_response(response: Any) -> dict[str, Any]:
        return {
            **{name: getattr(response, name) for name in ("status_code", "reason", "encoding")},
            "url": response.url and scrub_url(response.url),
            "headers": dict(wire.scrub_headers(response.headers.items())),
            "request": response.request,
            "history": response.history,
            "content": response._content is not False and wire.as_text(response.content or b""),
        }

    def unpack_response(packed: dict[str, Any]) -> Any:
        response = library.Response()
        response.headers.update(packed.pop("headers"))
        # False stands for a body that was not read. Asking for it then raises, as it should.
        content = packed.pop("content")
        response._content = content is not False and _bytes_of(content)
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
        register(cls, encode=lambda peer: [peer.host, peer.port], decode=partial(_made, cls))


def _made(cls: type, arguments: list[Any]) -> Any:
    return cls(*arguments)
