"""Separates the differences that are causes from those that are consequences.

A recording shows the results that the agent got and the requests that it made next, but not how one
led to the other. So a request that differs after a result that differed counts as a consequence. A
later difference is a cause only if it has evidence of its own.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from runback.core.codec import Tree
from runback.core.compare.difference import ABSENT, Difference
from runback.core.log.entries import StepRecord
from runback.core.log.vocabulary import COMPLETED_STATUSES
from runback.experiments.diff.factors import MEMORIES, Evidence, Reason
from runback.experiments.diff.steps import Cause, Comparison, Row
from runback.providers.recorded import meaning_of, reply_of

_FORCED_BY = {"model": {"model", "set"}, "instructions": {"instructions"}, "tools": {"set"}}
_LOOKBACK = 64


class _Influence(NamedTuple):
    pair: Comparison
    cause: int

    def precedes(self, later: Comparison) -> bool:
        """Steps that ran side by side cannot have followed from each other."""
        sides = (self.pair.one, later.one), (self.pair.other, later.other)
        orders = [a.ended is None or a.ended <= b.started for a, b in sides if a and b]
        return any(orders) or not orders


class _Words:
    """The words in which values differ, for each run. They identify a value inside another."""

    def __init__(self) -> None:
        self._sides: tuple[set[str], set[str]] = set(), set()

    def add(self, one: Tree, other: Tree) -> None:
        for known, words in zip(self._sides, _differing_words(one, other), strict=True):
            known.update(words)

    def account_for(self, one: Tree, other: Tree) -> bool:
        """Half is enough, since a template may put words of its own around a value."""
        apart = _differing_words(one, other)
        found = sum(len(known & words) for known, words in zip(self._sides, apart, strict=True))
        return found > 0 and 2 * found >= sum(map(len, apart))


def _differing_words(one: Tree, other: Tree) -> tuple[set[str], set[str]]:
    left = Counter(_words(one))
    right = Counter(_words(other))
    return set(left - right), set(right - left)


def _words(tree: Tree) -> Iterator[str]:
    if type(tree) is dict and tree != ABSENT:
        yield from chain.from_iterable(map(_words, tree.values()))
    elif type(tree) is list:
        yield from chain.from_iterable(map(_words, tree))
    elif type(tree) is not dict and tree is not None:
        yield from re.findall(r"\w+", str(tree).lower())


class Tracer:
    """Visits the pairs of steps in order, each before the pairs inside it."""

    def __init__(self, evidence: Evidence, pairs: Sequence[Comparison]) -> None:
        self._evidence = evidence
        self._pairs = pairs
        self._rows = [pair.row() for pair in pairs]
        self._causes: list[Cause] = []
        self._shown_at: list[list[tuple[int | None, int | None]]] = []
        self._run_wide: dict[tuple[str | None, str], int] = {}
        self._influences: list[_Influence] = []
        self._result_words = _Words()
        self._effect_words = _Words()
        self._input_words = _Words()
        self._input_words.add(*evidence.inputs)
        self._effect: int | None = None
        """The cause of the latest effect that differed."""
        self._answer: int | None = None
        """The cause of the latest answer from a person that differed."""
        self._is_rerouted = False
        """Whether the latest replies of the model called different tools."""
        self._routed: set[str] = set()
        self._last_shared = max((i for i, p in enumerate(pairs) if p.one and p.other), default=-1)

    def trace(self, outcome: Difference | None) -> tuple[list[Row], list[Cause]]:
        position = 0
        while position < len(self._pairs):
            position, _ = self._visit(position, None)
        shown = zip(self._causes, self._shown_at, strict=True)
        causes = [replace(cause, steps=tuple(steps)) for cause, steps in shown]
        if outcome and not causes:
            is_whole = self._evidence.left.is_complete and self._evidence.right.is_complete
            reason = self._evidence.origin if is_whole else Reason(None, "a run did not finish")
            causes.append(Cause(reason.factor, reason.explanation, None, None, None, outcome))
        return self._rows, causes

    def _visit(self, position: int, around: int | None) -> tuple[int, int | None]:
        """Returns the index of the next pair outside this one, and the index of its cause."""
        pair = self._pairs[position]
        upstream = self._upstream(pair, around) if pair.state != "same" else None
        imposed = self._evidence.imposed(pair)
        reasons = self._request_reasons(position, upstream)
        if imposed:
            reasons.append(imposed._replace(difference=pair.answer))
        own = [self._add(reason, pair) for reason in reasons]
        request_differs = bool(pair.request) or pair.state in ("added", "removed")
        cause = None
        if own:
            cause = own[-1]
        elif request_differs:
            cause = upstream

        end = position + 1
        inner = None
        while end < len(self._pairs) and _is_inside(self._pairs[end], pair):
            end, found = self._visit(end, around if cause is None else cause)
            if found is not None:
                inner = found

        if cause is None and pair.answer:
            cause = inner if inner is not None else self._earlier_cause(pair, upstream)
            if cause is None:
                cause = self._add(self._result_reason(pair), pair)
                own = [cause]
        if cause is None:
            return end, inner
        self._rows[position] = pair.row("cause", own[0]) if own else pair.row("consequence", cause)
        # Other instructions that got the same reply have changed nothing for the agent.
        is_inert = pair.step.kind == "model" and pair.request and not pair.answer
        if not is_inert or any(reason.factor not in _FORCED_BY for reason in reasons):
            self._remember(pair, cause)
        return end, cause

    def _upstream(self, pair: Comparison, around: int | None) -> int | None:
        recent = chain(reversed(self._influences[-_LOOKBACK:]), self._influences[:1])
        found = next((each.cause for each in recent if each.precedes(pair)), None)
        return around if found is None else found

    def _request_reasons(self, position: int, upstream: int | None) -> list[Reason]:
        """Returns the independent reasons why a request differs, or was made by only one run."""
        pair = self._pairs[position]
        evidence = self._evidence
        if pair.one and pair.other and not pair.request:
            return []
        reasons = [
            reason
            for reason, one, other in evidence.prompted(pair)
            if upstream is None or self._is_independent(reason, one, other)
        ]
        if reasons:
            return reasons
        found = pair.request
        if evidence.given and found and self._is_given(found.expected, found.got):
            return [evidence.given]
        if upstream is not None:
            return []
        lacking = evidence.right if pair.one else evidence.left
        if not found and position > self._last_shared and not lacking.is_complete:
            return [Reason(None, f"run {lacking.id} did not get this far", None, True)]
        if pair.step.kind == "checkpoint" and found and evidence.origin.factor is None:
            held = evidence.held(pair) or f"the state at {pair.step.name} differs"
            return [Reason("state", held)]
        return [evidence.origin]

    def _is_given(self, one: Tree, other: Tree) -> bool:
        return self._input_words.account_for(one, other) and not self._result_words.account_for(
            one, other
        )

    def _is_independent(self, reason: Reason, one: Tree, other: Tree) -> bool:
        """Whether an aspect of a prompt would differ even if the earlier results had not."""
        found = reason.difference
        if reason.factor not in _FORCED_BY:
            return bool(found and self._is_given(found.expected, found.got))
        if _key(reason) in self._run_wide or _FORCED_BY[reason.factor] & self._evidence.changes:
            return True
        # A call of another tool may have handed the conversation to another agent.
        signature = repr((reason.factor, found.expected, found.got) if found else None)
        if self._is_rerouted or self._result_words.account_for(one, other):
            self._routed.add(signature)
        return signature not in self._routed

    def _earlier_cause(self, pair: Comparison, upstream: int | None) -> int | None:
        """Returns the earlier cause that explains a different result for the same request."""
        assert pair.answer
        is_unfinished = any(
            step and step.status not in COMPLETED_STATUSES for step in (pair.one, pair.other)
        )
        if pair.step.kind == "agent" or is_unfinished:
            return upstream
        if "interrupts" in pair.step.facts and self._answer is not None:
            # The step gets the answer from its framework, so its input does not show the change.
            return self._answer
        is_read_back = self._effect_words.account_for(pair.answer.expected, pair.answer.got)
        return self._effect if is_read_back and pair.step.kind not in ("model", "human") else None

    def _result_reason(self, pair: Comparison) -> Reason:
        reason = self._evidence.answered(pair)
        if pair.step.kind == "agent" and reason.factor:
            return self._evidence.origin
        is_exposed = reason.factor == "world" and pair.step.kind != "model"
        if is_exposed and self._effect is not None:
            return Reason(
                None, f"{reason.explanation}, but an earlier effect differs and may be why"
            )
        return reason

    def _add(self, reason: Reason, pair: Comparison) -> int:
        index = self._run_wide.get(_key(reason), len(self._causes))
        if index == len(self._causes):
            found = reason.difference or pair.request or pair.answer
            self._causes.append(Cause(*reason[:2], *pair.numbers, pair.step.name, found))
            self._shown_at.append([])
            if reason.is_standing:
                self._run_wide[_key(reason)] = index
        self._shown_at[index].append(pair.numbers)
        return index

    def _remember(self, pair: Comparison, cause: int) -> None:
        self._influences.append(_Influence(pair, cause))
        sides = (self._evidence.left, pair.one), (self._evidence.right, pair.other)
        self._result_words.add(*(meaning_of(run, step) if step else None for run, step in sides))
        if pair.step.kind == "human":
            self._answer = cause
        if pair.step.kind == "model":
            replies = [reply_of(run, step) if step else None for run, step in sides]
            called = [
                {call.name for call in reply.tool_calls} if reply else set() for reply in replies
            ]
            self._is_rerouted = called[0] != called[1]
            return
        done = [run.tree_or_none(s.input) if s and _was_performed(s) else None for run, s in sides]
        if done[0] != done[1]:
            self._effect = cause
            self._effect_words.add(*done)


def _key(reason: Reason) -> tuple[str | None, str]:
    return reason.factor, "" if reason.factor == "context" else reason.explanation


def _was_performed(step: StepRecord) -> bool:
    is_real = step.origin != "simulated" or step.kind in MEMORIES
    return step.effect and is_real and step.status not in ("denied", "withheld", "waiting")


def _is_inside(inner: Comparison, outer: Comparison) -> bool:
    sides = (inner.one, outer.one), (inner.other, outer.other)
    return any(a and b and a.parent == b.number for a, b in sides)
