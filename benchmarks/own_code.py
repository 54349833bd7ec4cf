"""Counts the instructions of an agent's own code, unrecorded and then recorded:

    valgrind --tool=callgrind --collect-atstart=no --toggle-collect=math_fsum \\
        --dump-after=math_fsum python -m benchmarks.own_code

Each of the four dumps is one workload: before the tool's call, or inside the tool.
A clock is too noisy to tell a difference of a percent.
"""

from __future__ import annotations

import math
import tempfile
from typing import Any

import runback
from tests.support.server import Server
from tests.support.tool_loop import loop, script


def _square(number: int) -> int:
    return number * number


def _work() -> float:
    return math.fsum(_square(number) for number in range(100_000))


def add_to_cart(item: str) -> float:
    return _work()


def _dispatch(name: str, arguments: dict[str, Any]) -> float:
    _work()
    return add_to_cart(**arguments)


if __name__ == "__main__":
    with Server() as server, tempfile.TemporaryDirectory() as store:
        script(server, ("add_to_cart", {"item": "hat"}))
        loop(server, _dispatch)
        runback.agent(lambda: loop(server, _dispatch), store=store)()
