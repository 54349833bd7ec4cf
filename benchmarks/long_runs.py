"""What a step costs at the end of a very long conversation, beside encoding its request once.

The conversation starts with most of its turns already in it, because reaching turn 10,000 step by
step takes a minute and would show nothing more.
"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Iterator
from statistics import median

import runback
from benchmarks import load as loads
from benchmarks.load import Load, Message
from benchmarks.targets import Options, Target, apart
from benchmarks.timing import print_table, timed

_TURNS = 10_000
_TIMED_TURNS = 100


def _repeated(load: Load, turns: int) -> Load:
    """Goes through the load as often as it takes. Each message is a new object, and distinct."""

    def copies(messages: list[Message]) -> list[Message]:
        again = json.loads(json.dumps([messages[turn % len(messages)] for turn in range(turns)]))
        for turn, message in enumerate(again):
            message["content"] = f"{message['content'] or ''} ({turn})"
        return again

    return Load(load.opening, copies(load.model), copies(load.tool))


def measure(load: Load) -> dict[str, float]:
    """Returns milliseconds for a model step and for a tool step, recorded and replayed."""
    model = runback.step(kind="model", name="model")(lambda messages, turn: load.model[turn])
    tool = runback.step(name="tool")(lambda _, turn: load.tool[turn])
    first = len(load.model) - _TIMED_TURNS
    times: dict[str, list[float]] = {}
    is_edited = False

    @runback.agent
    def agent() -> None:
        messages = json.loads(json.dumps(load.opening))
        for turn in range(first):
            messages += [dict(load.model[turn]), dict(load.tool[turn])]
        times.update(model=[], tool=[], dumps=[])
        for turn in range(first, len(load.model)):
            if is_edited and turn == first + 2:
                messages[len(messages) // 2]["role"] = "system"
            times["model"].append(timed(lambda n: messages.append(model(messages, n)), turn))
            call = messages[-1]["tool_calls"][0]["function"]
            times["tool"].append(timed(lambda *given: messages.append(tool(*given)), call, turn))
        times["dumps"] = [timed(json.dumps, messages) for _ in range(3)]

    found = {}
    with tempfile.TemporaryDirectory() as store:
        journal = runback.Journal(store)
        agent.with_options(id="r", store=store)()
        found |= {f"a recorded {kind} step": median(times[kind]) for kind in ("model", "tool")}
        journal.replay("r", agent=agent).require_match()
        found |= {f"a replayed {kind} step": median(times[kind]) for kind in ("model", "tool")}
        found["json.dumps of the request"] = median(times["dumps"])
        is_edited = True
        assert journal.replay("r", agent=agent).verdict == "drift"
    return found


def targets(options: Options) -> Iterator[Target]:
    found = apart("-m", __name__, options.load)
    print_table((f"at {_TURNS:,} turns", "ms"), found.items())
    for way in ("recorded", "replayed"):
        ratio = found[f"a {way} model step"] / found["json.dumps of the request"]
        what = f"a {way} model step at {_TURNS:,} turns / `json.dumps` of its request"
        yield Target(what, ratio, at_most=0.03)


if __name__ == "__main__":
    print(json.dumps(measure(_repeated(loads.given(sys.argv[1], 1000), _TURNS))))
