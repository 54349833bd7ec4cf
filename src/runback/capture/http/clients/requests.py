"""Hooks requests at `HTTPAdapter.send`, which is below redirects, cookies and authentication.

The agent reads from an ordinary urllib3 response on top of an ordinary `http.client` response. Only
the socket under them is replaced, so `raw`, decoding and chunking behave as they always do.

An adapter with `max_retries` may send a request several times within one `send`. Its requests are
left to the hook on urllib3, where each attempt is a step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from runback.capture.http.client_api import (
    Body,
    Exchange,
    Failure,
    Head,
    HttpRequest,
    LiveResponse,
    as_text,
    failure_text,
    header_text,
    patch,
    read_body,
    records_low_level_requests,
    register,
    scrub_headers,
    scrub_url,
)
from runback.capture.http.socket_files import response_from

_CHUNK_BYTES = 1 << 16


def hook(library: Any) -> None:
    urllib3 = import_module("urllib3")

    def send(
        original: Callable[..., Any], adapter: Any, request: Any, *args: Any, **options: Any
    ) -> Any:
        if _may_retry(adapter) and records_low_level_requests():
            return original(adapter, request, *args, **options)
        exchange = _Exchange(request, lambda sent: original(adapter, sent, *args, **options))
        exchange.library, exchange.urllib3, exchange.adapter = library, urllib3, adapter
        exchange.stream_option = bool(args[0] if args else options.get("stream"))
        return exchange.run()

    _register_types(library)
    patch(library.adapters.HTTPAdapter, "send", send)


def _may_retry(adapter: Any) -> bool:
    retries = getattr(adapter, "max_retries", 0)
    return getattr(retries, "total", retries) not in (0, False)


class _Exchange(Exchange):
    library: Any
    urllib3: Any
    adapter: Any
    stream_option: bool

    def read_request(self) -> HttpRequest:
        request = self.request
        headers = [
            (header_text(name), header_text(value)) for name, value in request.headers.items()
        ]
        return HttpRequest(request.method, request.url, headers, read_body(request.body))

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

    def error_for(self, failure: Failure) -> Any:
        errors = {
            "refused": self.library.ConnectionError,
            "timeout": self.library.ReadTimeout,
            # requests turns this into its own error when it reads the body.
            "cut_off": self.urllib3.exceptions.ProtocolError,
        }
        return errors[failure](failure_text(failure))

    def prepare_error(self, error: Any) -> None:
        if isinstance(error, self.library.RequestException):
            error.request = self.request

    def _urllib3_response(self, head: Head, body: Body) -> Any:
        inner = response_from(head, body, self.original.method)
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


def _chunks_of(raw: Any) -> Iterator[bytes]:
    if raw.chunked or not hasattr(raw, "read1"):
        yield from raw.stream(_CHUNK_BYTES, decode_content=False)
    else:
        while chunk := raw.read1(_CHUNK_BYTES, decode_content=False):
            yield chunk


def _register_types(library: Any) -> None:
    """Lets the codec store the requests and responses that errors hold."""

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
        response._content = False if content is False else read_body(content)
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
