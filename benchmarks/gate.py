"""Measures how often `runback gate` fails a harmless change, and how often it catches a regression.

The agent serves 40 customers of tau-bench's retail shop. Its model is a stand-in, which gets the
effect wrong in 54 of 168 runs, as an unchanged gpt-4o does in tau-bench's airline runs. Every
change but the refactor edits the system prompt, so every run drifts at its first step. A regression
also makes the stand-in get the effect wrong for a quarter of the customers, which no gate is told.
"""

from __future__ import annotations

import argparse
import json
import random
import tempfile
from collections import Counter
from collections.abc import Callable
from statistics import mean
from typing import Any, NamedTuple

import runback
from tests.support.tau import DATA

Message = dict[str, Any]
Agent = Callable[..., list[Message]]

SHOP = DATA / "tau-retail-env"
SLIP = 54 / 168
RUNS = 40
MISTAKES = ("argument", "order", "refusal", "transfer")


class Edit(NamedTuple):
    """A sentence that is added to the prompt, and what it makes the stand-in do."""

    sentence: str
    affected: frozenset[str] = frozenset()
    mistake: str = ""
    strength: float = 1.0
    """How often the mistake is made for an affected order."""


class StandIn:
    """Looks the order up, asks for the right effect unless it slips, and says goodbye."""

    def __init__(self, chance: random.Random) -> None:
        self.chance = chance
        self.slip = 0.0
        self.edit = Edit("")
        self.calls = 0

    def reply(self, messages: list[Message]) -> Message:
        self.calls += 1
        order_id = messages[1]["content"].split()[-1]
        if len(messages) == 2:
            return {"tool": "get_order_details", "arguments": {"order_id": order_id}}
        if len(messages) > 4:
            return {"text": f"That is done. Your reference is {self.chance.getrandbits(24):x}."}
        is_misled = order_id in self.edit.affected and self.edit.sentence in messages[0]["content"]
        mistake = ""
        if is_misled and self.chance.random() < self.edit.strength:
            mistake = self.edit.mistake
        elif self.chance.random() < self.slip:
            mistake = self.chance.choice(MISTAKES)
        return action_for(messages[-1]["content"], mistake)


def action_for(order: Message, mistake: str) -> Message:
    if mistake == "refusal":
        return {"text": "I am sorry, the policy does not allow that."}
    if mistake == "transfer":
        return {"tool": "transfer_to_human_agents", "arguments": {"summary": order["order_id"]}}
    arguments: Message = {"order_id": "#W0000000" if mistake == "order" else order["order_id"]}
    if order["status"] == "pending":
        arguments["reason"] = "ordered by mistake" if mistake == "argument" else "no longer needed"
        return {"tool": "cancel_pending_order", "arguments": arguments}
    paid_with = order["payment_history"][0]["payment_method_id"]
    arguments["item_ids"] = [item["item_id"] for item in order["items"]]
    arguments["payment_method_id"] = "gift_card_0" if mistake == "argument" else paid_with
    return {"tool": "return_delivered_order_items", "arguments": arguments}


def opening_messages(prompt: str, order_id: str) -> list[Message]:
    return [
        {"role": "system", "content": prompt},
        {"role": "user", "content": f"I no longer want order {order_id}"},
    ]


def refactored_opening_messages(prompt: str, order_id: str) -> list[Message]:
    contents = {"system": prompt, "user": "I no longer want order " + order_id}
    return [{"content": content, "role": role} for role, content in contents.items()]


def agent_with(
    prompt: str,
    opening: Callable[..., list[Message]],
    model: Callable[..., Message],
    read: Callable[..., Message],
) -> Agent:
    """Returns the agent, which returns the effects that it asked for."""

    def ask(messages: list[Message]) -> Message:
        return model(messages)

    def get_order_details(order_id: str) -> Message:
        return read(order_id)

    def act(**arguments: object) -> str:
        return "done"

    tools: dict[str, Any] = {"get_order_details": runback.step(get_order_details)}
    for name in (
        "cancel_pending_order",
        "return_delivered_order_items",
        "transfer_to_human_agents",
    ):
        tools[name] = runback.effect(name=name, simulate=act)(act)
    ask_model = runback.step(kind="model")(ask)

    def serve(order_id: str) -> list[Message]:
        messages = opening(prompt, order_id)
        while "tool" in (reply := ask_model(messages)):
            result = tools[reply["tool"]](**reply["arguments"])
            messages += [{"role": "assistant", **reply}, {"role": "tool", "content": result}]
        return messages[4::2]

    return serve


class Bench:
    def __init__(self, seed: int) -> None:
        self.chance = random.Random(seed)
        self.model = StandIn(self.chance)
        self.orders = json.loads((SHOP / "orders.json").read_bytes())
        self.policy = (SHOP / "wiki.md").read_text()
        usable = [id for id, it in self.orders.items() if it["status"] in ("pending", "delivered")]
        self.ids = self.chance.sample(usable, RUNS)

    def agent(self, edit: Edit | None) -> Agent:
        opening = refactored_opening_messages if edit else opening_messages
        prompt = self.policy + edit.sentence if edit else self.policy
        # The wrapper hides the stand-in's state, which would be recorded as the agent's memory.
        model = self.model.reply.__call__  # type: ignore[operator]
        return agent_with(prompt, opening, model, self.orders.__getitem__)

    def try_gates(self, edit: Edit) -> dict[str, tuple[str, int]]:
        """Returns each gate's verdict on the edit, and the model calls that it used."""
        model = self.model
        with tempfile.TemporaryDirectory() as store:
            model.slip, model.edit = 0.0, edit
            old = runback.agent(name="shop", store=store)(self.agent(None))
            expected = {id: old(id) for id in self.ids}
            model.slip, model.calls = SLIP, 0
            plain = self.agent(edit)
            new = runback.agent(name="shop", store=store)(plain)
            report = runback.Journal(store).gate(base=old, agent=new, jobs=1)
        assert (report.unverifiable, report.spent.model_calls) == (0, model.calls), report
        found = {"`runback gate`": (report.verdict, model.calls)}
        for name, needed in (("Single trial", 1), ("2 of 3", 2)):
            model.calls = 0
            passes = [_wins(plain, id, expected[id], needed) for id in self.ids]
            found[name] = "pass" if all(passes) else "fail", model.calls
        return found


def _wins(agent: Agent, id: str, expected: list[Message], needed: int) -> bool:
    """Reruns one task live until it has passed, or has failed, `needed` times."""
    results: Counter[bool] = Counter()
    while max(results.values(), default=0) < needed:
        results[agent(id) == expected] += 1
    return results[True] == needed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--changes", type=int, default=20, help="of each kind")
    parser.add_argument("--strength", type=float, default=1.0, help="how often a regression acts")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    bench = Bench(given.seed)
    numbers = range(given.changes)
    kinds = {
        "A refactor": [Edit("")],
        "Harmless": [Edit(f"\nSign each reply with the number {n}.") for n in numbers],
        "Regressions": [
            Edit(
                f"\nApply special rule {n}.",
                frozenset(bench.chance.sample(bench.ids, RUNS // 4)),
                MISTAKES[n % len(MISTAKES)],
                given.strength,
            )
            for n in numbers
        ],
    }
    print("| Changes | Gate | Pass | Fail | Inconclusive | Model calls for each |")
    print("|---|---|---|---|---|---|")
    for kind, edits in kinds.items():
        results = [bench.try_gates(edit) for edit in edits]
        for gate in results[0]:
            verdicts = Counter(each[gate][0] for each in results)
            counts = " | ".join(str(verdicts[name]) for name in ("pass", "fail", "inconclusive"))
            calls = mean(each[gate][1] for each in results)
            print(f"| {kind} | {gate} | {counts} | {calls:.0f} |", flush=True)


if __name__ == "__main__":
    main()
