"""What importing a file of spans takes, beside only parsing the file."""

from __future__ import annotations

import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import runback
from benchmarks.targets import Options, Target, apart
from benchmarks.timing import peak_megabytes, print_table, timed

_TURNS = 8
_WORDS = ("order", "refund", "the", "of", "parcel", "was", "sent", "late", "Zoë", "and", "to", "📦")
"""One character outside Latin-1 makes Python hold all of a text in wider ones."""


def _span(trace: int, number: int, attributes: dict[str, str | int]) -> dict[str, Any]:
    started = (1_750_000_000 + trace * 100 + number) * 10**9
    values = {
        key: {"stringValue" if isinstance(value, str) else "intValue": str(value)}
        for key, value in attributes.items()
    }
    return {
        "traceId": f"{trace:032x}",
        "spanId": f"{number:016x}",
        "parentSpanId": f"{1:016x}" if number > 1 else "",
        "name": attributes["operation.name"],
        "startTimeUnixNano": str(started),
        "endTimeUnixNano": str(started + (10**8 if number > 1 else 99 * 10**9)),
        "attributes": [{"key": f"gen_ai.{key}", "value": value} for key, value in values.items()],
    }


def _spans(trace: int) -> Iterator[dict[str, Any]]:
    """An agent's conversation, each prompt of which repeats the one before."""
    chance = random.Random(trace)

    def text() -> str:
        return " ".join(chance.choices(_WORDS, k=100))

    yield _span(trace, 1, {"operation.name": "invoke_agent", "agent.name": "desk"})
    messages: list[object] = [{"role": "user", "parts": [{"type": "text", "content": text()}]}]
    for turn in range(1, _TURNS + 1):
        call, given, result = f"call_{turn}", {"order": turn}, text()
        asking = {"type": "tool_call", "id": call, "name": "look_up", "arguments": given}
        reply = {"role": "assistant", "parts": [{"type": "text", "content": text()}, asking]}
        chat: dict[str, str | int] = {
            "operation.name": "chat",
            "request.model": "m-1",
            "usage.input_tokens": 250 * turn,
            "usage.output_tokens": 120,
            "input.messages": json.dumps(messages, ensure_ascii=False),
            "output.messages": json.dumps([reply], ensure_ascii=False),
        }
        yield _span(trace, 2 * turn, chat)
        tool: dict[str, str | int] = {
            "operation.name": "execute_tool",
            "tool.name": "look_up",
            "tool.call.id": call,
            "tool.call.arguments": json.dumps(given),
            "tool.call.result": result,
        }
        yield _span(trace, 2 * turn + 1, tool)
        answer = {"type": "tool_call_response", "id": call, "response": result}
        messages += [reply, {"role": "tool", "parts": [answer]}]


def make_file(path: Path, megabytes: int, *, is_by_line: bool) -> int:
    """OTLP JSON: one request in all, or one a line for each trace. Gives the number of traces."""
    start, end = b'{"resourceSpans":[{"scopeSpans":[{"spans":[', b"]}]}]}\n"
    traces = 0
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            file.write(start if not traces else end + start if is_by_line else b",")
            traces += 1
            file.write(json.dumps(list(_spans(traces)), ensure_ascii=False).encode()[1:-1])
        file.write(end)
    return traces


def measure(megabytes: int, *, is_by_line: bool, repeat: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "spans.json")
        traces = make_file(file, megabytes, is_by_line=is_by_line)
        samples = [apart("-m", __name__, file) for _ in range(repeat)]
    assert all(sample.pop("runs") == traces for sample in samples)
    return {name: median(sample[name] for sample in samples) for name in samples[0]}


def targets(options: Options) -> Iterator[Target]:
    found = {"OTLP JSON, 20 MB": measure(20, is_by_line=False, repeat=options.repeat)}
    usual = found["OTLP JSON, 20 MB"]
    if options.all:
        found["OTLP JSON, 200 MB"] = measure(200, is_by_line=False, repeat=1)
        for size in (20, 200):
            found[f"JSON Lines, {size} MB"] = measure(size, is_by_line=True, repeat=1)
    print_table(("a trace file", *usual), ((name, *got.values()) for name, got in found.items()))
    ratio = usual["import, seconds"] / usual["json.loads, seconds"]
    yield Target("importing OTLP JSON / `json.loads` of the same file", ratio, at_most=10)


def _parse(file: Path) -> None:
    with file.open("rb") as lines:
        for line in lines:
            json.loads(line)


def _alone(file: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as store:
        journal = runback.Journal(store)
        start = time.perf_counter()
        runs = journal.import_(file).added
        seconds = time.perf_counter() - start
        peak = peak_megabytes()
        indexing = timed(lambda: journal.runs(search="parcel", limit=1))
    return {
        "runs": len(runs),
        "import, seconds": seconds,
        "peak resident, MB": peak,
        "the first search, seconds": indexing / 1000,
        "json.loads, seconds": timed(_parse, file) / 1000,
    }


if __name__ == "__main__":
    print(json.dumps(_alone(Path(sys.argv[1]))))
