"""A hand-written tool loop. Set OPENAI_API_KEY, and OPENAI_BASE_URL for another provider.

It has no decorators and no settings. Only the recording pays a refund:

runback record -- python examples/plain_loop.py
runback replay last
runback fork last --at get_policy --result '{"refund_cents": 300}'
"""

import json
import sqlite3
import sys

from openai import OpenAI


def get_policy(order_id: str) -> dict:
    return {"refund_cents": 1200}


def refund(order_id: str, cents: int) -> dict:
    ledger = sqlite3.connect("ledger.db")
    with ledger:
        ledger.execute("CREATE TABLE IF NOT EXISTS refunds (order_id TEXT, cents INTEGER)")
        ledger.execute("INSERT INTO refunds VALUES (?, ?)", (order_id, cents))
    ledger.close()
    with open("receipts.txt", "a") as receipts:
        print(order_id, cents, file=receipts)
    return {"paid_cents": cents}


def describe(name: str, description: str, **types: str) -> dict:
    properties = {parameter: {"type": kind} for parameter, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


FUNCTIONS = {"get_policy": get_policy, "refund": refund}
TOOLS = [
    describe("get_policy", "Gets the refund policy for an order.", order_id="string"),
    describe("refund", "Pays a refund.", order_id="string", cents="integer"),
]


def support(question: str) -> str:
    client = OpenAI()
    messages = [{"role": "user", "content": question}]
    for _ in range(10):
        response = client.chat.completions.create(
            model="gpt-4o-mini", messages=messages, tools=TOOLS, temperature=0
        )
        message = response.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
            content = json.dumps(result)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
    return "The model did not finish in ten turns."


if __name__ == "__main__":
    question = " ".join(sys.argv[1:]) or "Get the policy for order A-17, then pay its refund."
    print(support(question))
