"""A plain chat loop on the OpenAI SDK, with undecorated tools. It does not import Runback."""

import json
import sys
from pathlib import Path

from openai import OpenAI


def get_order(order):
    return {"order": order, "cents": 1}


def refund(order, cents):
    Path("refunded").write_text(order)
    return json.dumps({"refunded": cents})


TOOLS = {"get_order": get_order, "refund": refund}
SCHEMAS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in TOOLS]
client = OpenAI()
messages = [{"role": "system", "content": "You handle refunds."}]


def answer(text):
    messages.append({"role": "user", "content": text})
    while True:
        reply = client.chat.completions.create(model="small", messages=messages, tools=SCHEMAS)
        message = reply.choices[0].message
        messages.append(message.model_dump(exclude_none=True))
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = TOOLS[call.function.name](**json.loads(call.function.arguments))
            content = result if call.function.name == "refund" else json.dumps(result)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": content})


for request in sys.argv[1:]:
    print(answer(request))
for line in sys.stdin:
    print(answer(line.strip()))
