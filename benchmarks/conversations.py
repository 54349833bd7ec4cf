"""What reading a conversation costs, and reading one that is ten times as long."""

from __future__ import annotations

import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from statistics import median
from typing import Any

import runback
from benchmarks.targets import Options, Target, apart
from benchmarks.timing import peak_megabytes, print_table
from runback.cli import main

_LENGTHS = (200, 2000)
_WORDS = ("order", "refund", "the", "of", "parcel", "was", "sent", "late", "and", "to", "card")
_MEMORY = "show --json, peak resident MB"


def _messages(length: int, *, parts_halfway: bool) -> list[dict[str, Any]]:
    chance = random.Random(0)

    def said(role: str) -> dict[str, Any]:
        return {"role": role, "content": " ".join(chance.choices(_WORDS, k=40))}

    messages = [said("system"), said("user")]
    for turn in range(1, length // 2):
        if parts_halfway and turn == length // 4:
            chance.seed(1)
        if turn % 5 == 0:
            messages += [said("assistant"), said("user")]
            continue
        function = {"name": "look_up", "arguments": json.dumps({"order": chance.randrange(10**6)})}
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        messages.append({**said("assistant"), "tool_calls": [call]})
        messages.append({**said("tool"), "tool_call_id": call["id"]})
    return messages


def _run(store: str, *words: str) -> float:
    """Runs a command in this process, and returns its processor time in milliseconds."""
    start = time.process_time()
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), suppress(SystemExit):
        main(["--store", store, *words])
    return (time.process_time() - start) * 1000


def _commands(store: str, length: int) -> dict[str, tuple[str, ...]]:
    """Imports two conversations of this length, and returns the commands that read them."""
    ids = []
    for parts_halfway in (False, True):
        file = Path(store, "conversation.json")
        file.write_text(json.dumps({"messages": _messages(length, parts_halfway=parts_halfway)}))
        ids += runback.Journal(store).import_(file).added
    commands = {name: (name, ids[0]) for name in ("show", "review", "triage", "claims")}
    return {"diff": ("diff", *ids), **commands}


def targets(options: Options) -> Iterator[Target]:
    found: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as short, tempfile.TemporaryDirectory() as long:
        stores = {
            store: _commands(store, length)
            for store, length in zip((short, long), _LENGTHS, strict=True)
        }
        for name in stores[short] if options.all else ("diff", "show"):
            # The first round loads the command's code, and is left out.
            rounds = [
                [_run(store, *commands[name]) for store, commands in stores.items()]
                for _ in range(1 + options.repeat)
            ]
            found[f"{name}, CPU ms"] = list(map(median, zip(*rounds[1:], strict=True)))
        found[_MEMORY] = [
            apart("-m", __name__, store, *commands["show"], "--json")
            for store, commands in stores.items()
        ]
    growth = {name: large / small for name, (small, large) in found.items()}
    rows = ((name, *found[name], growth[name]) for name in found)
    print_table(("messages", *(f"{length:,}" for length in _LENGTHS), "growth"), rows)
    for name in ("diff", "show"):
        what = f"`{name}` of a conversation ten times as long, in time"
        yield Target(what, growth[f"{name}, CPU ms"], at_most=12)
    yield Target("`show --json` of the same, in memory", growth[_MEMORY], at_most=3)


if __name__ == "__main__":
    _run(*sys.argv[1:])
    print(peak_megabytes())
