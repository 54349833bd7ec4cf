"""Pairs the agent's requests with recorded steps.

Matching by position alone would return wrong results after the agent's code is edited. Matching by
content alone would break polling, where equal requests get different results. So a request takes
the earliest unmatched step with the same parent, kind, name and input.

A step from the request's own task is preferred. That is only a preference, because which worker of
a pool gets which job differs from run to run. The module `order` checks the order of the steps.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any, Final

from runback.core.codec import parse
from runback.core.compare.difference import Difference, first_difference
from runback.core.compare.volatile import Volatile
from runback.core.credentials import REDACTED
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest, is_same_call
from runback.core.log.vocabulary import REPLACED_ORIGINS
from runback.core.mismatch import Mismatch
from runback.core.values.hashing import Ref

_MAX_CANDIDATES = 64
"""The most steps that one request is compared with."""
_LARGE_INPUT = 16_000
"""An input of this many bytes is compared field by field only with each task's next step."""
_MAX_QUOTED_INPUT = 2000
"""The largest input, in bytes, that a mismatch quotes."""

OBJECT: Final = "object"
"""The fact that holds a hash for each plain field of the object that a step was called on.

A field that the step changed has None. A field that contains a temporary path or a process id has
a second hash, after a space, of its value without those.
"""
AT_FIRST = " (at first)"
"""In that fact, this suffix on a field's path marks its value before any step changed it."""
HASH = "hash "
"""The prefix of both sides of a difference between two objects."""


class StepMatcher:
    def __init__(self, recording: Recording, volatile: Mapping[str, Sequence[str]]) -> None:
        self.reveal: Callable[[Any], Any] | None = None
        """Puts secrets back into a value. The recording may have redacted fewer than this run."""
        self.children: dict[int, list[StepRecord]] = {}
        """The steps directly inside each step that has any."""
        self._recording = recording
        self._volatile = cache(lambda name: Volatile(name, volatile))
        self._unmatched = OrderedDict((step.number, step) for step in recording.records)
        self._optional: set[int] = set()
        self._changing_fields: set[str] = set()
        """The fields of objects that some step changes."""
        for step in recording.records:
            self.children.setdefault(step.parent, []).append(step)
            for path, digest in step.facts.get(OBJECT, {}).items():
                if digest is None:
                    self._changing_fields.add(path.partition(".")[2])

        # Each call has a stack for each task and for each input, with the earliest step on top.
        self._stacks: dict[tuple[object, ...], list[StepRecord]] = defaultdict(list)
        for step in reversed(recording.records):
            call = step.parent, step.kind, step.name
            self._stacks[(*call, step.task)].append(step)
            self._stacks[(*call, step.request.digest)].append(step)

    def find(self, request: StepRequest) -> StepRecord | None:
        """Returns the recorded step that the request matches, without marking it as matched."""
        call = request.parent, request.kind, request.name

        # 1. Usually the request is the next such call of its own task.
        stack = self._stacks.get((*call, request.task))
        while stack and stack[-1].number not in self._unmatched:
            stack.pop()
        if stack and self.agrees(stack[-1], request):
            return stack[-1]

        # 2. Otherwise look for a step with exactly the same input.
        same_input = self._unmatched_in((*call, request.input.ref.digest))
        same_object = (step for step in same_input if not self._object_difference(step, request))
        equal = list(islice(same_object, _MAX_CANDIDATES))
        if equal:
            return next((step for step in equal if step.task == request.task), equal[0])

        # 3. Otherwise look for an input that differs only in ways that do not count.
        candidates = list(islice(self.like(request), _MAX_CANDIDATES))
        if request.input.ref.size >= _LARGE_INPUT:
            candidates = list(reversed(_first_by_task(candidates).values()))
        return next((step for step in candidates if self.agrees(step, request)), None)

    def like(self, request: StepRequest) -> Iterator[StepRecord]:
        """Yields the unmatched steps that differ from the request in nothing but their input."""
        return (step for step in self.unmatched() if is_same_call(step, request))

    def mark_matched(self, step: StepRecord) -> None:
        self._unmatched.pop(step.number, None)

    def is_matched(self, step: StepRecord) -> bool:
        return step.number not in self._unmatched

    def unmatched(self) -> Iterator[StepRecord]:
        """Yields the steps that the agent still has to take, in order."""
        return (step for step in self._unmatched.values() if step.number not in self._optional)

    def mark_optional(self, step: StepRecord) -> None:
        """The step still matches if the agent asks for it, but is not missed if it does not."""
        self._optional.add(step.number)

    def descendants(self, step: StepRecord) -> Iterator[StepRecord]:
        for child in self.children.get(step.number, ()):
            yield child
            yield from self.descendants(child)

    def has_model_call(self, step: StepRecord) -> bool:
        return any(inner.kind == "model" for inner in self.descendants(step))

    def is_sub_agent(self, step: StepRecord) -> bool:
        """Whether the step is an agent, or a read that calls a model.

        A sub-agent is entered instead of being replayed, so that an edit to it shows as drift.
        """
        # A memory may call a model, but running it again would read its current contents.
        if step.origin in REPLACED_ORIGINS or step.kind == "memory":
            return False
        has_children = step.number in self.children
        if step.kind == "agent":
            return step.origin == "live" or has_children
        return has_children and not step.effect and self.has_model_call(step)

    # Describing mismatches

    def explain(self, request: StepRequest) -> Mismatch:
        """Says whether an unmatched request is changed, is extra, or comes after a missing step."""
        siblings = [step for step in self.unmatched() if step.parent == request.parent]
        got = self.summary(request)
        if not siblings:
            following = next(self.unmatched(), None)
            number = following.number if following else len(self._recording.records) + 1
            return Mismatch(number, "extra", None, None, got, request.name)

        expected = _expected_instead_of(request, siblings)
        if is_same_call(expected, request):
            difference = self._object_difference(expected, request)
            return self.changed(expected, difference or self._input_difference(expected, request))
        comes_later = any(is_same_call(step, request) for step in siblings)
        same_input = request.parent, request.kind, request.name, request.input.ref.digest
        if comes_later and same_input not in self._stacks:
            return self.missing(expected, got)
        return Mismatch(expected.number, "extra", None, self.summary(expected), got, request.name)

    def changed(self, step: StepRecord, difference: Difference | None) -> Mismatch:
        found = difference or Difference("", None, None)
        return Mismatch(step.number, "changed", found.path, found.expected, found.got, step.name)

    def missing(self, step: StepRecord, got: Any = None) -> Mismatch:
        return Mismatch(step.number, "missing", None, self.summary(step), got, step.name)

    def between(self, one: Ref, other: Ref) -> Difference | None:
        """Returns the first difference between two recorded values."""
        if not (self._recording.has(one) and self._recording.has(other)):
            return Difference("", one.hash, other.hash)
        return first_difference(self._recording.tree(one), self._recording.tree(other))

    def summary(self, step: StepRecord | StepRequest) -> dict[str, Any]:
        """Returns the step's kind and name, and its input if that is small."""
        summary: dict[str, Any] = {"kind": step.kind, "name": step.name}
        if isinstance(step, StepRequest) and step.input.ref.size <= _MAX_QUOTED_INPUT:
            summary["input"] = parse(step.input.data)
        elif isinstance(step, StepRecord) and step.request.size <= _MAX_QUOTED_INPUT:
            summary["input"] = self._recording.tree_or_none(step.request)
        return summary

    # Comparing a request with one step

    def _unmatched_in(self, key: tuple[object, ...]) -> Iterator[StepRecord]:
        stack = self._stacks.get(key, [])
        while stack and self.is_matched(stack[-1]):
            stack.pop()
        return (step for step in reversed(stack) if not self.is_matched(step))

    def agrees(self, step: StepRecord, request: StepRequest) -> bool:
        if request.object_data and self._object_difference(step, request):
            return False
        recorded, asked = step.request, request.input.ref
        # An input that was recorded without a hash matches anything. The step's gaps report that.
        if recorded.digest in (asked.digest, b""):
            return True
        # Comparing field by field is slow, so it is done only where the inputs could be equal.
        # Keys in another order, and random ids, change the hash but not the size.
        could_be_equal = (
            recorded.size == asked.size
            or self._volatile(step.name).is_listed
            or recorded.unserializable
            or recorded.state
            or asked.state
            or request.input.rope.holds(REDACTED.encode())
        )
        return bool(could_be_equal) and self._input_difference(step, request) is None

    def _input_difference(self, step: StepRecord, request: StepRequest) -> Difference | None:
        if not self._recording.has(step.request):
            return Difference("", step.request.hash, request.input.ref.hash)
        recorded = self._recording.tree(step.request)
        asked = parse(request.input.data)
        volatile = self._volatile(step.name)
        found = first_difference(recorded, asked, (), volatile)
        is_redacted = step.request.state or request.input.ref.state
        if found and self.reveal and is_redacted:
            revealed = first_difference(self.reveal(recorded), self.reveal(asked), (), volatile)
            if revealed is None:
                return None
        return found

    def _object_difference(self, step: StepRecord, request: StepRequest) -> Difference | None:
        """Returns the field which shows that the step was called on another object, if any.

        A field that any step changes is the object's state, and does not identify the object.
        """
        recorded = step.facts.get(OBJECT, {})
        for path, digest in (request.object_data or {}).items():
            is_changing = path.partition(".")[2] in self._changing_fields
            if is_changing or recorded.get(path, digest) == digest:
                continue
            then, now = recorded[path].split(), digest.split()
            field = path.removesuffix(AT_FIRST)
            if set(then).isdisjoint(now) and not self._volatile(step.name)(field, 0, 0):
                return Difference(field, HASH + then[0], HASH + now[0])
        return None


def _first_by_task(steps: Sequence[StepRecord]) -> dict[str, StepRecord]:
    return {step.task: step for step in reversed(steps)}


def _expected_instead_of(request: StepRequest, siblings: list[StepRecord]) -> StepRecord:
    """Returns the step that the agent was most likely meant to take in place of the request."""
    for step in siblings:
        if step.task == request.task:
            return step
    first = _first_by_task(siblings)
    for step in siblings:
        if first[step.task] is step and step.name == request.name:
            return step
    return siblings[0]
