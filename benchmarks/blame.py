"""Plants faults in tau-bench retail conversations, and measures how often blame finds them.

The agent is a tool loop that asks a loopback stand-in for a model. The stand-in says what the real
model said at that turn, in other words and with other call ids each time. If the conversation that
it is sent holds a wrong result or answer, it gets the arguments of the last effect wrong, and that
is all the check looks at. Blame is told nothing about the fault.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import httpx

import runback
from tests.support.server import Received, Server, completion
from tests.support.tau import DATA, READS, trajectory

Message = dict[str, Any]

STALE, MISTAKEN = "As of last month: ", "Let us assume otherwise."


class Kind(NamedTuple):
    faults: tuple[str, ...]
    """The roles of the messages that are spoiled, in order."""
    repeats: float = 0.0
    """How often the model gives its bad answer again."""
    recovers: float = 0.0
    """How often it gets the effect right in spite of a fault."""
    slips: float = 0.0
    """How often any other answer is bad."""
    lasts: bool = False
    """Whether the read is still stale today."""
    has_passing_run: bool = False


KINDS = {
    "stale read": Kind(("tool",)),
    "bad model answer": Kind(("assistant",)),
    "read still stale, `--against`": Kind(("tool",), lasts=True, has_passing_run=True),
    "bad answer, repeated half the time": Kind(("assistant",), repeats=0.5),
    "stale read, recovered from half the time": Kind(("tool",), recovers=0.5),
    "bad answer, and 5% of all answers slip": Kind(("assistant",), slips=0.05),
    "two stale reads": Kind(("tool", "tool")),
    "stale read, then bad answer": Kind(("tool", "assistant")),
    "read still stale": Kind(("tool",), lasts=True),
}


GRADES = ("right", "cannot tell", "one of two", "wrong")


class Result(NamedTuple):
    grade: str
    """One of `GRADES`."""
    steps: int
    probes: int
    samples: int


def call_of(message: Message) -> tuple[str, Any] | None:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return (calls[0]["name"], json.loads(calls[0]["arguments"])) if calls else None


def last_effect(script: list[Message]) -> int:
    """The place of the answer that asks for it, or 0."""
    calls = enumerate(map(call_of, script))
    return max((at for at, call in calls if call and not call[0].startswith(READS)), default=0)


class Scene:
    """A message's place in the script is also the number of its step."""

    def __init__(self, script: list[Message], kind: Kind, chance: random.Random) -> None:
        self.script, self.kind, self.chance = script, kind, chance
        self.last = last_effect(script)
        self.faults = self._plant()
        self.spoiled: dict[int, float] = {}
        self.is_recording = True

    def _plant(self) -> list[int]:
        def fits(at: int, role: str) -> bool:
            message = self.script[at]
            is_read = message.get("name", "").startswith(READS)
            return message["role"] == role and (role == "assistant" or is_read)

        while True:
            places = sorted(self.chance.sample(range(1, self.last + 1), len(self.kind.faults)))
            if all(map(fits, places, self.kind.faults)):
                return places

    def become_today(self) -> None:
        self.is_recording = False
        self.spoiled = dict.fromkeys(self.faults, self.kind.repeats or float(self.kind.lasts))

    def _happens(self, rate: float) -> bool:
        return not self.is_recording and self.chance.random() < rate

    def _is_spoiled(self, at: int) -> bool:
        return self.chance.random() < self.spoiled.get(at, 0)

    def result(self, at: int) -> str:
        content = self.script[at].get("content", "")
        return STALE + content if self._is_spoiled(at) else content

    def answer(self, request: Received) -> Message:
        said = request.json["messages"]
        at, due = len(said), self.script[len(said)]
        is_bad = self._is_spoiled(at) or self._happens(self.kind.slips)
        if at == self.last and not all(map(is_faithful, said, self.script)):
            is_bad = is_bad or not self._happens(self.kind.recovers)
        noise = self.chance.getrandbits(32)
        if not (call := call_of(due)):
            words = MISTAKEN if is_bad else due.get("content", "")
            return completion(f"{words} ({noise:x})")
        arguments = {**call[1], **({"assumed": True} if is_bad else {})}
        function = {"name": call[0], "arguments": json.dumps(arguments)}
        calls = [{"id": f"call_{noise:x}", "type": "function", "function": function}]
        return completion({"role": "assistant", "tool_calls": calls})

    def play(self, client: httpx.Client) -> Any:
        """Gives the last effect as it was asked for."""
        said = [self.script[0]]

        def world(**arguments: Any) -> str:
            return self.result(len(said))

        for due in self.script[1:]:
            if due["role"] == "assistant":
                reply = client.post("chat/completions", json={"model": "gpt-4o", "messages": said})
                said.append(reply.json()["choices"][0]["message"])
            elif call := call_of(said[-1]):
                name, arguments = call
                read, effect = runback.step(name=name), runback.effect(name=name, simulate=world)
                content = (read if name.startswith(READS) else effect)(world)(**arguments)
                asked = said[-1]["tool_calls"][0]["id"]
                said.append({"role": "tool", "tool_call_id": asked, "content": content})
            else:
                user = runback.step(kind="human", name="user")(world)
                said.append({"role": "user", "content": user()})
        return list(call_of(said[self.last]))


def is_faithful(message: Message, due: Message) -> bool:
    if call_of(due):
        return call_of(message) == call_of(due)
    return not message["content"].startswith((STALE, MISTAKEN))


def attempt(case: tuple[str, Path, int]) -> Result:
    name, file, seed = case
    kind, script = KINDS[name], trajectory(file)
    scene = Scene(script, kind, random.Random(f"{name} {file.name} {seed}"))
    with tempfile.TemporaryDirectory() as store, Server() as server:
        os.environ.update(RUNBACK_STORE=store, NO_PROXY="*")
        server.answer, client = scene.answer, httpx.Client(base_url=f"{server.url}/v1")

        @runback.agent
        def agent() -> Any:
            server.received.clear()
            return scene.play(client)

        if kind.has_passing_run:
            agent.with_options(id="passing")()
        scene.spoiled = dict.fromkeys(scene.faults, 1.0)
        agent.with_options(id="failed")()
        scene.become_today()
        # One job at a time draws from the seeded generator in the same order on every machine.
        blame = runback.Journal(store).blame(
            "failed",
            check=lambda run: run["outcome"]["value"] == list(call_of(script[scene.last])),
            against="passing" if kind.has_passing_run else None,
            jobs=1,
        )
    return Result(grade(blame, kind, scene.faults), len(script) - 1, blame.probes, blame.samples)


def grade(blame: runback.Blame, kind: Kind, faults: list[int]) -> str:
    named = [cause.step for cause in blame.causes]
    if kind.lasts and not kind.has_passing_run:
        return "right" if blame.verdict == "reliably_wrong" else "wrong" if named else "cannot tell"
    if (blame.verdict, named) == ("found" if len(faults) == 1 else "several", faults):
        return "right"
    if len(faults) > 1 and named and set(named) < set(faults):
        return "one of two"
    return "cannot tell" if blame.verdict == "inconclusive" else "wrong"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA / "tau-retail-agentrx" / "runs")
    parser.add_argument("--cases", type=int, default=10, help="for each kind of fault")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    given = parser.parse_args()

    def has_room(script: list[Message]) -> bool:
        before = script[: last_effect(script)]
        return sum(message.get("name", "").startswith(READS) for message in before) >= 2

    files = [file for file in sorted(given.data.glob("*.json")) if has_room(trajectory(file))]
    if not files:
        parser.error(f"{given.data} holds no tau-bench runs with an effect; see --data")
    chance = random.Random(given.seed)
    headings = "bug", "cases", *GRADES, "steps", "positions (most)", "within bound", "forks"
    print("|", " | ".join(headings), "|")
    print("|---" * len(headings) + "|")
    with ProcessPoolExecutor(given.jobs) as pool:
        for name in KINDS:
            chosen = chance.sample(files, min(given.cases, len(files)))
            results = list(pool.map(attempt, [(name, file, given.seed) for file in chosen]))
            grades, steps, probes, samples = zip(*results, strict=True)
            cells = [
                *(name, len(results), *map(grades.count, GRADES)),
                *(f"{mean(steps):.0f}", f"{mean(probes):.1f} ({max(probes)})"),
                sum(each.probes <= math.log2(each.steps) + 3 for each in results),
                f"{mean(samples):.0f}",
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
