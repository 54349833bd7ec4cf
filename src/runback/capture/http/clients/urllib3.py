"""Hooks urllib3 1.26 and 2, and so botocore, at the pools' private `_make_request`.

That method makes one attempt, below redirects and `Retry`, and above the connection classes, which
botocore replaces. It returns an `http.client` response in 1.26, and urllib3's own response in 2.
"""

from __future__ import annotations

import inspect
import io
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from runback.capture.http.client_api import (
    Body,
    Failure,
    Head,
    HttpRequest,
    PlainRequest,
    failure_text,
    for_each_subclass,
    header_text,
    notice_request_outside_runs,
    origin_of,
    patch,
    read_body,
    records_low_level_requests,
    register,
)
from runback.capture.http.socket_files import SocketExchange, response_from

_TUNNEL = "_runback_open_tunnel"
"""The attribute of a connection that holds the postponed call which connects it to a proxy."""
_PAST_PROXY = "was_past_proxy"
"""The attribute of a stored error which says that the proxy had been reached."""
_IS_ENCODED_AGAIN = "_runback_is_encoded_again"
"""The attribute of a response which says that its body may not have the stated length."""


def hook(library: Any) -> None:
    pool_class = library.HTTPConnectionPool
    # The first four parameters are the pool, the connection, the method and the target.
    option_names = list(inspect.signature(pool_class._make_request).parameters)[4:]
    exchange_class = _Exchange if "preload_content" in option_names else _ExchangeOfVersion1

    def make_request(
        original: Callable[..., Any],
        pool: Any,
        conn: Any,
        method: str,
        url: str,
        *args: Any,
        **options: Any,
    ) -> Any:
        if not records_low_level_requests():
            notice_request_outside_runs(method, _url_of(pool, url))
            return original(pool, conn, method, url, *args, **options)
        options.update(zip(option_names, args, strict=False))
        return exchange_class(library, original, pool, conn, method, url, options).run()

    patch(pool_class, "_make_request", make_request)
    patch(library.HTTPSConnectionPool, "_prepare_proxy", _postpone_tunnel)
    if exchange_class is _ExchangeOfVersion1:
        patch(library.HTTPResponse, "_init_length", _expected_length)
    _register_types(library)


def _expected_length(original: Callable[..., Any], response: Any, method: Any) -> Any:
    if getattr(response._original_response, _IS_ENCODED_AGAIN, False):
        return None
    return original(response, method)


def _postpone_tunnel(original: Callable[..., Any], pool: Any, connection: Any) -> None:
    """urllib3 connects to a proxy just before `_make_request`, which would be outside the step."""
    if records_low_level_requests():
        setattr(connection, _TUNNEL, partial(original, pool))
    else:
        original(pool, connection)


def _url_of(pool: Any, target: str) -> str:
    # A request that a proxy forwards has its whole URL as the target.
    if target.startswith(("http://", "https://")):
        return target
    return origin_of(pool.scheme, pool.host, pool.port) + target


class _Exchange(SocketExchange):
    text_encoding = "utf-8"

    def __init__(
        self,
        library: Any,
        make_request: Callable[..., Any],
        pool: Any,
        connection: Any,
        method: str,
        target: str,
        options: dict[str, Any],
    ) -> None:
        self._library = library
        self._make_request = make_request
        self._pool = pool
        self._connection = connection
        self._target = target
        self._options = options
        self._open_tunnel = vars(connection).pop(_TUNNEL, None)
        self._live: Any = None
        given = options.get("headers") or {}
        self._headers = [(header_text(name), header_text(value)) for name, value in given.items()]
        request = PlainRequest(method, _url_of(pool, target), self._headers, options.get("body"))
        super().__init__(request, self._send_unchanged)
        self.can_be_step = not request.takes_over_connection

    def read_request(self) -> HttpRequest:
        request = self.request
        body = read_body(request.body, self.text_encoding)
        return HttpRequest(request.method, request.url, self._headers, body)

    def build_request(self, request: HttpRequest) -> PlainRequest:
        if request is not self.original:
            self._options["chunked"] = False
            return PlainRequest.from_edited(request)
        # A file or a generator has been read by now. Its stand-in is framed in the same way.
        body = self.request.body
        if hasattr(body, "read"):
            body = io.BytesIO(request.body)
        elif _is_series_of_chunks(body):
            body = [request.body]
        return PlainRequest(request.method, request.url, self._headers, body)

    def send_in_step(self, request: PlainRequest) -> Any:
        options = {**self._options, "body": request.body}
        headers = request.header_pairs()
        if headers != self._headers:
            options["headers"] = self._library.response.HTTPHeaderDict(headers)
        url = urlsplit(request.url)
        path = url._replace(scheme="", netloc="").geturl()
        if url[:2] != urlsplit(self.request.url)[:2]:
            # A fork sends the request to another endpoint.
            pool = self._library.connection_from_url(request.url)
            return self._receive(pool, pool._new_conn(), path, options)
        target = self._target
        if request.url != self.request.url:
            target = path if target.startswith("/") else request.url
        try:
            self._connect_to_proxy()
            return self._receive(self._pool, self._connection, target, options)
        except Exception as error:
            if getattr(self._connection, "has_connected_to_proxy", False):
                setattr(error, _PAST_PROXY, True)
            raise

    def build_response(self, head: Head, body: Body, live: Any) -> Any:
        options = self._options
        if live is None:
            self._note_proxy_reached()
        inner = response_from(head, body, self.request.method)
        response = self._library.HTTPResponse(
            inner,
            headers=[(name, _unfolded(value)) for name, value in head.headers],
            status=head.status,
            version=inner.version,
            reason=head.reason,
            preload_content=False,
            decode_content=options.get("decode_content", True),
            original_response=inner,
            pool=self._pool,
            connection=options.get("response_conn"),
            retries=options.get("retries"),
            enforce_content_length=options.get("enforce_content_length", True),
            request_method=self.request.method,
            request_url=self._target,
        )
        # The constructor of urllib3 2.0 does not take these two.
        response.version_string = "HTTP/1.1"
        response._sock_shutdown = getattr(self._live, "_sock_shutdown", _do_nothing)
        if body.encoding:
            response.length_remaining = None
        if not self.is_streaming():
            # As in urllib3, the pool releases the connection if this read fails.
            connection, response._connection = response._connection, None
            response.read(cache_content=True)
            response._connection = connection
        return response

    def is_streaming(self) -> bool:
        return not self._options.get("preload_content", True)

    def error_for(self, failure: Failure) -> Any:
        errors = self._library.exceptions
        if failure == "refused":
            return errors.NewConnectionError(self._connection, failure_text(failure))
        if failure == "timeout":
            return errors.ReadTimeoutError(self._pool, self._target, failure_text(failure))
        return super().error_for(failure)

    def prepare_error(self, error: Any) -> None:
        if vars(error).pop(_PAST_PROXY, False):
            self._note_proxy_reached()

    def _send_unchanged(self, request: PlainRequest) -> Any:
        self._connect_to_proxy()
        return self._make_request(
            self._pool, self._connection, request.method, self._target, **self._options
        )

    def _receive(self, pool: Any, connection: Any, target: str, options: dict[str, Any]) -> Any:
        """Sends the request, and returns the `http.client` response with its body unread."""
        options.update(preload_content=False, response_conn=None)
        # The response is kept, because urllib3 closes it when it is collected.
        self._live = self._make_request(pool, connection, self.request.method, target, **options)
        return self._live._original_response

    def read_response(self, response: Any) -> Any:
        return super().read_response(response)._replace(close=self._live.close)

    def _connect_to_proxy(self) -> None:
        if self._open_tunnel is None:
            return
        try:
            self._open_tunnel(self._connection)
        except OSError as error:
            self._pool._raise_timeout(error, self._pool.proxy.url, self._connection.timeout)
            raise

    def _note_proxy_reached(self) -> None:
        """urllib3 blames the proxy for any error on a connection that has not reached it."""
        if getattr(self._connection, "proxy", None):
            self._connection._has_connected_to_proxy = True


class _ExchangeOfVersion1(_Exchange):
    """urllib3 1.26 builds its own response around what `_make_request` returns."""

    text_encoding = "latin-1"

    def build_response(self, head: Head, body: Body, live: Any) -> Any:
        response = response_from(head, body, self.request.method)
        setattr(response, _IS_ENCODED_AGAIN, bool(body.encoding))
        return response

    def is_streaming(self) -> bool:
        return True

    def _receive(self, pool: Any, connection: Any, target: str, options: dict[str, Any]) -> Any:
        self._live = self._make_request(pool, connection, self.request.method, target, **options)
        return self._live

    def _connect_to_proxy(self) -> None:
        if self._open_tunnel:
            self._open_tunnel(self._connection)


def _is_series_of_chunks(body: Any) -> bool:
    if isinstance(body, str | None):
        return False
    try:
        memoryview(body)
    except TypeError:
        return True
    return False


def _unfolded(value: str) -> str:
    return " ".join(line.strip() for line in value.splitlines()) if "\n" in value else value


def _do_nothing(*_: Any) -> None:
    pass


def _register_types(library: Any) -> None:
    """Lets the codec store the pools and connections that errors hold, as a host and a port."""

    def register_peer(cls: type) -> None:
        register(cls, encode=lambda peer: [peer.host, peer.port], decode=partial(_construct, cls))

    for_each_subclass(library.HTTPConnectionPool, register_peer)
    for_each_subclass(library.connection.HTTPConnection, register_peer)


def _construct(cls: type, arguments: list[Any]) -> Any:
    try:
        return cls(*arguments)
    except TypeError:
        # A subclass may need other arguments. An error only shows the host and the port.
        peer: Any = object.__new__(cls)
        peer.host, peer.port = arguments
        return peer
