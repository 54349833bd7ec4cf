"""Reads from a run's description what expressions and judges ask about."""

from __future__ import annotations

import datetime as dt
from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

from runback.core.codec import Tree
from runback.core.log.vocabulary import REFUSED_STATUSES
from runback.core.values.nodes import tag_of
from runback.query.cost import from_position
from runback.runtime.base.configuration import find_settings
from runback.store import Store
from runback.store.reader import load

Described: TypeAlias = dict[str, Any]
"""A run or a step, as `show --json` prints it."""


class Call(NamedTuple):
    """A call of a tool, or another effect. Its fields are what an expression can name."""

    name: str
    args: Tree
    """None if the arguments were not recorded."""
    result: Tree
    status: str
    step: int


def plain(tree: Tree) -> Tree:
    """Returns a stored value without its Python types, so that a tuple equals a list."""
    tag = tag_of(tree)
    if tag == "decimal":
        return float(tree["value"])
    if tag:
        return plain(tree.get("value"))
    if isinstance(tree, dict):
        return {key: plain(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [plain(item) for item in tree]
    return tree


def tool_calls(run: Described) -> list[Call]:
    """Returns the calls that the agent made, whether they ran, were simulated or were refused."""
    calls = [_call_of(step) for step in run["steps"] if _is_tool_call(step)]
    if not (run["imported"] or any(gap["kind"] == "tools" for gap in run["gaps"])):
        return calls
    # Such a run may have no step for a tool, and only the model's reply shows the call.
    with_steps = {call.name for call in calls}
    for step in _model_steps(run):
        for asked in step["reply"]["tool_calls"]:
            if asked["name"] not in with_steps:
                calls.append(
                    Call(asked["name"], asked["arguments"], None, "unknown", step["number"])
                )
    return sorted(calls, key=lambda call: call.step)


def _is_tool_call(step: Described) -> bool:
    """A call that was refused before the agent got the model's reply has only a permission step."""
    is_refused = step["kind"] == "permission" and step["status"] in REFUSED_STATUSES
    return is_refused or step["kind"] == "tool"


def effect_steps(run: Described) -> list[Described]:
    """Returns the effects, without those that are a part of another."""
    effects = {step["number"]: step for step in run["steps"] if step["effect"]}
    outermost = (step for step in effects.values() if step["parent"] not in effects)
    return [step for step in outermost if step["kind"] != "undo"]


def effect_calls(run: Described) -> list[Call]:
    return [_call_of(step) for step in effect_steps(run)]


def _call_of(step: Described) -> Call:
    arguments = plain(step["input"])
    return Call(step["name"], arguments, plain(step["output"]), step["status"], step["number"])


def _model_steps(run: Described) -> list[Described]:
    """Returns the model calls that have a reply, without those that only wrap another."""
    steps = [step for step in run["steps"] if step["kind"] == "model"]
    wrappers = {step["parent"] for step in steps}
    return [step for step in steps if step.get("reply") and step["number"] not in wrappers]


def offered_tools(run: Described) -> set[str]:
    """Returns the names of the tools that the model was offered, as far as the run shows them."""
    names = set()
    for tool in run["conditions"]["tools"]:
        if isinstance(tool, dict):
            function = tool.get("function")
            names.add((function if isinstance(function, dict) else tool).get("name"))
    return {name for name in names if isinstance(name, str)}


def final_answer(run: Described) -> Tree:
    """Returns what the agent returned, or else the model's last words, or else what it printed.

    Returns None if the run has none of those, or was stopped before it could give its answer.
    """
    if run["status"] not in ("ok", "failed"):
        return None
    outcome = run["outcome"] or {}
    if outcome.get("value") is not None:
        return plain(outcome["value"])
    inside_tools: set[int] = set()
    for step in run["steps"]:
        if step["kind"] not in ("agent", "model") or step["parent"] in inside_tools:
            inside_tools.add(step["number"])
    for step in reversed(_model_steps(run)):
        if step["number"] in inside_tools:
            continue
        if step["reply"]["text"].strip():
            return step["reply"]["text"]
        if outcome.get("stdout"):
            break
    return outcome.get("stdout")


def figures(run: Described, store: Store | None, wanted: Collection[str]) -> dict[str, Any]:
    """Returns the run's `cost`, `tokens` and `seconds`. Each is None if it was not measured.

    A fork's figures are those of the whole run, as if its replayed steps had been live.
    """
    found: dict[str, Any] = dict.fromkeys(("cost", "tokens", "seconds"))
    if store is None or found.keys().isdisjoint(wanted):
        return found
    used = from_position(load(store, run["id"]), 0, find_settings(".").prices)
    # A trace that shows no model call does not show that there was none.
    if used.model_calls or not run["imported"]:
        found.update(cost=used.cost, tokens=used.tokens)
    is_timed = not run["imported"] or all(
        step["started"] and step["ended"] for step in run["steps"]
    )
    if is_timed and run["ended"]:
        found["seconds"] = _duration(run)
        if run["fork"]:
            found["seconds"] += max(used.seconds - _own_seconds(run), 0)
    return found


def _own_seconds(run: Described) -> float:
    """Returns the time that a fork spent in the steps that it did not replay."""
    steps = {step["number"]: step for step in run["steps"] if step["kind"] != "agent"}
    own = (step for step in steps.values() if step["number"] >= run["fork"]["at"])
    live = (step for step in own if step["origin"] != "recorded" and step["ended"])
    return sum(_duration(step) for step in live if step["parent"] not in steps)


def _duration(described: Described) -> float:
    started, ended = (dt.datetime.fromisoformat(described[key]) for key in ("started", "ended"))
    return (ended - started).total_seconds()
