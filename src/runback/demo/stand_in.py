"""A fake model that listens on loopback.

A few rules read the tool results in the request and choose the next call, so a different result
leads to a different decision.
"""

from __future__ import annotations

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

NAME = "stand-in"


def start() -> str:
    """Serves until the process ends, and returns the base URL."""
    server = HTTPServer(("127.0.0.1", 0), _Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"


def answer(messages: list[dict[str, Any]]) -> dict[str, Any]:
    names = {c["id"]: c["function"]["name"] for m in messages for c in m.get("tool_calls") or ()}
    try:
        results = [m for m in messages if m["role"] == "tool"]
        known = {names[m["tool_call_id"]]: json.loads(m["content"]) for m in results}
        decision = _decide(re.findall(r"C-\d+", messages[1]["content"])[0], known)
    except (LookupError, TypeError, ValueError):
        decision = "I cannot make sense of our records. A colleague will take over."
    if isinstance(decision, str):
        return {"role": "assistant", "content": decision}
    function = {"name": decision[0], "arguments": json.dumps(decision[1])}
    call = {"id": f"call_{len(names) + 1}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _decide(customer: str, known: dict[str, Any]) -> str | tuple[str, dict[str, Any]]:
    for tool in ("find_customer", "list_orders"):
        if tool not in known:
            return tool, {"customer_id": customer}
    order = known["list_orders"]["orders"][0]
    for tool in ("get_order", "get_shipment", "get_payment", "list_refunds"):
        if tool not in known:
            return tool, {"order_id": order}
    if "get_refund_policy" not in known:
        return "get_refund_policy", {"item": known["get_order"]["item"]}
    if "refund" in known:
        return f"I have refunded ${known['refund']['refunded_cents'] / 100:.2f} for order {order}."
    policy = known["get_refund_policy"]
    in_time = known["get_shipment"]["days_since_delivery"] <= policy["full_refund_days"]
    due = known["get_payment"]["paid_cents"] * (100 if in_time else policy["later_percent"]) // 100
    cents = due - known["list_refunds"]["refunded_cents"]
    if cents <= 0:
        return f"I am sorry, the policy allows no refund for order {order}."
    return "refund", {"order_id": order, "cents": cents}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["Content-Length"]))
        message = answer(json.loads(request)["messages"])
        finish = "tool_calls" if "tool_calls" in message else "stop"
        # The stand-in has no tokens, and counts four bytes as one.
        usage = {"prompt_tokens": len(request) // 4, "completion_tokens": len(str(message)) // 4}
        choice = {"index": 0, "message": message, "finish_reason": finish}
        body = json.dumps({"model": NAME, "choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
