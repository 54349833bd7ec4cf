"""Finds the reason for a single difference between two recordings, taken by itself."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from runback.core.codec import Tree, parse
from runback.core.compare.difference import Difference, first_difference
from runback.core.log.recording import Recording
from runback.core.policy import approvals
from runback.experiments.diff.conversations import ConversationComparer, Side
from runback.experiments.diff.presence import label, presence
from runback.experiments.diff.steps import Comparison
from runback.query.step_values import AspectReader, state_at

MEMORIES = ("memory", "retrieval")
_OF_KIND = {"model": "model", "tool": "tools", "human": "human", "checkpoint": "state"}
_OF_KIND |= dict.fromkeys(MEMORIES, "state")
_ASPECTS = {
    "model": ("model", "another model was asked"),
    "settings": ("model", "the generation settings differ"),
    "instructions": ("instructions", "the instructions differ"),
    "tools": ("tools", "the model was offered other tools"),
    "messages": ("context", "the conversation differs"),
}


class Reason(NamedTuple):
    factor: str | None
    explanation: str
    difference: Difference | None = None
    is_standing: bool = False
    """Whether it holds for a whole run, and so is one cause however many steps show it."""


class Evidence:
    def __init__(
        self, left: Recording, right: Recording, code: Collection[str], files: Collection[str]
    ) -> None:
        """`code` and `files` are the source files and the workspace's files that differ."""
        self.left = left
        self.right = right
        self._code = code
        self._aspects = AspectReader(left), AspectReader(right)
        self._conversations = ConversationComparer()
        self._read: tuple[dict[int, str], ...] = tuple(
            {
                step: path
                for verb, path, step in run.noted("files")
                if verb == "read" and path in files
            }
            for run in (left, right)
        )

    @cached_property
    def changes(self) -> set[str]:
        """The kinds of change made by the forks that lie between the two runs."""
        one = _lineage(self.left)
        other = _lineage(self.right)
        made = [(one | other)[run].launch.change for run in one.keys() ^ other.keys()]
        return {part["change"] for text in made if text for part in parse(text).values()}

    @cached_property
    def inputs(self) -> tuple[Tree, Tree]:
        return _program(self.left)[1], _program(self.right)[1]

    @cached_property
    def given(self) -> Reason | None:
        found = first_difference(*self.inputs, ("arguments",))
        return Reason("context", "the agent was given other input", None, True) if found else None

    @cached_property
    def origin(self) -> Reason:
        """Why the agent acted differently, although every step so far gave it the same result."""
        code = f"the code differs in {', '.join(self._code)}" if self._code else None
        if not code and _program(self.left)[0] != _program(self.right)[0]:
            code = "another function or program was run"
        file = self._read[0].get(0) or self._read[1].get(0)
        candidates = (
            Reason("code", code) if code else None,
            self.given,
            Reason("state", f"the agent read {file}, which differs") if file else None,
        )
        found = [reason for reason in candidates if reason]
        if len(found) == 1:
            return found[0]._replace(is_standing=True)
        several = f"{' and '.join(reason.explanation for reason in found)}; any may be why"
        nothing = "nothing recorded says why: it may be the clock, randomness or the environment"
        return Reason(None, several if found else nothing, None, True)

    def imposed(self, pair: Comparison) -> Reason | None:
        """Finds a reason for a different result in a fork, the policy, a person or the code."""
        one = pair.one
        other = pair.other
        name = pair.step.name
        if not (one and other and pair.answer):
            return None
        sides = {"A": one, "B": other}
        for side, step in sides.items():
            if step.origin == "override" and "settled" not in step.facts:
                return self._edited(pair, side)
        decisions = {side: step.facts.get("ruling") for side, step in sides.items()}
        if decisions["A"] != decisions["B"] and (not pair.request or self._authority_differs):
            side = "B" if decisions["B"] else "A"
            return Reason(
                "permissions", f"in {side}, {name} {sides[side].facts['reason']}", None, True
            )
        if pair.request:
            return None
        for side, step in sides.items():
            if by := step.facts.get("rejected_by"):
                return Reason("human", f"{by} rejected {name} in {side}")
            if approvals.is_edited(step) and one.input != other.input:
                return Reason("human", f"{step.facts['approved_by']} edited {name} in {side}")
            if "settled" in step.facts and step.origin == "override":
                return Reason("human", f"a person settled {name} in {side}")
            if step.origin == "simulated" and one.origin != other.origin:
                return Reason("tools", f"{name} was replaced by another function", None, True)
        if "waiting" in (one.status, other.status):
            by = one.facts.get("approved_by") or other.facts.get("approved_by")
            return Reason("human", f"{by} approved {name} in one run only") if by else None
        sources = one.facts.get("source"), other.facts.get("source")
        if one.version != other.version or (all(sources) and sources[0] != sources[1]):
            factor = {"model": "model", "agent": "code"}.get(one.kind, "tools")
            what = "version" if one.version != other.version else "code"
            return Reason(factor, f"the {what} of {name} differs", None, True)
        return None

    @cached_property
    def _authority_differs(self) -> bool:
        one, other = (
            (run.settings.policy_version, run.opening.identity) for run in (self.left, self.right)
        )
        return one != other

    def _edited(self, pair: Comparison, side: str) -> Reason:
        step = pair.step
        what = "edited the state at" if step.kind == "checkpoint" else "replaced the result of"
        factor = _OF_KIND.get(step.kind, "code" if step.kind == "agent" else "world")
        explanation = f"fork {side} {what} {step.name}"
        held = self.held(pair) if factor == "state" else None
        return Reason(factor, f"{explanation}; {held}" if held else explanation)

    def answered(self, pair: Comparison) -> Reason:
        """Returns why the same request got a different result."""
        one = pair.one
        other = pair.other
        name = pair.step.name
        assert one and other
        if unfinished := {one.status, other.status} - {"ok", "error"}:
            return Reason(None, f"{name} has the status {min(unfinished)} in one run")
        if one.kind == "model":
            if "error" in (one.status, other.status):
                return Reason("world", "the same request to the model failed")
            models = [step.facts.get("answered_by") for step in (one, other)]
            endpoints = {step.facts.get("endpoint") for step in (one, other)}
            if all(models) and models[0] != models[1]:
                return Reason("model", f"{models[0]} answered in A, {models[1]} in B", None, True)
            if len(endpoints) > 1 and "model" in self.changes:
                return Reason("model", "another endpoint was asked", None, True)
            return Reason("sampling", "the model gave another answer to the same request")
        if one.kind == "human":
            return Reason("human", "a person gave another answer to the same question")
        if one.kind in MEMORIES:
            return Reason("state", self.held(pair) or f"{name} holds something else")
        if file := self._read[0].get(one.number) or self._read[1].get(other.number):
            return Reason("state", f"{name} read {file}, which differs")
        return Reason("world", f"{name} gave another result for the same request")

    def held(self, pair: Comparison) -> str | None:
        """Describes what a memory, a retrieval or a checkpoint holds in one run only."""
        one = pair.one
        other = pair.other
        if not (one and other and one.status == other.status == "ok"):
            return None
        if one.kind == "checkpoint":
            return presence(state_at(self.left, one), state_at(self.right, other), "the state")
        asked = self.left.tree_or_none(one.input)
        key = label(asked.get("key", asked) if type(asked) is dict else asked)
        return presence(
            self.left.tree_or_none(one.output), self.right.tree_or_none(other.output), key
        )

    def prompted(self, pair: Comparison) -> Iterator[tuple[Reason, Tree, Tree]]:
        """Yields each aspect in which two model requests differ, with both of its values.

        The values of `messages` lack the conversation itself.
        """
        if not (pair.one and pair.other and pair.request and pair.step.kind == "model"):
            return
        before, after = map(AspectReader.read, self._aspects, (pair.one, pair.other))
        for aspect, (factor, explanation) in _ASPECTS.items():
            one = before.outline[aspect]
            other = after.outline[aspect]
            if aspect == "messages":
                sides = Side(one, before.path, before.turns), Side(other, after.path, after.turns)
                found = self._conversations.first_difference(*sides, (aspect,))
            else:
                found = first_difference(one, other, (aspect,))
            if found:
                # A path into the request itself is one that the user can look up.
                is_first = (found.expected, found.got) == (pair.request.expected, pair.request.got)
                shown = pair.request if is_first else found
                yield Reason(factor, explanation, shown, True), one, other


def _lineage(run: Recording) -> dict[str, Recording]:
    return {run.id: run, **(_lineage(run.parent) if run.parent else {})}


def _program(run: Recording) -> tuple[str | None, Tree]:
    """Returns what was run and its arguments. Scripts are told apart by hash, not here."""
    launch = run.launch
    if launch.function or launch.imported:
        return launch.function, run.tree_or_none(run.opening.input)
    words = list(launch.command[1:])
    script = run.sources.get("__main__", {}).get("file")
    for place, word in enumerate(words):
        if word in ("-c", "-m"):
            return " ".join(words[place : place + 2]), words[place + 2 :]
        if os.path.basename(word) == script:
            return None, words[place + 1 :]
    return None, words
