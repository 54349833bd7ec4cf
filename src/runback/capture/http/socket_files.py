"""Converts between a step's response and `http.client`'s, on which urllib3 and requests build too.

The agent reads from the client's ordinary response. Only the socket under it is replaced, so
chunking, decoding and the errors for a short body are the client's own.
"""

from __future__ import annotations

import http.client
import io
from collections.abc import Iterator
from typing import Any

from runback.capture.http.client_api import (
    Body,
    Exchange,
    Failure,
    Head,
    LiveResponse,
    framed,
    header,
    is_chunked,
)

_CHUNK_BYTES = 1 << 16


class SocketExchange(Exchange):
    """An exchange whose `send_in_step` returns an `http.client` response."""

    can_read_ahead = True

    def read_response(self, response: Any) -> LiveResponse:
        version = "HTTP/1.0" if response.version == 10 else "HTTP/1.1"
        head = Head(response.status, response.headers.items(), response.reason, version)
        return LiveResponse(head, _chunks_of(response), response.close)

    def error_for(self, failure: Failure) -> BaseException:
        if failure == "cut_off":
            return http.client.IncompleteRead(b"")
        return super().error_for(failure)

    def is_complete(self, head: Head, live: Any) -> bool:
        """These clients often leave a short body unread. Its step must still count as finished."""
        if super().is_complete(head, live):
            return True
        length = _length_of(head)
        return length is not None and length <= _CHUNK_BYTES


def _chunks_of(response: http.client.HTTPResponse) -> Iterator[bytes]:
    while chunk := response.read1(_CHUNK_BYTES):
        if response.chunked and response.chunk_left:
            # Some agents take each chunk for one message.
            chunk += response.read(min(response.chunk_left, _CHUNK_BYTES - len(chunk)))
        yield chunk
    if response.length:
        raise http.client.IncompleteRead(b"", response.length)


def _length_of(head: Head) -> int | None:
    length = header(head.headers, "content-length")
    return int(length) if length.isdecimal() and not is_chunked(head) else None


class ResponseSocket:
    """Stands for the socket from which `http.client` reads one response."""

    def __init__(self, file: io.RawIOBase) -> None:
        self._file = file

    def makefile(self, *_: Any, **__: Any) -> io.BufferedReader[Any]:
        return io.BufferedReader(self._file)

    def close(self) -> None:
        """As with a real socket, the file stays open."""


def response_from(head: Head, body: Body, method: str) -> http.client.HTTPResponse:
    socket: Any = ResponseSocket(SocketFile(head, body))
    response = http.client.HTTPResponse(socket, method=method)
    response.begin()
    forget_stale_length(response, body)
    return response


def forget_stale_length(response: http.client.HTTPResponse, body: Body) -> None:
    """Lets the step decide where a body ends, if compressing it again has changed its length."""
    if body.encoding and response.length:
        response.length = None


class SocketFile(io.RawIOBase):
    """A response as the bytes that a socket would give."""

    def __init__(self, head: Head, body: Body) -> None:
        version = "HTTP/1.0" if head.version == "HTTP/1.0" else "HTTP/1.1"
        lines = [f"{version} {head.status} {head.reason}", *map(": ".join, head.headers), "", ""]
        self._pending = memoryview("\r\n".join(lines).encode("latin-1", "replace"))
        self._body = body
        self._chunks = iter(body)
        self._is_chunked = is_chunked(head)
        self._bytes_left = None if body.encoding else _length_of(head)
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
        try:
            chunk = next(self._chunks, None)
        except http.client.IncompleteRead:
            if self._bytes_left is None and not self._is_chunked:
                raise
            # The server closed the connection. The client decides whether that is an error.
            self._has_ended = True
            return b""
        if chunk is None:
            self._has_ended = True
            return framed(b"") if self._is_chunked else b""
        if self._bytes_left is not None:
            self._bytes_left -= len(chunk)
            if self._bytes_left <= 0:
                # The client will not ask again, so the step has to reach its end now.
                self._has_ended = True
                return chunk + b"".join(self._chunks)
        # An empty chunk must not be framed, since that would mark the end.
        return framed(chunk) if chunk and self._is_chunked else chunk

    def close(self) -> None:
        super().close()
        self._body.close()
