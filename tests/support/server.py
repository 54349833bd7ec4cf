"""A loopback stand-in for a remote model or service."""

import json
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Received:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Reply:
    body: object = b""
    """Bytes, JSON data, or an iterator of chunks in which `CUT` drops the connection."""
    status: int = 200
    headers: dict = field(default_factory=dict)


CUT = object()


def completion(message, model="stand-in-1"):
    if isinstance(message, str):
        message = {"role": "assistant", "content": message}
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 10, "completion_tokens": 3, "total_tokens": 13},
    }


class Server:
    """Set `answer` to a function from `Received` to a `Reply`, or to a reply's body."""

    def __init__(self):
        self.answer = lambda request: {"ok": True}
        self.received = []
        self.connections = []
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Http(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        pass


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.owner.connections.append(self.connection)

    def _answer(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Received(self.command, self.path, headers, self._body())
        self.server.owner.received.append(request)
        reply = self.server.owner.answer(request)
        reply = reply if isinstance(reply, Reply) else Reply(reply)
        body, headers = reply.body, {"content-type": "application/json", **reply.headers}
        if isinstance(body, dict | list):
            body = json.dumps(body).encode()
        is_whole = isinstance(body, bytes)
        headers |= {"content-length": len(body)} if is_whole else {"transfer-encoding": "chunked"}
        self.send_response_only(reply.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if is_whole:
            self.wfile.write(b"" if self.command == "HEAD" else body)
            return
        for chunk in body:
            if chunk is CUT:
                self.close_connection = True
                return
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def _body(self):
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_OPTIONS = _answer

    def log_message(self, *_):
        pass
