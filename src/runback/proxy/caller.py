"""One connection from the agent, as HTTP/1.1."""

from __future__ import annotations

import socket
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

from runback.capture.http.bodies import framed, is_empty
from runback.capture.http.wire import Head, Headers
from runback.core.codec import serialise
from runback.proxy.channel import Channel

_HOP_BY_HOP = {
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"),
    *("te", "trailer", "transfer-encoding", "upgrade", "http2-settings", "expect", "host"),
}
_BLOCK = 1 << 20


def end_to_end(headers: Headers, *without: str) -> list[tuple[str, str]]:
    return [pair for pair in headers if pair[0].lower() not in (*_HOP_BY_HOP, *without)]


class Caller(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    _is_chunked = False

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def read_body(self) -> bytes:
        """Raises `ValueError` if the framing is wrong."""
        if "chunked" not in self.headers.get("transfer-encoding", "").lower():
            return self._read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline(_BLOCK).partition(b";")[0], 16):
            chunks.append(self._read(size))
            if self._read(2) != b"\r\n":
                raise ValueError(size)
        while (trailer := self.rfile.readline(_BLOCK)).strip():
            pass
        if not trailer.endswith(b"\n"):
            raise ValueError(trailer)
        return b"".join(chunks)

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size and (block := self.rfile.read(min(size - len(data), _BLOCK))):
            data += block
        if len(data) != size:
            raise ValueError(size)
        return bytes(data)

    def send_head(self, head: Head) -> None:
        """A body goes without its length, so that the agent has it whole only once it is told
        so: after the step has its receipt, and in a replay, its turn."""
        has_body = not is_empty(self.command, head)
        self._is_chunked = has_body and self.request_version == "HTTP/1.1"
        self.send_response_only(head.status, head.reason or None)
        for name, value in end_to_end(head.headers, *["content-length"] * has_body):
            self.send_header(name, value)
        if self._is_chunked:
            self.send_header("transfer-encoding", "chunked")
        elif has_body:
            self.close_connection = True
        if self.close_connection:
            self.send_header("connection", "close")
        self.end_headers()

    def send_chunk(self, chunk: bytes) -> None:
        """An empty one ends the body."""
        self.wfile.write(framed(chunk) if self._is_chunked else chunk)

    def refuse(self, status: int, reason: str) -> None:
        """An error in a shape that each provider's SDK can read."""
        error = {"type": "runback_error", "code": status, "message": f"Runback: {reason}"}
        body = serialise({"type": "error", "error": error})
        headers = [("content-type", "application/json")]
        self.close_connection = True
        self.send_head(Head(status, headers + [("x-should-retry", "false")] * (status < 500)))
        if self.command != "HEAD":
            self.send_chunk(body)
            self.send_chunk(b"")

    def hang_up(self) -> None:
        self.close_connection = True

    def switch_protocols(self) -> Channel:
        self.close_connection = True
        self.send_response_only(101)
        self.end_headers()
        return Channel(self.rfile, self.wfile)

    def has_hung_up(self, within: float = 0) -> bool:
        self.connection.settimeout(within)
        try:
            return not self.connection.recv(1, socket.MSG_PEEK)
        except (BlockingIOError, TimeoutError):
            return False
        except OSError:
            return True
        finally:
            with suppress(OSError):
                self.connection.settimeout(None)
