"""A stand-in for a language model, for docs/tutorial.md.

It speaks OpenAI's chat completions API on loopback. It follows a fixed script: it asks for the
order and the policy, and then refunds the full price, or half if the order is too old.
"""

import json
import os
from http.server import BaseHTTPRequestHandler, HTTPServer


def tool_call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": f"call_{name}", "type": "function", "function": function}


def reply_to(messages):
    order_id = messages[0]["content"].split()[-1]
    results = {
        message["tool_call_id"]: json.loads(message["content"])
        for message in messages
        if message["role"] == "tool"
    }
    if not results:
        return {"tool_calls": [tool_call("get_order", order_id=order_id), tool_call("get_policy")]}
    if "call_refund" in results:
        return {"content": f"I refunded ${results['call_refund']['paid']} for order {order_id}."}
    order = results["call_get_order"]
    policy = results["call_get_policy"]
    dollars = order["dollars"]
    if order["days_ago"] > policy["full_refund_days"]:
        dollars = dollars // 2
    return {"tool_calls": [tool_call("refund", order_id=order_id, dollars=dollars)]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = {"role": "assistant", "content": None, **reply_to(request["messages"])}
        reason = "tool_calls" if "tool_calls" in message else "stop"
        choice = {"index": 0, "message": message, "finish_reason": reason}
        answer = {"object": "chat.completion", "model": "stand-in", "choices": [choice]}
        body = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        """Keeps the terminal free for the tutorial's commands."""


if __name__ == "__main__":
    port = int(os.environ.get("MODEL_PORT", "8765"))
    server = HTTPServer(("127.0.0.1", port), Handler)
    print(f"The stand-in model is listening on port {server.server_port}", flush=True)
    server.serve_forever()
