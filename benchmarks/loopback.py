"""A stand-in model in a process of its own, which gives the load's answers at once."""

from __future__ import annotations

import json
import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from benchmarks.load import Load


@contextmanager
def model_server(load: Load) -> Iterator[str]:
    """The number of tool results in a request says which turn it is."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, wbufsize, disable_nagle_algorithm = "HTTP/1.1", -1, True

        def do_POST(self) -> None:
            request = self.rfile.read(int(self.headers["content-length"]))
            message = load.model[request.count(b'"tool_call_id"')]
            choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
            body = json.dumps({"id": "1", "model": "stand-in", "choices": [choice]}).encode()
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            process.kill()
            process.join()
