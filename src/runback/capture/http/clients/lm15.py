"""Hooks the transports of lm15, the model client inside DSPy, which speak HTTP on bare sockets."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from runback.capture.http.client_api import (
    Body,
    Exchange,
    Head,
    HttpRequest,
    LiveResponse,
    PlainRequest,
    notice_request_outside_runs,
    patch,
    records_low_level_requests,
)


def hook(module: Any) -> None:
    def stream(original: Callable[..., Any], transport: Any, request: Any) -> Any:
        if not records_low_level_requests():
            notice_request_outside_runs(request.method, request.url)
            return original(transport, request)
        return _Exchange(module.TransportResponse, request, partial(original, transport)).run()

    patch(module.StdlibTransport, "stream", stream)


def hook_async(module: Any) -> None:
    async def stream(original: Callable[..., Any], transport: Any, request: Any) -> Any:
        if not records_low_level_requests():
            notice_request_outside_runs(request.method, request.url)
            return await original(transport, request)
        send = partial(original, transport)
        return await _AsyncExchange(module.AsyncTransportResponse, request, send).run_async()

    patch(module.StdlibAsyncTransport, "_do_stream", stream)


class _Exchange(Exchange):
    can_read_ahead = True
    decodes_body = False

    def __init__(self, response_class: Any, given: Any, send: Callable[[Any], Any]) -> None:
        def send_plain(request: PlainRequest) -> Any:
            headers = request.header_pairs()
            return send(
                dataclasses.replace(given, url=request.url, headers=headers, body=request.body)
            )

        request = PlainRequest(given.method, given.url, given.headers, given.body)
        super().__init__(request, send_plain)
        self._response_class = response_class

    def read_request(self) -> HttpRequest:
        request = self.request
        return HttpRequest(request.method, request.url, request.header_pairs(), request.body or b"")

    def build_request(self, request: HttpRequest) -> Any:
        return self.request if request is self.original else PlainRequest.from_edited(request)

    def read_response(self, response: Any) -> LiveResponse:
        return LiveResponse(_head_of(response), response, response.close)

    def build_response(self, head: Head, body: Body, live: Any) -> Any:
        return self._response(head, iter(body), lambda _: body.close())

    def _response(self, head: Head, chunks: Any, release: Callable[[bool], Any]) -> Any:
        return self._response_class(
            status=head.status,
            reason=head.reason,
            headers=list(head.headers),
            http_version=head.version,
            chunks=chunks,
            release=release,
        )


class _AsyncExchange(_Exchange):
    def read_response(self, response: Any) -> LiveResponse:
        return LiveResponse(_head_of(response), response, response.aclose)

    def build_response(self, head: Head, body: Body, live: Any) -> Any:
        return self._response(head, aiter(body), lambda _: body.aclose())


def _head_of(response: Any) -> Head:
    # The transport has undone the content encoding.
    headers = list(response.headers)
    return Head(response.status, headers, response.reason, response.http_version, is_decoded=True)
