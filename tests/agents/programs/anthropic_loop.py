import json
import sys

from anthropic import Anthropic
from shop import get_policy, refund

TOOLS = [
    {
        "name": "get_policy",
        "description": "Gets the refund policy for an order.",
        "input_schema": {
            "type": "object",
            "properties": {"order_id": {"type": "string"}},
            "required": ["order_id"],
        },
    },
    {
        "name": "refund",
        "description": "Pays a refund.",
        "input_schema": {
            "type": "object",
            "properties": {"order_id": {"type": "string"}, "cents": {"type": "integer"}},
            "required": ["order_id", "cents"],
        },
    },
]


def process_tool_call(tool_name, tool_input):
    if tool_name == "get_policy":
        return get_policy(tool_input["order_id"])
    if tool_name == "refund":
        return refund(tool_input["order_id"], tool_input["cents"])
    raise ValueError(f"There is no tool {tool_name}.")


client = Anthropic()
messages = [{"role": "user", "content": sys.argv[1]}]
while True:
    response = client.messages.create(
        model="stand-in", max_tokens=1024, tools=TOOLS, messages=messages
    )
    if response.stop_reason != "tool_use":
        break
    results = []
    for block in response.content:
        if block.type == "tool_use":
            content = json.dumps(process_tool_call(block.name, block.input))
            results.append({"type": "tool_result", "tool_use_id": block.id, "content": content})
    messages.append({"role": "assistant", "content": response.content})
    messages.append({"role": "user", "content": results})
print(response.content[0].text)
