"""Pairs the results in a request with the tool calls that they belong to.

Only the end of a request is read, so the cost does not grow with the conversation. A result is
paired with its call by id. Some providers give no ids, some repeat them, and some frameworks make
up their own. Then the tool's name and arguments decide, and between equal calls, which conversation
the request continues.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any

from runback.capture.functions.open_call import OpenCall
from runback.core.log.facts import Facts
from runback.providers.conversation import ToolResult
from runback.providers.loose import Object, as_dict
from runback.providers.results import results_in, turns_of, with_result
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext

_REACH = 16
"""How many other turns may follow a result that the model has not been told before."""
_REMEMBERED = 64
"""How many closed calls are kept, to recognise a request that is sent again."""


class ConversationPoint:
    """Enough of a request to recognise a later one that continues its conversation."""

    def __init__(self, request: Object) -> None:
        # With a previous response, the provider holds the earlier turns and they are not repeated.
        has_previous = request.get("previous_response_id") or request.get("previous_interaction_id")
        turns = [] if has_previous else turns_of(request)
        self._length = len(turns)
        self._last = turns[-1:]
        self._opening = _opening(turns)

    def is_continued_by(self, turns: list[Any]) -> bool:
        return bool(self._last) and turns[self._length - 1 : self._length] == self._last

    def began_like(self, turns: list[Any]) -> bool:
        return bool(_opening(turns) == self._opening)

    def already_held(self, result: ToolResult, turns: list[Any]) -> bool:
        return result.turn < self._length and self.is_continued_by(turns)


def _opening(turns: list[Any]) -> Any:
    """Returns the first turn after the instructions, since those may hold the time of day."""
    spoken = (turn for turn in turns if as_dict(turn).get("role") not in ("system", "developer"))
    return next(spoken, None)


@dataclass(eq=False)
class TrackedCall:
    """An open call, with what is needed to pair it with a result and with a step."""

    call: OpenCall
    step: StepState
    """The model step whose response asks for the call."""
    place: int
    """The call's index among that response's calls."""
    position: ConversationPoint
    is_open: bool = True
    is_accounted_for: bool = False
    """Whether a step with the tool's name has begun since the call opened."""
    approved_in: int | None = None
    """The permission step in which a person approved the call."""
    has_permission: bool = False

    @property
    def links(self) -> Facts:
        """The facts by which a step refers to this call."""
        return {"asked_in": self.step.number, "call": self.place}


@dataclass
class _ResultReplacement:
    """A text that replaces a result, which has to be found again in each later request."""

    text: str
    result: ToolResult
    opening: Any
    earlier: int
    """How many results of equal calls came before this result."""


class Pairing:
    """The open calls of one run. The caller holds the run's lock."""

    def __init__(self) -> None:
        self._by_id: dict[str, list[TrackedCall]] = {}
        self._by_name: dict[str, list[TrackedCall]] = {}
        self._closed: deque[TrackedCall] = deque(maxlen=_REMEMBERED)
        self._ids: set[str] = set()
        self._unreliable_ids = {""}
        self._replacements: list[_ResultReplacement] = []

    @property
    def open_calls(self) -> list[TrackedCall]:
        return [tracked for tracked_calls in self._by_name.values() for tracked in tracked_calls]

    def open(self, tracked: TrackedCall) -> None:
        call = tracked.call
        if call.id in self._ids:
            self._unreliable_ids.add(call.id)
        self._ids.add(call.id)
        self._by_id.setdefault(call.id, []).append(tracked)
        self._by_name.setdefault(call.name, []).append(tracked)

    def close_answered(
        self, request: Object, task: TaskContext
    ) -> list[tuple[TrackedCall, ToolResult]]:
        """Closes the calls whose results are in this request, and returns them in its order."""
        if not self._by_name:
            return []
        turns = turns_of(request)
        answered: list[tuple[TrackedCall, ToolResult]] = []
        for result in results_in(request, reach=_REACH):
            tracked = self._call_of(result, turns, task)
            if tracked and answered and tracked.step is not answered[-1][0].step:
                # An older result may only look like that of another conversation's open call.
                is_sure = tracked.call.id == result.id and result.id not in self._unreliable_ids
                tracked = tracked if is_sure else None
            if tracked is None:
                break
            self.close(tracked)
            answered.append((tracked, result))
        return answered[::-1]

    def _call_of(
        self, result: ToolResult, turns: list[Any], task: TaskContext
    ) -> TrackedCall | None:
        """Returns the open call to which this result belongs, if any."""
        if result.id in self._ids and result.id not in self._unreliable_ids:
            return next(iter(self._by_id.get(result.id, ())), None)
        if result.name:
            candidates = self._by_name.get(result.name, [])
        else:
            candidates = self._by_id.get(result.id, [])
        candidates = [each for each in candidates if not each.position.already_held(result, turns)]
        if not candidates:
            return None
        name = candidates[0].call.name

        def likeness(tracked: TrackedCall) -> tuple[object, ...]:
            return (
                result.call is not None and result.call.arguments == tracked.call.arguments,
                result.id == tracked.call.id,
                tracked.position.began_like(turns),
                tracked.position.is_continued_by(turns),
                tracked.is_open,
                tracked.call.task.label == task.label,
                tracked.step.record.started,
                tracked.place,
            )

        closed = [tracked for tracked in self._closed if tracked.call.name == name]
        best = max([*candidates, *closed], key=likeness)
        return best if best.is_open else None

    def close(self, tracked: TrackedCall) -> None:
        tracked.is_open = False
        self._closed.append(tracked)
        for index, key in ((self._by_id, tracked.call.id), (self._by_name, tracked.call.name)):
            index[key].remove(tracked)
            if not index[key]:
                del index[key]

    def replace(self, request: Object, result: ToolResult, text: str) -> None:
        """Replaces this result with `text`, in this request and in every later one."""
        earlier = sum(
            _is_same_call(other, result) and other.place < result.place
            for other in results_in(request)
        )
        self._replacements.append(
            _ResultReplacement(text, result, _opening(turns_of(request)), earlier)
        )

    def with_replacements(self, request: Object) -> Object:
        """Returns the request with its results replaced, or the same object if none is."""
        if not self._replacements:
            return request
        opening = _opening(turns_of(request))
        results = list(results_in(request))[::-1]
        for replacement in self._replacements:
            old = replacement.result
            if old.id not in self._unreliable_ids:
                found = [result for result in results if result.id == old.id]
            elif replacement.opening == opening:
                alike = [result for result in results if _is_same_call(result, old)]
                found = alike[replacement.earlier : replacement.earlier + 1]
            else:
                found = []
            for result in found:
                request = with_result(request, result, replacement.text)
        return request


def _is_same_call(one: ToolResult, other: ToolResult) -> bool:
    return (one.id, one.name, one.call) == (other.id, other.name, other.call)
