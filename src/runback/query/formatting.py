"""Formats recorded values, counts and durations as short text."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from runback.core.compare.difference import ABSENT, first_difference
from runback.core.records import Run
from runback.core.scores import Score, score_text
from runback.core.values.nodes import TAG, Tree

if TYPE_CHECKING:
    from runback.query.intervals import Shift

_CONTEXT = 30

DECISIONS = {
    "edited": "approved with edits",
    "withdrawn": "approval taken back",
    "done": "settled as done",
    "not_done": "settled as not done",
    "undone": "undone by hand",
}
"""How to say what a person decided, where the decision's own name does not say it."""


def brief(tree: Tree, limit: int = 200) -> str:
    """Formats a value on one line, much as Python would print it."""
    line = ""
    for piece in _pieces(tree, limit):
        line += piece
        if len(line) > limit:
            return shortened(line, limit)
    return line


def _pieces(tree: Tree, limit: int) -> Iterator[str]:
    if tree == ABSENT:
        yield "(nothing)"
    elif isinstance(tree, dict) and TAG in tree:
        name = str(tree.get("class", tree[TAG])).rpartition(":")[2]
        yield f"{name}("
        yield from _pieces(tree.get("message", tree.get("value")), limit)
        yield ")"
    elif isinstance(tree, dict | list):
        yield "{" if isinstance(tree, dict) else "["
        for index, item in enumerate(tree):
            yield ", " if index else ""
            if isinstance(tree, dict):
                yield f"{item if item.isidentifier() else json.dumps(item)}: "
            yield from _pieces(tree[item] if isinstance(tree, dict) else item, limit)
        yield "}" if isinstance(tree, dict) else "]"
    else:
        yield json.dumps(tree[: limit + 1] if isinstance(tree, str) else tree, ensure_ascii=False)


def both_sides(expected: Tree, got: Tree) -> tuple[str, str]:
    """Formats two values. Long texts are shortened to the place where they first differ."""
    if isinstance(expected, str) and isinstance(got, str):
        start = sum(1 for _ in takewhile(bool, map(str.__eq__, expected, got))) - _CONTEXT
        if start > 0:
            return brief("…" + expected[start:], 100), brief("…" + got[start:], 100)
    return brief(expected), brief(got)


def call(name: str, arguments: Tree, limit: int = 80) -> str:
    if not isinstance(arguments, dict) or TAG in arguments:
        return f"{name}({brief(arguments)})"
    listed = (f"{one_line(key)}={brief(value, limit)}" for key, value in arguments.items())
    return f"{one_line(name)}({', '.join(listed)})"


def reply(message: Mapping[str, Any]) -> str:
    calls = [call(each["name"], each["arguments"]) for each in message["tool_calls"]]
    return ", ".join(calls) or brief(message["text"])


def outcome(result: Mapping[str, Tree] | None) -> str:
    from runback.query.flags import as_flags

    if not result:
        return "none"
    if "stopped" in result:
        return f"stopped: {as_flags(str(result['stopped']))}"
    if "exit_code" in result:
        last = result["stdout"].strip().rpartition("\n")[2]
        raised = f" ({result['error'].rpartition(':')[2]})" if "error" in result else ""
        printed = f", last printed {brief(last)}" if last else ""
        return f"exit {result['exit_code']}{raised}{printed}"
    if "error" in result:
        return f"raised {brief(result['error'])}"
    return f"returned {brief(result['value'])}" if "value" in result else "none"


def tokens(usage: Mapping[str, Any]) -> str:
    sides = {"in": usage.get("input_tokens"), "out": usage.get("output_tokens")}
    known = " + ".join(f"{number:,} {side}" for side, number in sides.items() if number is not None)
    if not known:
        return "tokens not reported" + (f" ({usage['absent']})" if "absent" in usage else "")
    missing = usage.get("calls_without_counts")
    return f"{known} tokens" + (f" (not reported for {count(missing, 'call')})" if missing else "")


def shift(difference: Shift) -> str:
    if difference.estimate is None:
        return "not known"
    estimate, low, high = map(points, (difference.estimate, difference.low, difference.high))
    return f"{estimate} points (95% interval {low} to {high})"


def points(share: float) -> str:
    """Formats a difference in percentage points. One that is not zero never looks like zero."""
    return f"{100 * share:+.1g}" if abs(share) < 0.01 else f"{100 * share:+.0f}"


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def shortened(content: str, limit: int) -> str:
    """Returns at most `limit` characters, with an ellipsis if some were cut off."""
    return content if len(content) <= limit else content[: limit - 1] + "…"


def one_line(content: str) -> str:
    return " ".join(content.split())


def kept(run: Run) -> str | None:
    """Says what retention has left of a run and whether it is pinned, unless all is as usual."""
    words = []
    if run.kept in ("hashes", "metadata"):
        words.append(f"{run.kept} only")
    elif run.kept == "erased":
        words.append("erased")
    if run.is_pinned:
        words.append("pinned")
    return ", ".join(words) or None


def change(part: Mapping[str, Any]) -> str:
    """Describes one change of a fork, as it follows the word "changed"."""
    name = part.get("name")
    to = part["to"]
    reads = "every read" if name == "*" else name
    place = f" at {part['endpoint']}" if part.get("endpoint") else ""
    return {
        "result": f"the result, to {brief(to)}",
        "state": f"the state at {name}, to {brief(to)}",
        "model": f"the model, to {to}{place}",
        "set": f"the setting {name}, to {brief(to)}",
        "instructions": f"the instructions, to {brief(to, 80)}",
        "resample": "the model's answers, asked again",
        "fresh": "the model's answers and the reads, all live",
        "refresh": f"the results of {reads}, fetched live",
        "tool": f"the tool {name}, to {to}",
        "policy": f"the policy, to {to}",
        "fault": f"the step, to have the fault {to}",
        "swap": "some results, to those of another run",
        "code": "the code, to the current version",
    }[part["change"]]


def decision(made: Tree) -> str:
    if made is None:
        return "none"
    if "tool_calls" in made:
        return reply(made)
    return called(made) if "name" in made else brief(made["output"])


def effects(calls: Tree) -> str:
    def ending(effect: Tree) -> str:
        origins = {"live": "performed", "recorded": "from the recording", "override": "overridden"}
        if effect["status"] != "ok":
            return "failed" if effect["status"] == "error" else str(effect["status"])
        if effect["is_contained"]:
            return "contained"
        return origins.get(effect["origin"], str(effect["origin"]))

    return "; ".join(f"{called(effect)} [{ending(effect)}]" for effect in calls) or "none"


def effect_difference(difference: Mapping[str, Any]) -> tuple[str, str]:
    """Says what the same call of an effect did in the recording, and what it did in the fork."""
    before, after = difference["before"], difference["after"]
    results = brief(before["result"]), brief(after["result"])
    found = first_difference(before["result"], after["result"])
    if found and results[0] == results[1]:
        place = f"{found.path}: " if found.path else ""
        expected, got = both_sides(found.expected, found.got)
        results = place + expected, place + got

    def describe(side: Mapping[str, Any], result: str) -> str:
        endings = {"ok": f"returned {result}", "error": f"raised {result}"}
        writes = {True: ", and wrote to a file or a database", False: ", and wrote nothing"}
        ending = endings.get(side["status"], "asked a person")
        return f"{one_line(difference['name'])} {ending}{writes.get(side['writes'], '')}"

    return describe(before, results[0]), describe(after, results[1])


def called(step: Tree) -> str:
    return call(step["name"], step["input"])


def giver(score: Score) -> str:
    """Says who or what gave a score."""
    forms = {
        "person": "{}",
        "check": "check: {}",
        "model": "model-labelled: {}",
        "agent": "the agent",
        "import": "imported: {}",
    }
    return forms[score.source].format(score.by)


def score_line(score: Score) -> str:
    """Describes a score on one line, with the start of its reason."""
    import textwrap

    line = score_text(score)
    if score.step:
        line += f" at step {score.step}"
    line += f" ({giver(score)})"
    if score.reason:
        line += f"  {textwrap.shorten(score.reason, 100, placeholder='…')}"
    return line


def listed_scores(scores: Sequence[Score]) -> dict[str, bool]:
    """Returns the scores for a run's line in a list, each with whether it is failing.

    The failing scores come first. Of the others, those of single steps are left out.
    """
    listed = {score_text(score): True for score in scores if score.is_failing}
    for score in scores:
        if score.step is None:
            listed.setdefault(score_text(score), False)
    return listed
