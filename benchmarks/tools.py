"""What finding tools costs: `python -m benchmarks.tools`.

An OpenAI tool loop runs against a loopback stand-in, with one tool that adds to a list.
"""

from __future__ import annotations

import json
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import openai

import runback
from benchmarks.load import Load
from benchmarks.loopback import model_server
from benchmarks.timing import print_table, timed
from runback.capture.functions import search

TURNS, ROUNDS = 40, 7
cart: list[str] = []


def add_to_cart(item: str) -> str:
    cart.append(item)
    return "added"


def _converse(client: openai.OpenAI, tool: Callable[..., str]) -> float:
    """Gives the median time of a tool's call."""
    messages: list[Any] = [{"role": "user", "content": "Fill the cart."}]
    calls = []
    cart.clear()
    for _ in range(TURNS):
        answer = client.chat.completions.create(model="stand-in", messages=messages)
        message: Any = answer.choices[0].message
        call = message.tool_calls[0]
        calls.append(timed(tool, json.loads(call.function.arguments)["item"]))
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "added"}]
    return statistics.median(calls)


def _answer(turn: int) -> dict[str, Any]:
    function = {"name": "add_to_cart", "arguments": json.dumps({"item": f"item {turn}"})}
    call = {"id": f"call_{turn}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def main() -> None:
    load = Load(opening=[], model=list(map(_answer, range(TURNS))), tool=[])
    with model_server(load) as url, tempfile.TemporaryDirectory() as store:
        client = openai.OpenAI(api_key="none", base_url=url)
        recorded = runback.agent(store=store)
        decorated = runback.effect(name="decorated")(lambda item: add_to_cart(item))
        ways = {
            "unrecorded": lambda: _converse(client, add_to_cart),
            "found": recorded(lambda: _converse(client, add_to_cart)),
            "decorated": recorded(lambda: _converse(client, decorated)),
        }
        rounds = [{name: way() for name, way in ways.items()} for _ in range(ROUNDS)]
    rows = [(name, statistics.median(each[name] for each in rounds)) for name in ways]
    print_table(["tool", "a call, ms"], rows)

    searches = {"the user's modules": search.find_at_top_level, "the heap": search.find_candidates}
    rows = [
        (name, statistics.median(timed(find, "add_to_cart", frozenset(["item"])) for _ in range(5)))
        for name, find in searches.items()
    ]
    print_table(["a search of", "ms"], rows)


if __name__ == "__main__":
    main()
