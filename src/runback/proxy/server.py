"""The proxy's socket: who may call, and where each request goes."""

from __future__ import annotations

import itertools
import os
import socketserver
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import httpx

from runback.capture.http.wire import HttpRequest
from runback.core.errors import Error, Stop
from runback.core.log.diagnostics import Gap, RunDiagnostics
from runback.proxy import mcp
from runback.proxy.caller import Caller
from runback.proxy.relay import Relay
from runback.proxy.upstreams import HOST, LOOPBACK, PROVIDERS, PROXY_VARIABLE, Upstreams
from runback.runtime.base.context import unrecorded
from runback.runtime.pipeline.lifecycle import finish_run
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import TaskContext

_LAST_CALL = 1.0
"""Seconds for the requests that are under way at the end to reach theirs."""

_OWN_TOOLS = Gap(
    None,
    None,
    "the agent's own tools are out of reach: the proxy sees only model calls and shimmed MCP calls",
    "tools",
)


class Proxy(socketserver.ThreadingTCPServer):
    """Listens from the moment it is made, so that a port in use leaves no run behind."""

    allow_reuse_address = os.name == "posix"
    daemon_threads = True
    request_queue_size = 128
    run: RunContext

    def __init__(self, environment: Mapping[str, str], port: int = 0) -> None:
        self.tools = mcp.Tools()
        self._client: httpx.Client | None = None
        self._lanes: set[int] = set()
        self._changed = threading.Condition()
        self._is_serving = False
        try:
            super().__init__((HOST, port), _Handler)
        except OSError as problem:
            hint = "Choose another with `port=`, or leave it out for a free one."
            raise Error(f"Port {port} cannot be used: {problem.strerror}.", hint) from None
        self.port: int = self.server_address[1]
        try:
            self.upstreams = Upstreams(environment, self.port)
        except Error:
            self.server_close()
            raise

    @property
    def variables(self) -> dict[str, str]:
        """What points an agent at this proxy."""
        url = f"http://{HOST}:{self.port}"
        return {**{each.variable: url + each.prefix for each in PROVIDERS}, PROXY_VARIABLE: url}

    def begin(self, run: RunContext) -> None:
        self.run = run
        # The agent's tasks cannot be seen from here, so none may be taken for the only one.
        run.control.in_flight.tasks[self] = "proxy"
        run.mode.diagnostics.guard = run.mode.diagnostics.file_guard = "none"
        run.recorder.note_gap(_OWN_TOOLS)
        with suppress(Stop):
            run.recorder.commit()
        with unrecorded():
            threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        self._is_serving = True

    def end(self) -> RunDiagnostics:
        self._stop_serving()
        with self._changed:
            self._changed.wait_for(lambda: not self._lanes, _LAST_CALL)
        return finish_run(self.run)

    def server_close(self) -> None:
        self._stop_serving()
        super().server_close()
        if self._client:
            self._client.close()

    def client(self) -> httpx.Client:
        """Made on first use: loading certificates takes time, and a replay needs none."""
        with self._changed:
            self._client = self._client or httpx.Client(
                timeout=httpx.Timeout(None, connect=30), limits=httpx.Limits(max_connections=None)
            )
            return self._client

    @contextmanager
    def lane(self) -> Iterator[TaskContext]:
        """Requests that overlap count as different tasks, and those that do not as one. So a lane
        is left before the answer is complete, and the agent can send what follows from it."""
        with self._changed:
            number = next(n for n in itertools.count() if n not in self._lanes)
            self._lanes.add(number)
        try:
            yield TaskContext(self.run, label=str(number or ""))
        finally:
            with self._changed:
                self._lanes.discard(number)
                self._changed.notify_all()

    def _stop_serving(self) -> None:
        if self._is_serving:
            self._is_serving = False
            self.shutdown()


class _Handler(Caller):
    server: Proxy

    def _answer(self) -> None:
        proxy = self.server
        if not self._is_local():
            return self.refuse(403, "The proxy answers only programs on this machine, no browsers.")
        if self.path == mcp.PATH and self.command == "GET":
            return self._answer_shim()
        url = proxy.upstreams.url_for(self.path)
        if url is None:
            prefixes = ", ".join(provider.prefix for provider in PROVIDERS)
            return self.refuse(404, f"The proxy forwards only what is under {prefixes}.")
        if self.headers.get("upgrade", "").lower() == "websocket":
            return self.refuse(400, "The proxy cannot record a WebSocket.")
        try:
            request = HttpRequest(self.command, url, self.headers.items(), self.read_body())
        except ValueError:
            return self.refuse(400, "The request's body is not as long as it says.")
        with proxy.lane() as task:
            last_word = Relay(task, self, proxy.client).run(request)
        return last_word()

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _answer

    def _answer_shim(self) -> None:
        shim = self.switch_protocols()
        if asked := shim.receive():
            with self.server.lane() as task:
                answer = self.server.tools.answer(task, asked, shim)
            shim.send(answer)

    def _is_local(self) -> bool:
        """A web page can reach loopback: from its own origin, or by a name that it rebinds."""
        headers = self.headers
        is_browser = "origin" in headers or "sec-fetch-site" in headers
        return not is_browser and headers.get("host", "").lower().partition(":")[0] in LOOPBACK
