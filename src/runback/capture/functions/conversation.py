"""Keeps track of each run's open tool calls.

A call opens when a model's answer asks for it, and closes when a later request tells the model its
result. Only the end of a request is read for that, so the cost does not grow with the conversation.

A result is paired with its call by id. Some providers give no ids, some repeat them, and some
frameworks make up their own. Then the tool's name and arguments decide, and between equal calls,
which conversation the request continues.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from runback.capture.dialects import Dialect
from runback.capture.dialects.calls import offered_tools
from runback.capture.dialects.loose import Object, as_dict
from runback.capture.dialects.results import results_in, turns_of, with_result
from runback.capture.functions import discovery
from runback.capture.functions.open_call import OpenCall
from runback.core.conversation import ToolCall, ToolResult
from runback.runtime import hooks
from runback.runtime.crossing import Crossing
from runback.runtime.scope import Scope
from runback.runtime.session import Session

_REACH = 16
"""How many other turns may follow a result that the model has not been told before."""
_REMEMBERED = 64
"""How many closed calls are kept, to recognise a request that is sent again."""

_runs: WeakKeyDictionary[Session, Conversations | None] = WeakKeyDictionary()


def conversations_of(session: Session, *, is_proxied: bool) -> Conversations | None:
    """None for a run that was recorded without finding tools, and for one that is over."""
    with session.lock:
        if session not in _runs:
            finds_tools = not session.turns or session.turns.mode.recording.launch.finds_tools
            is_wanted = finds_tools and not session.is_closed
            _runs[session] = Conversations(session, is_proxied=is_proxied) if is_wanted else None
        return _runs[session]


def _end_run(session: Session) -> None:
    if conversations := _runs.pop(session, None):
        conversations.end()


hooks.on_finish.append(_end_run)


class Position:
    """Enough of a request to recognise a later one that continues its conversation."""

    def __init__(self, request: Object) -> None:
        # With a previous response, the provider holds the earlier turns and they are not repeated.
        turns = [] if request.get("previous_response_id") else turns_of(request)
        self._length, self._last, self._opening = len(turns), turns[-1:], _opening(turns)

    def is_continued_by(self, turns: list[Any]) -> bool:
        return bool(self._last) and turns[self._length - 1 : self._length] == self._last

    def began_like(self, turns: list[Any]) -> bool:
        return _opening(turns) == self._opening

    def already_held(self, result: ToolResult, turns: list[Any]) -> bool:
        return result.turn < self._length and self.is_continued_by(turns)


def _opening(turns: list[Any]) -> Any:
    """The first turn after the instructions, which may hold the time of day."""
    spoken = (turn for turn in turns if as_dict(turn).get("role") not in ("system", "developer"))
    return next(spoken, None)


@dataclass(eq=False)
class Entry:
    """What is known here about a call."""

    call: OpenCall
    step: Crossing
    """The model step whose answer asks for it."""
    place: int
    """Its place among that answer's calls."""
    position: Position
    is_open: bool = True


class Question:
    """One request to a model, until its answer has been read."""

    def __init__(self, run: Conversations, step: Crossing, dialect: Dialect, request: Object):
        self.run, self.step, self.dialect, self.request = run, step, dialect, request

    @cached_property
    def offered(self) -> dict[str, Object]:
        return offered_tools(self.request)

    def open_calls(self, calls: list[tuple[int, ToolCall]]) -> list[Entry]:
        if not calls:
            return []
        position, entries = Position(self.request), []
        for place, asked in calls:
            schema = self.offered.get(asked.name)
            call = OpenCall(asked.name, asked.arguments, asked.id, schema, self.step.outer)
            entries.append(Entry(call, self.step, place, position))
        self.run.open(entries)
        return entries


@dataclass
class _Replacement:
    """Another text for a result, which has to be found again in each later request."""

    text: str
    result: ToolResult
    opening: Any
    earlier: int
    """How many results of equal calls came before it."""


class Conversations:
    """The tool calls of one run. Its state is guarded by the session's lock."""

    def __init__(self, session: Session, *, is_proxied: bool) -> None:
        self._lock, self._is_proxied = session.lock, is_proxied
        self._by_id: dict[str, list[Entry]] = {}
        self._by_name: dict[str, list[Entry]] = {}
        self._closed: deque[Entry] = deque(maxlen=_REMEMBERED)
        self._ids: set[str] = set()
        self._unreliable_ids = {""}
        self._replacements: list[_Replacement] = []

    def open(self, entries: list[Entry]) -> None:
        with self._lock:
            for entry in entries:
                call = entry.call
                if call.id in self._ids:
                    self._unreliable_ids.add(call.id)
                self._ids.add(call.id)
                self._by_id.setdefault(call.id, []).append(entry)
                self._by_name.setdefault(call.name, []).append(entry)
        if not self._is_proxied:
            discovery.expect([entry.call for entry in entries])

    def tell(self, scope: Scope, request: Object) -> Object:
        """Closes the calls whose results are in this request. Returns the request to send, which
        is the same object unless a fork has changed a result."""
        with self._lock:
            answered = self._answered_by(request, scope) if self._by_name else []
        for entry, result in answered:
            if not self._is_proxied:
                discovery.conclude(entry.call, result.text)
            if (text := entry.call.replacement) is not None:
                earlier = sum(
                    _is_same_call(other, result) and other.place < result.place
                    for other in results_in(request)
                )
                opening = _opening(turns_of(request))
                self._replacements.append(_Replacement(text, result, opening, earlier))
        return self._with_replacements(request) if self._replacements else request

    def end(self) -> None:
        if not self._is_proxied:
            for entry in [entry for entries in self._by_name.values() for entry in entries]:
                discovery.conclude(entry.call, None)

    def _answered_by(self, request: Object, scope: Scope) -> list[tuple[Entry, ToolResult]]:
        turns = turns_of(request)
        answered: list[tuple[Entry, ToolResult]] = []
        for result in results_in(request, reach=_REACH):
            entry = self._call_of(result, turns, scope)
            if entry and answered and entry.step is not answered[-1][0].step:
                # An older result may only look like that of another conversation's open call.
                is_sure = entry.call.id == result.id and result.id not in self._unreliable_ids
                entry = entry if is_sure else None
            if entry is None:
                break
            self._close(entry)
            answered.append((entry, result))
        return answered[::-1]

    def _call_of(self, result: ToolResult, turns: list[Any], scope: Scope) -> Entry | None:
        """The open call that this result answers, if any."""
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

        def likeness(entry: Entry) -> tuple[object, ...]:
            return (
                result.call is not None and result.call.arguments == entry.call.arguments,
                result.id == entry.call.id,
                entry.position.began_like(turns),
                entry.position.is_continued_by(turns),
                entry.is_open,
                entry.call.scope.task == scope.task,
                entry.step.receipt.started,
                entry.place,
            )

        closed = [entry for entry in self._closed if entry.call.name == name]
        best = max([*candidates, *closed], key=likeness)
        return best if best.is_open else None

    def _close(self, entry: Entry) -> None:
        entry.is_open = False
        self._closed.append(entry)
        for index, key in ((self._by_id, entry.call.id), (self._by_name, entry.call.name)):
            index[key].remove(entry)
            if not index[key]:
                del index[key]

    def _with_replacements(self, request: Object) -> Object:
        turns, results = turns_of(request), list(results_in(request))[::-1]
        for replacement in list(self._replacements):
            old = replacement.result
            if old.id not in self._unreliable_ids:
                found = [result for result in results if result.id == old.id]
            elif old.call is None:
                # The provider holds the conversation, so only a retry repeats this result.
                found = [result for result in results if result == old]
            elif replacement.opening == _opening(turns):
                alike = [result for result in results if _is_same_call(result, old)]
                found = alike[replacement.earlier : replacement.earlier + 1]
            else:
                found = []
            for result in found:
                request = with_result(request, result, replacement.text)
        return request


def _is_same_call(one: ToolResult, other: ToolResult) -> bool:
    return (one.id, one.name, one.call) == (other.id, other.name, other.call)
