"""A support agent with a bug, for docs/tutorial.md. It does not import Runback."""

import json
import os
import sys

import httpx

MODEL_PORT = os.environ.get("MODEL_PORT", "8765")
MODEL_URL = f"http://127.0.0.1:{MODEL_PORT}/v1/chat/completions"

ORDERS = {
    "A-17": {"dollars": 80, "days_ago": 45},
    "B-23": {"dollars": 30, "days_ago": 10},
}
POLICIES = [
    {"year": 2024, "full_refund_days": 60},
    {"year": 2026, "full_refund_days": 30},
]


def get_order(order_id):
    return ORDERS[order_id]


def get_policy():
    return POLICIES[0]


def refund(order_id, dollars):
    with open("refunds.txt", "a") as ledger:
        print(order_id, dollars, file=ledger)
    return {"paid": dollars}


def describe(name, **types):
    properties = {parameter: {"type": kind} for parameter, kind in types.items()}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


FUNCTIONS = {"get_order": get_order, "get_policy": get_policy, "refund": refund}
TOOLS = [
    describe("get_order", order_id="string"),
    describe("get_policy"),
    describe("refund", order_id="string", dollars="integer"),
]


def ask_model(messages):
    request = {"model": "stand-in", "messages": messages, "tools": TOOLS}
    response = httpx.post(MODEL_URL, json=request).raise_for_status()
    return response.json()["choices"][0]["message"]


def support(order_id):
    messages = [{"role": "user", "content": f"Please refund order {order_id}"}]
    while True:
        reply = ask_model(messages)
        if not reply.get("tool_calls"):
            return reply["content"]
        messages.append(reply)
        for call in reply["tool_calls"]:
            function = FUNCTIONS[call["function"]["name"]]
            result = function(**json.loads(call["function"]["arguments"]))
            content = json.dumps(result)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})


if __name__ == "__main__":
    print(support(sys.argv[1]))
