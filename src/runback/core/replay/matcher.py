"""Pairs the agent's requests with recorded steps.

Position alone would serve wrong answers after an edit, and content alone would break polling. So a
request takes the earliest unclaimed step with the same parent, kind, name and input, and prefers
one from its own task. The task is only a preference because which worker of a pool gets which job
differs from run to run. Whether the steps come in the right order is `order`'s question.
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
from runback.core.mismatch import Mismatch
from runback.core.values.hashing import Ref

_MAX_COMPARED = 64
_LARGE = 16_000
"""A larger input is compared field by field only with the next step of each task."""
_MAX_QUOTED = 2000

OBJECT: Final = "object"
"""The fact with a hash for each plain field of the object that a step was called on. A field that
the step changed has None. A field with a temporary path or a process id in it has a second hash,
after a space, of its value without those."""
AT_FIRST = " (at first)"
"""Ends the path of a field in that fact, for the value that it had before any step changed it."""
HASH = "hash "
"""Begins both sides of a difference between two objects."""


class StepMatcher:
    def __init__(self, recording: Recording, volatile: Mapping[str, Sequence[str]]) -> None:
        self.reveal: Callable[[Any], Any] | None = None
        """Puts secrets back into a value. The recording may have known of fewer than today."""
        self._volatile = cache(lambda step: Volatile(step, volatile))
        self._recording = recording
        self._children: dict[int, list[StepRecord]] = defaultdict(list)
        self._unclaimed = OrderedDict((step.number, step) for step in recording.records)
        self._excused: set[int] = set()
        self._queues: dict[tuple[Any, ...], list[StepRecord]] = defaultdict(list)
        self._changing_fields = {
            path.partition(".")[2]
            for step in recording.records
            for path, digest in step.facts.get(OBJECT, {}).items()
            if digest is None
        }
        for step in reversed(recording.records):
            call = step.parent, step.kind, step.name
            self._queues[(*call, step.task)].append(step)
            self._queues[(*call, step.request.digest)].append(step)
        for step in recording.records:
            self._children[step.parent].append(step)

    def find(self, request: StepRequest) -> StepRecord | None:
        call = request.parent, request.kind, request.name
        own = next(self._queue(*call, request.task), None)
        if own and self._agrees(own, request):
            return own
        same_input = self._queue(*call, request.input.ref.digest)
        same_object = (step for step in same_input if not self._other_object(step, request))
        if equal := list(islice(same_object, _MAX_COMPARED)):
            return next((step for step in equal if step.task == request.task), equal[0])
        heads = {step.task: step for step in reversed([*islice(self.like(request), _MAX_COMPARED)])}
        alike = self.like(request) if request.input.ref.size < _LARGE else reversed(heads.values())
        return next((s for s in islice(alike, _MAX_COMPARED) if self._agrees(s, request)), None)

    def like(self, request: StepRequest) -> Iterator[StepRecord]:
        """The unclaimed steps that differ from the request in their input at most."""
        return (step for step in self.unclaimed() if is_same_call(step, request))

    def claim(self, step: StepRecord) -> None:
        self._unclaimed.pop(step.number, None)

    def is_claimed(self, step: StepRecord) -> bool:
        return step.number not in self._unclaimed

    def unclaimed(self) -> Iterator[StepRecord]:
        return (step for step in self._unclaimed.values() if step.number not in self._excused)

    def mark_optional(self, step: StepRecord) -> None:
        """The step is still served if it is asked for, but it is not missed."""
        self._excused.add(step.number)

    def descendants(self, step: StepRecord) -> Iterator[StepRecord]:
        for child in self._children.get(step.number, ()):
            yield child
            yield from self.descendants(child)

    def is_sub_agent(self, step: StepRecord) -> bool:
        """A sub-agent is run again instead of being served, so that an edit to it cannot match."""
        # A memory may consult a model, but running it again would read today's store.
        if step.origin in ("simulated", "override") or step.kind == "memory":
            return False
        if step.kind == "agent":
            return step.origin == "live" or step.number in self._children
        return not step.effect and any(below.kind == "model" for below in self.descendants(step))

    def explain(self, request: StepRequest) -> Mismatch:
        """Why a request that matched nothing does not fit."""
        siblings = [step for step in self.unclaimed() if step.parent == request.parent]
        own = [step for step in siblings if step.task == request.task]
        alike = [step for step in siblings if is_same_call(step, request)]
        got = self.summary(request)
        if not siblings:
            following = next(self.unclaimed(), None)
            number = following.number if following else len(self._recording.records) + 1
            return Mismatch(number, "extra", None, None, got, request.name)
        expected = (own or self._first_of_each_task(siblings, request) or siblings)[0]
        if is_same_call(expected, request):
            difference = self._other_object(expected, request)
            return self.changed(expected, difference or self._difference(expected, request))
        repeats = (request.parent, request.kind, request.name, request.input.ref.digest)
        if alike and repeats not in self._queues:
            return self.missing(expected, got)
        return Mismatch(expected.number, "extra", None, self.summary(expected), got, request.name)

    def changed(self, step: StepRecord, difference: Difference | None) -> Mismatch:
        found = difference or Difference("", None, None)
        return Mismatch(step.number, "changed", found.path, found.expected, found.got, step.name)

    def missing(self, step: StepRecord, got: Any = None) -> Mismatch:
        return Mismatch(step.number, "missing", None, self.summary(step), got, step.name)

    def between(self, one: Ref, other: Ref) -> Difference | None:
        if not (self._recording.has(one) and self._recording.has(other)):
            return Difference("", one.hash, other.hash)
        return first_difference(self._recording.tree(one), self._recording.tree(other))

    def summary(self, step: StepRecord | StepRequest) -> dict[str, Any]:
        summary = {"kind": step.kind, "name": step.name}
        if isinstance(step, StepRequest) and step.input.ref.size <= _MAX_QUOTED:
            summary["input"] = parse(step.input.data)
        elif isinstance(step, StepRecord) and step.request.size <= _MAX_QUOTED:
            summary["input"] = self._recording.tree_or_none(step.request)
        return summary

    def _queue(self, *key: object) -> Iterator[StepRecord]:
        queue = self._queues.get(key, [])
        while queue and self.is_claimed(queue[-1]):
            queue.pop()
        return (step for step in reversed(queue) if not self.is_claimed(step))

    def _other_object(self, step: StepRecord, request: StepRequest) -> Difference | None:
        """A field that any step changes is the object's state, and does not identify it."""
        recorded = step.facts.get(OBJECT, {})
        for path, digest in (request.object_data or {}).items():
            is_changing = path.partition(".")[2] in self._changing_fields
            if is_changing or recorded.get(path, digest) == digest:
                continue
            then, now, field = recorded[path].split(), digest.split(), path.removesuffix(AT_FIRST)
            if set(then).isdisjoint(now) and not self._volatile(step.name)(field, 0, 0):
                return Difference(field, HASH + then[0], HASH + now[0])
        return None

    def _agrees(self, step: StepRecord, request: StepRequest) -> bool:
        if self._other_object(step, request):
            return False
        recorded, asked = step.request, request.input.ref
        # Without even a hash there is no telling, and the step's gaps say so.
        if recorded.digest in (asked.digest, b""):
            return True
        # Keys in another order, and random ids, change the hash but not the size.
        may_agree = recorded.size == asked.size or self._volatile(step.name).is_listed
        may_agree = may_agree or bool(recorded.unserializable)
        may_agree = may_agree or bool(recorded.state) or request.input.rope.holds(REDACTED.encode())
        may_agree = may_agree or bool(asked.state)
        return may_agree and self._difference(step, request) is None

    def _difference(self, step: StepRecord, request: StepRequest) -> Difference | None:
        if not self._recording.has(step.request):
            return Difference("", step.request.hash, request.input.ref.hash)
        recorded, asked = self._recording.tree(step.request), parse(request.input.data)
        found = first_difference(recorded, asked, (), self._volatile(step.name))
        if found and self.reveal and (step.request.state or request.input.ref.state):
            revealed = self.reveal(recorded), self.reveal(asked)
            if first_difference(*revealed, (), self._volatile(step.name)) is None:
                return None
        return found

    @staticmethod
    def _first_of_each_task(siblings: list[StepRecord], request: StepRequest) -> list[StepRecord]:
        heads = {step.task: step for step in reversed(siblings)}
        return [step for step in siblings if heads[step.task] is step and step.name == request.name]
