"""Stands between an MCP client and a stdio server, and asks the proxy about each request.

The server is started only when a request has to be performed, so a replay never starts it.
"""

from __future__ import annotations

import os
import queue
import socket
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from runback.core.errors import Error
from runback.core.values.hashing import digest_of
from runback.providers.loose import as_dict
from runback.proxy.channel import Channel, Message, failure
from runback.proxy.mcp import PATH, PROTOCOL
from runback.proxy.upstreams import HOST, LOOPBACK, PROXY_VARIABLE

_TIMEOUT = 5.0


def port_of(url: str) -> int:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname in LOOPBACK and parts.port:
            return parts.port
    raise Error(
        f"{url!r} is not the address of a Runback proxy.",
        f"Give the value of {PROXY_VARIABLE}, such as http://{HOST}:8787",
    )


def is_listening(port: int) -> bool:
    with suppress(OSError), _connect(port):
        return True
    return False


@contextmanager
def _connect(port: int) -> Iterator[Channel]:
    with socket.create_connection((HOST, port), _TIMEOUT) as link, link.makefile("rwb") as file:
        head = f"GET {PATH} HTTP/1.1\r\nHost: {HOST}:{port}\r\nUpgrade: {PROTOCOL}\r\n\r\n"
        link.sendall(head.encode())
        if not file.readline().startswith(b"HTTP/1.1 101 "):
            raise ConnectionError
        while file.readline().strip():
            pass
        link.settimeout(None)
        yield Channel(file, file)


def _server_name(command: Sequence[str]) -> str:
    """Names a server without its folder, which may move, or its arguments, which may hold keys."""
    words = [os.path.basename(word) for word in command]
    return f"{words[0]}-{digest_of(repr(words).encode())[1:4].hex()}"


class Shim:
    def __init__(self, port: int, command: Sequence[str], client: Channel) -> None:
        self._port = port
        self._server_name = _server_name(command)
        self._client = client
        self._server = _Server(command, client)

    def run(self) -> None:
        """Handles the client's messages until the client closes its end."""
        threads: list[threading.Thread] = []
        while (message := self._client.receive()) is not None:
            if "id" not in message or "method" not in message:
                self._server.notify(message)
            elif message["method"] == "ping":
                # A ping is sent on a timer, so a replay would not repeat it.
                self._reply(message, {"result": {}})
            else:
                threads = [thread for thread in threads if thread.is_alive()]
                threads.append(threading.Thread(target=self._handle, args=[message], daemon=True))
                threads[-1].start()
        for thread in threads:
            thread.join(_TIMEOUT)
        self._server.close()

    def _handle(self, request: Message) -> None:
        answer = None
        is_performed = False
        with suppress(OSError), _connect(self._port) as proxy:
            proxy.send({**request, "server": self._server_name})
            answer = proxy.receive()
            if answer and answer.get("perform"):
                is_performed = True
                servers_answer = self._server.ask(request)
                if servers_answer is None:
                    self._reply(request, failure("The MCP server gave no answer."))
                    return
                proxy.send(servers_answer)
                answer = proxy.receive()
        if request["method"] == "initialize" and not is_performed:
            self._server.handshake.append(request)
        self._reply(request, answer or failure("The proxy is gone."))

    def _reply(self, request: Message, answer: Message) -> None:
        self._client.send({"jsonrpc": "2.0", "id": request["id"], **answer})


class _Server:
    """The real MCP server, which is started on the first call of `ask`."""

    def __init__(self, command: Sequence[str], client: Channel) -> None:
        self.handshake: list[Message] = []
        """The opening messages that were replayed. The server needs them if it starts later."""
        self._command = command
        self._client = client
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: Channel | None = None
        self._waiting: dict[str, queue.SimpleQueue[Message | None]] = {}
        self._starting = threading.Lock()
        self._is_gone = False

    def ask(self, request: Message) -> Message | None:
        """Returns None if the request was cancelled, or the server ended without answering."""
        try:
            with self._starting:
                if self._process is None:
                    self._start()
        except OSError as problem:
            return failure(f"{self._command[0]} could not be started: {problem.strerror}.")
        return self._ask(request)

    def notify(self, message: Message) -> None:
        if self._channel:
            self._channel.send(message)
        elif message.get("method") == "notifications/initialized":
            self.handshake.append(message)
        if message.get("method") == "notifications/cancelled":
            self._deliver(as_dict(message.get("params")).get("requestId"), None)

    def close(self) -> None:
        """Ends the server as MCP prescribes: it closes the input, then terminates, then kills."""
        process = self._process
        if process is None or process.stdin is None:
            return
        with suppress(OSError):
            process.stdin.close()
        for escalate in (process.terminate, process.kill):
            try:
                process.wait(_TIMEOUT)
            except subprocess.TimeoutExpired:
                escalate()

    def _start(self) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe)
        self._channel = Channel(self._process.stdout, self._process.stdin)
        threading.Thread(target=self._listen, args=[self._channel], daemon=True).start()
        for message in self.handshake:
            if "id" in message:
                self._ask(message)
            else:
                self._channel.send(message)

    def _ask(self, request: Message) -> Message | None:
        assert self._channel
        answer = self._waiting[repr(request["id"])] = queue.SimpleQueue()
        self._channel.send(request)
        if self._is_gone and answer.empty():
            return None
        return answer.get()

    def _listen(self, channel: Channel) -> None:
        while (message := channel.receive()) is not None:
            if "method" in message:
                self._client.send(message)
            else:
                self._deliver(message.get("id"), message)
        self._is_gone = True
        for answer in list(self._waiting.values()):
            answer.put(None)

    def _deliver(self, request_id: object, message: Message | None) -> None:
        if answer := self._waiting.pop(repr(request_id), None):
            answer.put(message)
