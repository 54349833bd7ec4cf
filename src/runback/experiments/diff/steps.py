"""Compares two runs step by step, and defines the report of a diff."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeAlias

import msgspec

from runback.core.codec import Tree, parse
from runback.core.compare.difference import ABSENT, Difference, first_difference
from runback.core.compare.volatile import Volatile
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.policy import approvals
from runback.core.replay.verdict import outcome_difference
from runback.core.series.requests import RequestReader
from runback.core.values.hashing import NOT_CAPTURED, Ref
from runback.core.values.nodes import join_path
from runback.experiments.diff.alignment import align
from runback.experiments.diff.conversations import ConversationComparer, Side
from runback.query.step_values import state_at

Meaning: TypeAlias = Callable[[Recording, StepRecord], Tree]
"""Gives a step's output without what differs on every call, such as ids and dates."""

# A provider generates these ids for each reply, and the next request repeats them.
_CALL_ID = re.compile(
    r"(\.(tool_call_id|call_id|tool_use_id)"
    r"|(\.(tool_calls|content|input)\[\d+\]|\.function(Call|Response))\.id)$"
)
_DETAILS: dict[str, str | tuple[str, ...]] = {
    "http": "headers",
    "model": "headers",
    "process": ("env", "chdir"),
    "tool": "_meta",
}
"""The part of each kind's input that only a run with `Launch.has_details` holds."""


class Row(msgspec.Struct, frozen=True):
    """Two steps that correspond, or one that has no counterpart."""

    left: int | None
    right: int | None
    kind: str
    name: str
    state: str
    """`same`, `changed`, `removed` (left only), `added` (right only), or `unknown` if no
    difference shows but content is missing."""
    difference: Difference | None = None
    role: str | None = None
    """`cause` or `consequence`, if the steps differ."""
    cause: int | None = None
    """The index in `causes` of the row's own cause, or of the nearest that it follows from."""


class Cause(msgspec.Struct, frozen=True):
    """A difference that no earlier one accounts for."""

    factor: str | None
    """None where the recordings do not show which it is."""
    explanation: str
    left: int | None
    right: int | None
    """The steps at which it first shows. Both are None if only the outcome shows it."""
    name: str | None
    difference: Difference | None
    steps: tuple[tuple[int | None, int | None], ...] = ()
    """Every pair of steps at which it shows, as another model does at each call."""


class Diff(msgspec.Struct, frozen=True):
    """How two runs differ and why, as `Journal.diff` returns it.

    Attributes:
        left: The id of the first run.
        right: The id of the second run.
        rows: Every step of both runs, paired where they correspond.
        first: The row at which the first cause shows, if there is one.
        outcome: The first difference between the outcomes, if there is one.
        factors: The distinct factors of the causes, such as `model` or `code`, in order.
        causes: The differences that no earlier difference explains.
        changed_files: The source files that differ, whether or not that had any effect.
        uncompared: The left run's steps that were compared only in part, as content is missing.
        is_outcome_compared: False if either outcome is not available.
    """

    left: str
    right: str
    rows: tuple[Row, ...]
    first: Row | None
    outcome: Difference | None
    factors: tuple[str, ...]
    causes: tuple[Cause, ...]
    changed_files: tuple[str, ...]
    uncompared: tuple[int, ...] = ()
    is_outcome_compared: bool = True

    @property
    def first_difference(self) -> dict[str, Any] | None:
        """The first difference as a dict, or None if the runs are the same."""
        row = self.first
        found = row.difference if row else self.outcome
        if not row and not found:
            return None
        return {
            "step": (row.left or row.right) if row else None,
            "left": row.left if row else None,
            "right": row.right if row else None,
            "name": row.name if row else None,
            "reason": row.state if row else "outcome",
            **msgspec.structs.asdict(found or Difference("", None, None)),
        }

    def to_json(self) -> dict[str, Any]:
        """Returns the report as `runback diff --json` prints it."""
        fields = msgspec.to_builtins(self)
        del fields["first"]
        return {"first_difference": self.first_difference, **fields}


class Comparison(msgspec.Struct, frozen=True):
    """Two corresponding steps, with how their requests differ and how their results differ."""

    one: StepRecord | None
    other: StepRecord | None
    request: Difference | None = None
    answer: Difference | None = None
    is_whole: bool = True
    """Whether all of both steps could be compared."""

    @property
    def step(self) -> StepRecord:
        step = self.one or self.other
        assert step
        return step

    @property
    def numbers(self) -> tuple[int | None, int | None]:
        return self.one.number if self.one else None, self.other.number if self.other else None

    @property
    def state(self) -> str:
        if self.one and self.other:
            if self.request or self.answer:
                return "changed"
            return "same" if self.is_whole else "unknown"
        return "removed" if self.one else "added"

    def row(self, role: str | None = None, cause: int | None = None) -> Row:
        step = self.step
        found = self.request or self.answer
        return Row(*self.numbers, step.kind, step.name, self.state, found, role, cause)


def compare_steps(left: Recording, right: Recording, meaning: Meaning) -> Iterator[Comparison]:
    listed = {**left.settings.volatile, **right.settings.volatile}
    lacks_details = left.launch.has_details != right.launch.has_details
    volatile = cache(lambda name: Volatile(name, listed))
    readers = RequestReader(left), RequestReader(right)
    comparer = ConversationComparer(parse)

    def request(one: StepRecord, other: StepRecord) -> Difference | None:
        def is_ignored(path: str, expected: Tree, got: Tree) -> bool:
            if (
                lacks_details
                and ABSENT in (expected, got)
                and path.startswith(_DETAILS.get(one.kind, ()))
            ):
                return True
            is_id = one.kind == "model" and type(expected) is type(got) is str
            return bool(is_id and _CALL_ID.search(path)) or volatile(one.name)(path, expected, got)

        a, b = (s.request if approvals.is_edited(s) else s.input for s in (one, other))
        if a == b or not (left.has(a) and right.has(b)):
            return None
        requests = map(RequestReader.read, readers, (a, b))
        mine, theirs = (Side(each.outline, each.path, each.messages) for each in requests)
        found = comparer.first_difference(mine, theirs, (), is_ignored, (one.kind, one.name))
        if not found:
            return None
        return msgspec.structs.replace(found, path=join_path("input", found.path))

    def answer(one: StepRecord, other: StepRecord) -> Difference | None:
        found = first_difference(one.status, other.status, ("status",))
        then, now = map(approvals.decision_of, (one, other))
        found = found or first_difference(then, now, ("decision",))
        if not found and any(map(approvals.is_edited, (one, other))):
            found = first_difference(left.tree(one.input), right.tree(other.input), ("input",))
        if _lacks(left, one.output, one.error) or _lacks(right, other.output, other.error):
            return found
        if not found and one.output != other.output:
            if one.kind == "checkpoint":
                return first_difference(state_at(left, one), state_at(right, other), ("output",))
            found = first_difference(meaning(left, one), meaning(right, other), ("output",))
        if not found and one.error != other.error:
            found = first_difference(left.tree(one.error), right.tree(other.error), ("error",))
        return found

    for one, other in align(left.records, right.records):
        if one and other:
            parts = (one.input, other.input), (one.output, other.output), (one.error, other.error)
            is_whole = all(_can_compare(left, mine, right, theirs) for mine, theirs in parts)
            yield Comparison(one, other, request(one, other), answer(one, other), is_whole)
        else:
            yield Comparison(one, other)


def _lacks(run: Recording, *refs: Ref | None) -> bool:
    return not all(run.has(ref) for ref in refs if ref)


def _can_compare(left: Recording, mine: Ref | None, right: Recording, theirs: Ref | None) -> bool:
    """Equal hashes prove that two values are the same. Different ones prove nothing, since values
    may differ only in an id or in the order of their keys."""
    if any(ref.unserializable for ref in (mine, theirs) if ref):
        return False
    if not (_lacks(left, mine) or _lacks(right, theirs)):
        return True
    return bool(mine and theirs and mine.digest and mine.digest == theirs.digest)


def outcome_is_known(run: Recording) -> bool:
    return not run.pruning and NOT_CAPTURED not in run.outcome


def compare_outcomes(left: dict[str, Tree], right: dict[str, Tree]) -> Difference | None:
    one = left.get("stdout", "")
    other = right.get("stdout", "")
    return outcome_difference(left, right) or first_difference(one, other, ("stdout",))
