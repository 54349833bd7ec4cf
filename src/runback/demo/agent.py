"""A support agent: an ordinary loop over a chat API and some tools."""

from __future__ import annotations

import argparse
import inspect
import json
import os
import ssl
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import httpx

from runback.demo import shop, stand_in

INSTRUCTIONS = (
    "You are a shop's support agent. Use the tools to check the customer, the order, the delivery, "
    "the payment, earlier refunds and the refund policy. Then refund what the policy allows."
)
TICKET = "I am customer {}. I would like my money back for the headphones."
MAX_TURNS = 20

TOOLS: dict[str, Callable[..., Any]] = {tool.__name__: tool for tool in shop.TOOLS}


def support(customer: str, model: str, base_url: str | None) -> str:
    client = connect(base_url)
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": TICKET.format(customer)},
    ]
    for _ in range(MAX_TURNS):
        request = {"model": model, "messages": messages, "tools": list(map(schema, TOOLS.values()))}
        response = client.post("chat/completions", json=request).raise_for_status()
        message = response.json()["choices"][0]["message"]
        messages.append(message)
        if not message.get("tool_calls"):
            return str(message["content"])
        for call in message["tool_calls"]:
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": use_tool(call)})
    return "I could not settle this. A colleague will take over."


def use_tool(call: dict[str, Any]) -> str:
    try:
        tool = TOOLS[call["function"]["name"]]
        arguments = json.loads(call["function"]["arguments"])
        try:
            return json.dumps(tool(**arguments))
        except TimeoutError:
            return json.dumps(tool(**arguments))
    except (KeyError, TypeError, ValueError) as problem:
        return f"Error: {problem!r}"


def schema(tool: Callable[..., Any]) -> dict[str, Any]:
    properties = {
        name: {"type": "integer" if parameter.annotation == "int" else "string"}
        for name, parameter in inspect.signature(tool).parameters.items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": tool.__name__, "description": tool.__doc__, "parameters": parameters}
    return {"type": "function", "function": function}


@cache
def connect(base_url: str | None) -> httpx.Client:
    key = os.environ.get("OPENAI_API_KEY") if base_url else None
    return httpx.Client(
        base_url=base_url or stand_in.start(),
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=300,
        trust_env=bool(base_url),
        # The stand-in speaks plain HTTP, and loading certificates would take most of a run.
        verify=bool(base_url) or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--base-url")
    parser.add_argument("--model", default=stand_in.NAME)
    parser.add_argument("--customer", default="C-77")
    given = parser.parse_args()
    try:
        print(support(given.customer, given.model, given.base_url))
    except httpx.HTTPError as problem:
        sys.exit(f"The model could not be asked: {problem}")


if __name__ == "__main__":
    main()
