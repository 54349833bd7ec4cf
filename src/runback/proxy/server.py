"""The proxy's server, which checks who is calling and routes each request."""

from __future__ import annotations

import itertools
import os
import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import httpx

from runback.capture.http.wire import HttpRequest, header
from runback.core.errors import Error, Stop
from runback.core.log.diagnostics import Gap, RunDiagnostics
from runback.proxy import mcp
from runback.proxy.connection import AgentConnection, MalformedRequest, RequestHead
from runback.proxy.forwarding import ProxiedRequest
from runback.proxy.upstreams import HOST, LOOPBACK, PROXY_VARIABLE, UPSTREAMS, Upstreams
from runback.runtime.base.context import unrecorded
from runback.runtime.pipeline.lifecycle import finish_run
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import TaskContext

_SECONDS_TO_FINISH = 1.0
"""How long the end of a run waits for the requests that are in progress."""

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")

_OWN_TOOLS = Gap(
    None,
    None,
    "the agent's own tools are out of reach: the proxy sees only model calls and shimmed MCP calls",
    "tools",
)


class Proxy(socketserver.ThreadingTCPServer):
    """Binds its port before the run is created, so that a port in use leaves no run behind."""

    allow_reuse_address = os.name == "posix"
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, environment: Mapping[str, str], port: int = 0) -> None:
        self.mcp_steps = mcp.McpSteps()
        self._client: httpx.Client | None = None
        self._slots: set[int] = set()
        self._changed = threading.Condition()
        self._is_serving = False
        self._run: RunContext | Error | None = None
        self._start_run: Callable[[], RunContext] | None = None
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
        """The environment variables that point an agent at this proxy."""
        url = f"http://{HOST}:{self.port}"
        return {**{each.variable: url + each.prefix for each in UPSTREAMS}, PROXY_VARIABLE: url}

    def begin(self, run: RunContext) -> None:
        self._adopt(run)
        self._serve()

    def begin_on_demand(self, start_run: Callable[[], RunContext]) -> None:
        """Serves at once, and starts the run only when a request or the caller needs it."""
        self._start_run = start_run
        self._serve()

    @property
    def run(self) -> RunContext:
        with self._changed:
            if self._run is None and self._start_run:
                try:
                    with unrecorded():
                        self._adopt(self._start_run())
                except Error as error:
                    self._run = error
        if isinstance(self._run, Error):
            raise self._run
        assert self._run
        return self._run

    def _adopt(self, run: RunContext) -> None:
        self._run = run
        # The agent's tasks cannot be seen from here, so no request may count as the only task.
        run.control.in_flight.tasks[self] = "proxy"
        run.mode.diagnostics.guard = run.mode.diagnostics.file_guard = "none"
        run.recorder.note_gap(_OWN_TOOLS)
        with suppress(Stop):
            run.recorder.commit()

    def _serve(self) -> None:
        with unrecorded():
            threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        self._is_serving = True

    def end(self) -> RunDiagnostics:
        self._stop_serving()
        with self._changed:
            self._changed.wait_for(lambda: not self._slots, _SECONDS_TO_FINISH)
        return finish_run(self.run)

    def server_close(self) -> None:
        self._stop_serving()
        super().server_close()
        if self._client:
            self._client.close()

    def client(self) -> httpx.Client:
        """Makes the client on first use: loading certificates is slow, and a replay needs none."""
        with self._changed:
            self._client = self._client or httpx.Client(
                timeout=httpx.Timeout(None, connect=30), limits=httpx.Limits(max_connections=None)
            )
            return self._client

    @contextmanager
    def request_task(self) -> Iterator[TaskContext]:
        """Yields a task for one request, labelled with the lowest number that is not in use.

        So requests that overlap are different tasks, and those that follow each other are one.
        """
        with self._changed:
            number = next(n for n in itertools.count() if n not in self._slots)
            self._slots.add(number)
        try:
            yield TaskContext(self.run, label=str(number or ""))
        finally:
            with self._changed:
                self._slots.discard(number)
                self._changed.notify_all()

    def _stop_serving(self) -> None:
        if self._is_serving:
            self._is_serving = False
            self.shutdown()


class _Handler(socketserver.StreamRequestHandler):
    server: Proxy
    disable_nagle_algorithm = True

    def handle(self) -> None:
        agent = AgentConnection(self.connection, self.rfile, self.wfile)
        # An OSError means that the agent has gone.
        with suppress(OSError):
            try:
                while head := agent.read_head():
                    self._route(agent, head)
            except MalformedRequest:
                agent.refuse(400, "The request is not valid HTTP, or its body is incomplete.")
            except Error as error:
                agent.refuse(400, error.message)

    def _route(self, agent: AgentConnection, head: RequestHead) -> None:
        upgrade = (header(head.headers, "upgrade") or "").lower()
        url = self.server.upstreams.url_for(head.target)
        if head.method not in _METHODS:
            agent.refuse(501, f"The proxy does not forward {head.method} requests.")
        elif not _is_from_local_program(head):
            agent.refuse(403, "The proxy answers only programs on this machine, no browsers.")
        elif (head.method, head.target, upgrade) == ("GET", mcp.PATH, mcp.PROTOCOL):
            self._answer_shim(agent)
        elif url is None:
            prefixes = ", ".join(upstream.prefix for upstream in UPSTREAMS)
            agent.refuse(404, f"The proxy forwards only what is under {prefixes}.")
        elif upgrade == "websocket":
            agent.refuse(400, "The proxy cannot record a WebSocket.")
        else:
            self._forward(agent, HttpRequest(head.method, url, head.headers, agent.read_body()))

    def _forward(self, agent: AgentConnection, request: HttpRequest) -> None:
        with self.server.request_task() as task:
            end_response = ProxiedRequest(task, agent, self.server.client).respond(request)
        # The task is free before the agent can send its next request, which then reuses the task.
        end_response()

    def _answer_shim(self, agent: AgentConnection) -> None:
        shim = agent.switch_to_messages(mcp.PROTOCOL)
        if request := shim.receive():
            with self.server.request_task() as task:
                response = self.server.mcp_steps.answer(task, request, shim)
            shim.send(response)


def _is_from_local_program(head: RequestHead) -> bool:
    """A web page can reach loopback too: from its own origin, or by a name that it rebinds."""
    is_browser = any(name.lower() in ("origin", "sec-fetch-site") for name, _ in head.headers)
    host = (header(head.headers, "host") or "").lower().partition(":")[0]
    return host in LOOPBACK and not is_browser
