"""Loopback stand-ins for a model and a shop, which count the requests that reach them."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

ARGUMENTS = {"order_id": "A-17", "cents": 4000, "text": "Your order is on its way."}
"""What the model passes to a tool, by the parameter's name."""

DRAFT = "Dear Ann, your order A-17 has shipped and arrives on Friday. Kind regards, the shop."

READS = {
    "/orders/A-17": {"id": "A-17", "cents": 4000, "status": "shipped"},
    "/invoices": [{"id": "I-1", "email": "ann@example.com"}],
    "/quotes/post": {"carrier": "post", "cents": 700},
    "/quotes/courier": {"carrier": "courier", "cents": 900},
}


def model_reply(request: dict[str, Any]) -> dict[str, Any]:
    """Calls each offered tool once, in order, and then says that the work is done."""
    tools = [tool["function"] for tool in request.get("tools", [])]
    answered = sum(message["role"] == "tool" for message in request["messages"])
    message: dict[str, Any] = {"role": "assistant", "content": DRAFT}
    reason = "stop"
    if answered < len(tools):
        tool = tools[answered]
        arguments = {name: ARGUMENTS[name] for name in tool["parameters"]["properties"]}
        function = {"name": tool["name"], "arguments": json.dumps(arguments)}
        call = {"id": f"call_{answered}", "type": "function", "function": function}
        message.update(content=None, tool_calls=[call])
        reason = "tool_calls"
    elif tools:
        message["content"] = "Done. I have taken care of order A-17."
    elif "response_format" in request:
        message["content"] = json.dumps({"team": "billing"})
    return {
        "id": "reply-1",
        "object": "chat.completion",
        "created": 1,
        "model": "stand-in",
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {"prompt_tokens": 20, "completion_tokens": 10, "total_tokens": 30},
    }


class Services(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests: list[tuple[str, str]] = []
        self.created: dict[str, list[dict[str, Any]]] = {}

    @property
    def environment(self) -> dict[str, str]:
        url = f"http://127.0.0.1:{self.server_port}"
        return {"SHOP_URL": url, "OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "stand-in"}

    def answer(self, method: str, path: str, body: dict[str, Any]) -> Any:
        self.requests.append((method, path))
        if path.endswith("/chat/completions"):
            return model_reply(body)
        if path.startswith("/quotes/"):
            # Requests for quotes have to overlap, or they could not finish in another order.
            time.sleep(0.2)
        if method == "GET":
            return READS.get(path, self.created.get(path, []))
        records = self.created.setdefault(path, [])
        records.append({**body, "id": f"{path.split('/')[-1]}-{len(records) + 1}"})
        return records[-1]


class Handler(BaseHTTPRequestHandler):
    server: Services

    def respond(self) -> None:
        sent = self.rfile.read(int(self.headers.get("content-length", 0)))
        answer = self.server.answer(self.command, self.path.split("?")[0], json.loads(sent or "{}"))
        body = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving() -> Iterator[Services]:
    with Services() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
