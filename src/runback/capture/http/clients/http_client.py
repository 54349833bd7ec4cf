"""Hooks `http.client`, and so `urllib.request`, `xmlrpc.client` and other clients built on it.

A connection writes a request in pieces, and the agent may write some of them itself. The pieces are
held back until they make a whole request, which is then sent within its step. That step lasts at
least until the response's head has arrived, so the wait for the server moves from `getresponse()`
into `request()`. An error is still raised by the method that would have raised it.
"""

from __future__ import annotations

import http.client
import io
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from runback.capture.http.client_api import (
    Body,
    Failure,
    Head,
    HttpRequest,
    PlainRequest,
    connect_ahead,
    for_each_subclass,
    notice_request_outside_runs,
    origin_of,
    patch,
    read_body,
    records_low_level_requests,
    refuse_raw_use,
)
from runback.capture.http.socket_files import (
    ResponseSocket,
    SocketExchange,
    SocketFile,
    forget_stale_length,
)

_REQUEST = "_runback_request"
"""The attribute of a connection that holds the pieces of the request which is being written."""
_RESPONSE = "_runback_response"
"""The attribute of a connection that holds what `getresponse()` has yet to return or raise."""
_WHILE_SENDING = "while_sending"
"""The attribute of a stored error which says that it came before the request was fully sent."""


def hook(library: Any) -> None:
    connection = library.HTTPConnection
    patch(connection, "putrequest", _begin_request)
    patch(connection, "send", _send)
    patch(connection, "getresponse", _get_response)
    patch(connection, "close", _close)
    for_each_subclass(connection, _hook_connect)


def _hook_connect(cls: type) -> None:
    if "connect" in vars(cls):
        patch(cls, "connect", _connect)


def _connect(original: Callable[..., Any], connection: Any, *args: Any, **options: Any) -> Any:
    """Lets an agent call `connect()` before its request, as httplib2 does."""
    if not records_low_level_requests():
        return original(connection, *args, **options)
    address = f"{connection.host}:{connection.port}"
    if not connect_ahead(lambda: original(connection, *args, **options), address):
        connection.sock = _AbsentSocket(address)
    return None


def _begin_request(
    original: Callable[..., None],
    connection: Any,
    method: str,
    url: str,
    *args: Any,
    **options: Any,
) -> None:
    is_recorded = records_low_level_requests()
    if not is_recorded:
        notice_request_outside_runs(method, _url_of(connection, url))
        _drop_absent_socket(connection)
    original(connection, method, url, *args, **options)
    if is_recorded:
        setattr(connection, _REQUEST, _RequestBytes())


def _send(original: Callable[..., None], connection: Any, data: Any) -> None:
    pending = vars(connection).get(_REQUEST)
    if pending is None:
        original(connection, data)
        return
    pending.add(read_body(data, "latin-1"))
    if pending.is_whole():
        _exchange(connection)


def _exchange(connection: Any) -> None:
    """Runs the step of the request that has been held back, and keeps its response."""
    pending = vars(connection).pop(_REQUEST)
    _drop_absent_socket(connection)
    exchange = _Exchange(connection, pending)
    try:
        response = exchange.run()
    except Exception as error:
        if not exchange.has_failed_after_sending:
            raise
        response = _Response(_FailingFile(error), None)
    if response is None:
        return
    setattr(connection, _RESPONSE, response)
    if connection.sock is None:
        connection.sock = _AbsentSocket(f"{connection.host}:{connection.port}")


def _get_response(original: Callable[..., Any], connection: Any) -> Any:
    pending = vars(connection).get(_REQUEST)
    if pending and pending.has_head:
        # The body is shorter than it was announced to be. The server gets what there is.
        _exchange(connection)
    held = vars(connection).pop(_RESPONSE, None)
    if held is None:
        return original(connection)
    socket, connection.sock = connection.sock, ResponseSocket(held.file)
    try:
        response = original(connection)
    finally:
        if connection.sock is not None:
            connection.sock = socket
        elif socket is not None:
            socket.close()
    forget_stale_length(response, held.body)
    return response


def _close(original: Callable[..., None], connection: Any) -> None:
    vars(connection).pop(_REQUEST, None)
    held = vars(connection).pop(_RESPONSE, None)
    try:
        if held:
            held.file.close()
    finally:
        original(connection)


def _drop_absent_socket(connection: Any) -> None:
    """Makes the connection open a real socket if it sends anything."""
    if isinstance(connection.sock, _AbsentSocket):
        connection.sock = None


def _url_of(connection: Any, target: str) -> str:
    if target.startswith(("http://", "https://")):
        return target
    scheme = "https" if connection.default_port == http.client.HTTPS_PORT else "http"
    if connection._tunnel_host:
        return origin_of(scheme, connection._tunnel_host, connection._tunnel_port) + target
    return origin_of(scheme, connection.host, connection.port) + target


class _Response(NamedTuple):
    file: io.RawIOBase
    body: Any


class _Exchange(SocketExchange):
    has_failed_after_sending = False

    def __init__(self, connection: Any, pending: _RequestBytes) -> None:
        self._connection = connection
        self._pending = pending
        url = _url_of(connection, pending.target)
        request = PlainRequest(pending.method, url, pending.headers, pending.framed_body())
        super().__init__(request, self._send_unchanged)
        self.can_be_step = not request.takes_over_connection

    def read_request(self) -> HttpRequest:
        pending = self._pending
        return HttpRequest(pending.method, self.request.url, pending.headers, pending.body())

    def build_request(self, request: HttpRequest) -> Any:
        return self.request if request is self.original else PlainRequest.from_edited(request)

    def send_in_step(self, request: PlainRequest) -> Any:
        connection, target = self._connection, self._pending.target
        url = urlsplit(request.url)
        headers = request.header_pairs()
        if request.url != self.request.url:
            path = url._replace(scheme="", netloc="").geturl()
            target = path if target.startswith("/") else request.url
            if url[:2] != urlsplit(self.request.url)[:2]:
                # A fork sends the request to another endpoint.
                connection, target = _connection_to(request.url, connection.timeout), path
                headers = [("Host", url.netloc), *headers]
        lines = [f"{request.method} {target} {self._pending.version}"]
        lines += [f"{name}: {value}" for name, value in headers]
        head = "\r\n".join([*lines, "", ""]).encode("latin-1")
        try:
            http.client.HTTPConnection.send(connection, head + request.body)
        except Exception as error:
            setattr(error, _WHILE_SENDING, True)
            raise
        response = http.client.HTTPResponse(connection.sock, method=request.method)
        try:
            response.begin()
        except BaseException:
            response.close()
            raise
        finally:
            if connection is not self._connection:
                connection.close()
        return response

    def build_response(self, head: Head, body: Body, live: Any) -> _Response:
        return _Response(SocketFile(head, body), body)

    def error_for(self, failure: Failure) -> BaseException:
        error = super().error_for(failure)
        if failure == "refused":
            setattr(error, _WHILE_SENDING, True)
        return error

    def prepare_error(self, error: BaseException) -> None:
        is_from_server = isinstance(error, OSError | http.client.HTTPException)
        while_sending = vars(error).pop(_WHILE_SENDING, False)
        self.has_failed_after_sending = is_from_server and not while_sending

    def _send_unchanged(self, request: PlainRequest) -> None:
        http.client.HTTPConnection.send(self._connection, bytes(self._pending.data))


def _connection_to(url: str, timeout: Any) -> http.client.HTTPConnection:
    parts = urlsplit(url)
    cls = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    return cls(parts.netloc, timeout=timeout)


class _RequestBytes:
    """The bytes that a connection has written of one request, parsed as they come."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.has_head = False
        self.method = self.target = self.version = ""
        self.headers: list[tuple[str, str]] = []
        self._body_start = 0
        self._length: int | None = 0
        """The announced length of the body, or None if the body is chunked."""
        self._chunks: list[slice] = []
        self._next_chunk = 0

    def add(self, data: bytes) -> None:
        self.data += data
        if not self.has_head and b"\r\n\r\n" in self.data:
            self._read_head()

    def _read_head(self) -> None:
        self._body_start = self._next_chunk = self.data.index(b"\r\n\r\n") + 4
        first, *lines = self.data[: self._body_start - 4].decode("latin-1").split("\r\n")
        self.method, _, rest = first.partition(" ")
        self.target, _, self.version = rest.rpartition(" ")
        for line in lines:
            if line.startswith((" ", "\t")) and self.headers:
                name, value = self.headers.pop()
                self.headers.append((name, f"{value}\r\n{line}"))
            else:
                name, _, value = line.partition(": ")
                self.headers.append((name, value))
        values = {name.lower(): value.strip().lower() for name, value in self.headers}
        if "chunked" in values.get("transfer-encoding", ""):
            self._length = None
        elif values.get("content-length", "").isdecimal():
            self._length = int(values["content-length"])
        self.has_head = True

    def is_whole(self) -> bool:
        if not self.has_head:
            return False
        if self._length is None:
            return self._has_last_chunk()
        return len(self.data) - self._body_start >= self._length

    def _has_last_chunk(self) -> bool:
        while (line_end := self.data.find(b"\r\n", self._next_chunk)) >= 0:
            try:
                size = int(self.data[self._next_chunk : line_end].partition(b";")[0], 16)
            except ValueError:
                return False
            if size <= 0:
                return self.data.find(b"\r\n\r\n", line_end) >= 0
            start = line_end + 2
            if len(self.data) < start + size + 2:
                return False
            self._chunks.append(slice(start, start + size))
            self._next_chunk = start + size + 2
        return False

    def framed_body(self) -> bytes:
        return bytes(self.data[self._body_start :])

    def body(self) -> bytes:
        if self._length is None and self._has_last_chunk():
            return b"".join(self.data[chunk] for chunk in self._chunks)
        return self.framed_body()


class _FailingFile(io.RawIOBase):
    """Raises, when `getresponse()` reads it, the error that came in place of a response."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        raise self._error


class _AbsentSocket:
    """The `sock` of a connection that a rerun did not open. It can only be set up and closed."""

    def __init__(self, address: str) -> None:
        self._address = address

    def _ignore(self, *_: Any) -> None:
        pass

    settimeout = setblocking = setsockopt = shutdown = close = _ignore

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            refuse_raw_use(self._address)
        raise AttributeError(name)
