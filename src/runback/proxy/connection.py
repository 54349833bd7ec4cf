"""One HTTP/1.1 connection from the agent. h11 parses the requests and frames the responses."""

from __future__ import annotations

import socket
from contextlib import suppress
from io import BufferedIOBase
from typing import NamedTuple

import h11
import httpx

from runback.capture.http.bodies import is_empty
from runback.capture.http.wire import Head, Headers
from runback.core.codec import serialise
from runback.proxy.channel import Channel

_HOP_BY_HOP = frozenset(
    {
        "connection",
        "expect",
        "host",
        "http2-settings",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
_MAX_HEAD_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 16


def end_to_end(headers: Headers, *without: str) -> list[tuple[str, str]]:
    """Returns the headers that a proxy passes on, apart from those named in `without`."""
    dropped = _HOP_BY_HOP.union(without)
    return [(name, value) for name, value in headers if name.lower() not in dropped]


def encoded(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]


def decoded(headers: list[tuple[bytes, bytes]]) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]


class RequestHead(NamedTuple):
    method: str
    target: str
    headers: list[tuple[str, str]]


class MalformedRequest(Exception):
    """What the agent sent is not HTTP, or ends too early."""


class AgentConnection:
    def __init__(self, link: socket.socket, reader: BufferedIOBase, writer: BufferedIOBase) -> None:
        self._socket = link
        self._reader = reader
        self._writer = writer
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_HEAD_BYTES)
        self._method = ""

    def read_head(self) -> RequestHead | None:
        """Waits for the next request. Returns None if the connection can carry no more."""
        if self._http.our_state is h11.DONE and self._http.their_state is h11.DONE:
            self._http.start_next_cycle()
        if self._http.our_state is not h11.IDLE:
            return None
        self._method = ""
        event = self._receive()
        if not isinstance(event, h11.Request):
            return None
        self._method = event.method.decode()
        return RequestHead(self._method, event.target.decode(), decoded(event.headers.raw_items()))

    def read_body(self) -> bytes:
        if self._http.they_are_waiting_for_100_continue:
            self._send(h11.InformationalResponse(status_code=100, headers=[]))
        blocks = []
        while isinstance(event := self._receive(), h11.Data):
            blocks.append(event.data)
        return b"".join(blocks)

    def send_head(self, head: Head, *, is_last: bool = False) -> None:
        """Starts a response.

        A body is sent without its length. The agent then has the whole response only when
        `end_response` is called: after the step is recorded, and in a replay, in the right order.
        """
        if is_empty(self._method, head):
            headers = end_to_end(head.headers)
        else:
            headers = end_to_end(head.headers, "content-length")
        if is_last:
            headers.append(("connection", "close"))
        reason = (head.reason or httpx.codes.get_reason_phrase(head.status)).encode("latin-1")
        self._send(h11.Response(status_code=head.status, headers=encoded(headers), reason=reason))

    def send_chunk(self, chunk: bytes) -> None:
        # In the chunked coding, an empty chunk would end the body.
        if chunk:
            self._send(h11.Data(chunk))

    def end_response(self) -> None:
        self._send(h11.EndOfMessage())

    def refuse(self, status: int, reason: str) -> None:
        """Sends an error in a shape that each provider's SDK can read."""
        headers = [("content-type", "application/json")]
        if status < 500:
            headers.append(("x-should-retry", "false"))
        self.send_head(Head(status, headers), is_last=True)
        if self._method != "HEAD":
            error = {"type": "runback_error", "code": status, "message": f"Runback: {reason}"}
            self.send_chunk(serialise({"type": "error", "error": error}))
        self.end_response()

    def hang_up(self) -> None:
        """Leaves the response unfinished, so that the connection is closed."""
        self._http.send_failed()

    def switch_to_messages(self, protocol: str) -> Channel:
        """Accepts the request's upgrade. The agent must wait for that before it sends more."""
        self.read_body()
        headers = [("connection", "upgrade"), ("upgrade", protocol)]
        self._send(h11.InformationalResponse(status_code=101, headers=headers))
        return Channel(self._reader, self._writer)

    def has_hung_up(self, timeout: float = 0) -> bool:
        """Whether the agent has closed its end, or does so within `timeout` seconds."""
        self._socket.settimeout(timeout)
        try:
            return not self._socket.recv(1, socket.MSG_PEEK)
        except (BlockingIOError, TimeoutError):
            return False
        except OSError:
            return True
        finally:
            with suppress(OSError):
                self._socket.settimeout(None)

    def _receive(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(self._reader.read1(_BLOCK_BYTES))
        except (h11.RemoteProtocolError, ValueError):
            # h11's message may quote a header, which may hold a credential.
            raise MalformedRequest from None
        return event

    def _send(self, event: h11.Event) -> None:
        if data := self._http.send(event):
            self._writer.write(data)
