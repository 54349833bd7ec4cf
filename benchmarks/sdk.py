"""Calls through the OpenAI SDK on loopback, recorded or not. Prints milliseconds a call."""

from __future__ import annotations

import gc
import sys
import tempfile
from collections.abc import Iterator
from statistics import median
from typing import Any

import openai

import runback
from benchmarks import load as loads
from benchmarks.load import Load, Message
from benchmarks.loopback import model_server
from benchmarks.systems import converse
from benchmarks.targets import Options, Target, apart
from benchmarks.timing import print_table, timed

_TURNS = 200


def measure(load: Load, *, is_recorded: bool) -> float:
    with model_server(load) as url, tempfile.TemporaryDirectory() as store:
        client = openai.OpenAI(api_key="none", base_url=url)

        def model(messages: list[Message], turn: int) -> Any:
            answer = client.chat.completions.create(model="stand-in", messages=messages)
            return answer.choices[0].message.model_dump(exclude_none=True)

        def run(turns: int) -> None:
            converse(load.first(turns), loads.WHOLE, model, lambda _, t: load.tool[t])

        agent = runback.agent(run, store=store) if is_recorded else run
        agent(2)
        # A full collection takes as long as ten calls, and would fall to either side by chance.
        gc.collect()
        return timed(agent, len(load.model)) / len(load.model)


def targets(options: Options) -> Iterator[Target]:
    samples = [
        [apart("-m", __name__, way, _TURNS, options.load) for way in ("plain", "recorded")]
        for _ in range(options.repeat)
    ]
    plain, recorded = map(median, zip(*samples, strict=True))
    print_table(
        ("OpenAI SDK, ms a call", "unrecorded", "recorded"), [(f"{_TURNS} turns", plain, recorded)]
    )
    yield Target("an OpenAI SDK call: recorded / unrecorded", recorded / plain, at_most=1.1)


if __name__ == "__main__":
    how, turns, file = sys.argv[1:]
    print(measure(loads.given(file, int(turns)), is_recorded=how == "recorded"))
