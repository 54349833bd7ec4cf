"""Tells whether a step has carried out a tool call, so that no second step is inferred for it.

A step that goes by the tool's name accounts for one call. A step under another name, such as a
function that dispatches or a question to a person, may have carried out any of the calls that were
open when it began, so it counts for all of them. Requests, processes and model calls account for
none: they are what a tool does, and not the call itself.
"""

from __future__ import annotations

import itertools
import re
from weakref import WeakKeyDictionary

from runback.capture.functions.pairing import TrackedCall
from runback.runtime.pipeline.definitions import decorated_names
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext

_NO_TOOL_CALLS = ("model", "http", "process", "service", "checkpoint", "claim", "undo")
_SEPARATOR = re.compile(r"[\W_]+")


class Accounting:
    """Pairs the steps that begin with the open tool calls. The caller holds the run's lock."""

    def __init__(self) -> None:
        self._clock = itertools.count(1)
        self._waiting: dict[str, list[TrackedCall]] = {}
        """The open calls for which no step has accounted, by the tool's name."""
        self._opened: dict[TrackedCall, tuple[int, int]] = {}
        """When each call opened, and how many other steps there were by then."""
        self._others: list[tuple[int, int]] = []
        """For each step under another name: when it began, and when the tool call around it
        began."""
        self._latest: dict[str, int] = {}
        """For each tool, when the latest step with the tool's name began."""
        self._began: WeakKeyDictionary[StepState, int] = WeakKeyDictionary()
        self._tools: WeakKeyDictionary[StepState, int] = WeakKeyDictionary()

    def open(self, tracked: TrackedCall) -> None:
        self._waiting.setdefault(tracked.call.name, []).append(tracked)
        self._opened[tracked] = next(self._clock), len(self._others)

    def note(self, step: StepState) -> TrackedCall | None:
        """Notes a step that is beginning. Returns the open call that it carries out by name, if
        any."""
        call = step.call
        if (
            not self._waiting
            or call.kind in _NO_TOOL_CALLS
            or call.is_inferred
            or call.is_permission
        ):
            return None
        around = list(step.parent.lineage()) if step.parent else []
        inside = max((self._tools.get(outer, 0) for outer in around), default=0)
        candidates = [
            tracked
            for name, tracked_calls in self._waiting.items()
            if _goes_by(call.name, name)
            for tracked in tracked_calls
            if self._opened[tracked][0] > inside
        ]
        time = self._began[step] = next(self._clock)
        if not candidates:
            self._others.append((time, inside))
            return None

        def likeness(tracked: TrackedCall) -> tuple[int, ...]:
            asked = tracked.call
            return (
                asked.name == call.name,
                _is_given(asked.arguments, call.input),
                asked.task.label == step.caller.label,
                tracked.step.number,
            )

        tracked = max(candidates, key=likeness)
        tracked.is_accounted_for = True
        self._tools[step] = self._latest[tracked.call.name] = time
        self._stop_waiting(tracked)
        return tracked

    def close(self, tracked: TrackedCall, telling: TaskContext) -> bool:
        """Forgets a call. Returns whether a step under another name may have carried the call
        out."""
        opened, first = self._opened.pop(tracked)
        if not tracked.is_accounted_for:
            self._stop_waiting(tracked)
            # Of equal calls in two conversations, a step may have been counted for the wrong one.
            tracked.is_accounted_for = self._latest.get(tracked.call.name, 0) > opened
        # A step that is still open around the request only wraps the call to the model.
        around = telling.step.lineage() if telling.step else ()
        wrappers = {self._began.get(step) for step in around}
        others = (self._others[index] for index in range(first, len(self._others)))
        is_unsure = any(inside < opened and time not in wrappers for time, inside in others)
        if not self._opened:
            self._others.clear()
        return is_unsure

    def _stop_waiting(self, tracked: TrackedCall) -> None:
        tracked_calls = self._waiting[tracked.call.name]
        tracked_calls.remove(tracked)
        if not tracked_calls:
            del self._waiting[tracked.call.name]


def _goes_by(step: str, tool: str) -> bool:
    """Whether a step's name refers to a tool.

    An MCP client may put the server's name before the tool's, and a decorated function has aliases.
    """
    if step == tool or tool in decorated_names.get(step, ()):
        return True
    shorter, longer = sorted((_SEPARATOR.sub("_", name.lower()) for name in (step, tool)), key=len)
    return longer == shorter or longer.endswith(f"_{shorter}")


def _is_given(arguments: object, given: dict[str, object]) -> bool:
    """Whether a step has the call's arguments. Only plain data is compared, since comparing an
    object would run the agent's code."""
    if not isinstance(arguments, dict):
        return False
    return all(name in given and _is_equal(value, given[name]) for name, value in arguments.items())


def _is_equal(asked: object, given: object) -> bool:
    if type(asked) is dict and type(given) is dict:
        return _is_given(asked, given)
    if type(asked) is list and type(given) is list:
        return len(asked) == len(given) and all(map(_is_equal, asked, given))
    return type(given) in (str, int, float, bool, type(None)) and asked == given
