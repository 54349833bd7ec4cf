"""Serves OTLP over HTTP on loopback, and decides which requests are admitted."""

from __future__ import annotations

import logging
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

from waitress import wasyncore
from waitress.server import create_server
from werkzeug import exceptions
from werkzeug.wrappers import Request, Response

from runback.core.errors import Error
from runback.core.settings import Settings
from runback.interop.collector import messages
from runback.interop.collector.runs import CollectedRun, RunKeeper
from runback.store import Store

REQUESTS_PER_SECOND = 100
MAX_BURST = 500

_HOST = "127.0.0.1"
_HOST_NAMES = (_HOST, "localhost", "[::1]")
_SIGNALS = {"/v1/traces": messages.TRACES, "/v1/logs": messages.LOGS}
_MAX_CONNECTIONS = 64
_QUIET_SECONDS = 1
_EXPIRY_SECONDS = 600
_MAX_PROBLEMS = 100


class Collector:
    """A collector that is serving in the background. Close it, or use it in a `with` statement.

    Attributes:
        endpoint: The value for `OTEL_EXPORTER_OTLP_ENDPOINT`.
    """

    def __init__(
        self,
        store: Store,
        port: int,
        tags: Mapping[str, str],
        settings: Settings,
        on_run: Callable[[CollectedRun], object],
        on_problem: Callable[[str], object],
    ) -> None:
        self._on_problem = on_problem
        self._problems: dict[str, float] = {}
        self._keeper = RunKeeper(store, tags, settings, on_run, self._report)
        # If the store cannot be written, fail now and not on the first request.
        store.database.write([])
        self._rate = _RateLimit()
        self._is_closing = threading.Event()
        listener = _listen(port)
        self.endpoint = f"http://{_HOST}:{listener.getsockname()[1]}"
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        self._channels: dict[Any, Any] = {}
        self._server: Any = create_server(
            Request.application(self._respond),
            map=self._channels,
            sockets=[listener],
            ident="runback",
            connection_limit=_MAX_CONNECTIONS,
            # Waitress hangs up on a body over its limit, and a client then misses the reason.
            max_request_body_size=2 * messages.MAX_BYTES,
            # A body over this size would go to a temporary file, with its secrets.
            inbuf_overflow=4 * messages.MAX_BYTES,
        )
        targets = (self._server.run, self._catch_up)
        self._threads = [threading.Thread(target=target, daemon=True) for target in targets]
        for thread in self._threads:
            thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops listening, and brings every run up to date."""
        if self._is_closing.is_set():
            return
        self._is_closing.set()
        self._server.task_dispatcher.shutdown()
        self._server.trigger.pull_trigger(lambda: wasyncore.close_all(self._channels))
        for thread in self._threads:
            thread.join()
        self._keeper.catch_up(0)

    def _catch_up(self) -> None:
        """Assembles what requests have left, and what a collector that was killed has left."""
        next_expiry = 0.0
        while not self._is_closing.is_set():
            try:
                self._keeper.catch_up(_QUIET_SECONDS)
                if time.monotonic() >= next_expiry:
                    self._keeper.expire()
                    next_expiry = time.monotonic() + _EXPIRY_SECONDS
            except Error as error:
                self._report(f"{error.message} {error.hint}")
            self._is_closing.wait(_QUIET_SECONDS)

    def _report(self, problem: str) -> None:
        """Reports a problem at most once a minute, because exporters repeat their requests."""
        now = time.monotonic()
        if now >= self._problems.get(problem, now):
            if len(self._problems) >= _MAX_PROBLEMS:
                self._problems.clear()
            self._problems[problem] = now + 60
            self._on_problem(problem)

    def _respond(self, request: Request) -> Response:
        try:
            return self._accept(request)
        except exceptions.HTTPException as refusal:
            self._report(f"Refused a request with status {refusal.code}. {refusal.description}")
            body, content_type = messages.failure(request.mimetype, refusal.description or "")
            return Response(body, refusal.code, refusal.get_headers(), content_type=content_type)

    def _accept(self, request: Request) -> Response:
        _check_sender(request)
        signal = _SIGNALS.get(request.path)
        if signal is None:
            raise exceptions.NotFound(
                "Runback collects /v1/traces and /v1/logs, and stores no metrics or profiles. "
                "Set OTEL_METRICS_EXPORTER=none, or check the exporter's endpoint."
            )
        if request.method != "POST":
            raise exceptions.MethodNotAllowed(["POST"], "Send OTLP with POST.")
        if request.mimetype not in (messages.JSON, messages.PROTOBUF):
            raise exceptions.UnsupportedMediaType(
                f"The content type is not OTLP's. Use {messages.PROTOBUF} or {messages.JSON}."
            )
        if not self._rate.admit():
            raise exceptions.TooManyRequests(
                f"The limit is {REQUESTS_PER_SECOND} requests a second. Send spans in batches.",
                retry_after=1,
            )
        if (request.content_length or 0) > messages.MAX_BYTES:
            raise messages.too_large()
        body = messages.decompressed(request.get_data(), (request.content_encoding or "").lower())
        spans, rejected_logs = messages.read_request(body, request.mimetype, signal)
        try:
            if spans:
                self._keeper.receive(spans)
        except Error as error:
            raise exceptions.ServiceUnavailable(error.message, retry_after=1) from None
        answer = messages.success(request.mimetype, rejected_logs)
        return Response(answer, content_type=request.mimetype)


class _RateLimit:
    """A token bucket."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tokens = float(MAX_BURST)
        self._updated = time.monotonic()

    def admit(self) -> bool:
        with self._lock:
            now = time.monotonic()
            self._tokens = min(
                self._tokens + (now - self._updated) * REQUESTS_PER_SECOND, MAX_BURST
            )
            self._updated = now
            if self._tokens < 1:
                return False
            self._tokens -= 1
            return True


def _check_sender(request: Request) -> None:
    """A browser names the page's origin, and after DNS rebinding it also sends the page's host."""
    host = request.headers.get("Host", "").lower()
    is_local = host in _HOST_NAMES or host.rpartition(":")[0] in _HOST_NAMES
    if not is_local or "Origin" in request.headers or "Sec-Fetch-Site" in request.headers:
        raise exceptions.Forbidden(
            f"The collector answers no web page and no other host name. Send to {_HOST} directly."
        )


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except (OSError, OverflowError) as problem:
        reason = str(getattr(problem, "strerror", None) or problem).partition(" (while")[0]
        raise Error(
            f"The collector cannot listen on port {port}: {reason}.", "Choose another with `port=`."
        ) from None
