"""The load: N turns, each a model step that is handed the whole conversation, and a tool step."""

from __future__ import annotations

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Message = dict[str, Any]

WHOLE = "whole conversation"

WORDS = [
    *("order", "item", "price", "address", "flight", "cabin", "seat", "payment", "status"),
    *("pending", "delivered", "cancelled", "refund", "colour", "size", "material", "window"),
    *("aisle", "economy", "business", "origin", "destination", "passenger", "baggage", "date"),
]


class Load(NamedTuple):
    opening: list[Message]
    model: list[Message]
    tool: list[Message]

    def first(self, turns: int) -> Load:
        return Load(self.opening, self.model[:turns], self.tool[:turns])

    @property
    def steps(self) -> int:
        return 2 * len(self.model)

    @property
    def unique_bytes(self) -> int:
        return len(json.dumps([*self.opening, *self.model, *self.tool], separators=(",", ":")))


def given(file: str, turns: int) -> Load:
    """From the file, if one is named."""
    return read(Path(file)).first(turns) if file else make(turns)


def read(file: Path) -> Load:
    data = json.loads(file.read_bytes())
    return Load(data["opening"], data["model"], data["tool"])


def make(turns: int) -> Load:
    """About 6 KB of instructions, 0.5 KB a model answer and 1.5 KB a tool result."""
    draw = random.Random(0)

    def prose(words: int) -> str:
        return " ".join(draw.choices(WORDS, k=words))

    def record() -> dict[str, Any]:
        fields = {name: draw.choice(WORDS) for name in draw.sample(WORDS, 4)}
        return {"id": draw.randrange(10**9), "cents": draw.randrange(10**5), **fields}

    load = Load([{"role": "system", "content": prose(800)}], [], [])
    load.opening.append({"role": "user", "content": prose(30)})
    for _ in range(turns):
        call_id = f"call_{draw.getrandbits(96):024x}"
        function = {"name": "look_up", "arguments": json.dumps(record())}
        call = {"id": call_id, "type": "function", "function": function}
        load.model.append({"role": "assistant", "content": prose(20), "tool_calls": [call]})
        result = json.dumps([record() for _ in range(10)])
        load.tool.append({"role": "tool", "tool_call_id": call_id, "content": result})
    return load


def _with_clock(messages: list[Message], turn: int) -> list[Message]:
    now = f"It is 09:{turn // 60:02}:{turn % 60:02}. "
    return [{**messages[0], "content": now + messages[0]["content"]}, *messages[1:]]


SHAPES: dict[str, Callable[[list[Message], int], list[Message]]] = {
    WHOLE: lambda messages, turn: messages,
    "clock in the prompt": _with_clock,
    "sliding window of 40": lambda messages, turn: [messages[0], *messages[1:][-40:]],
}
"""What an agent sends on a turn, given the conversation so far."""
