"""In a fork with a fault: notes where each call is made, and hurries the clock of a long retry."""

from __future__ import annotations

import inspect
from types import CodeType, FrameType
from typing import TypeAlias

from runback.core.log.facts import Facts
from runback.core.replay.modes.faulted_fork import FaultedForkMode
from runback.runtime.base import call_sites
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState

_Stack: TypeAlias = list[tuple[CodeType, int]]
"""The user's functions and their lines, outermost first."""

_RACES = ("finished", "is over")
"""The sources of the readings that say which threads and futures had finished."""
_UNHURRIED_TRIES = 30
_SECONDS_PER_LATER_TRY = 3600
"""A retry loop with a deadline has to reach that deadline before it is taken to be endless."""


class FaultObserver(StepObserver):
    def __init__(self, run: RunContext) -> None:
        assert isinstance(run.mode, FaultedForkMode)
        self._run = run
        self._mode = run.mode
        fault = run.mode.change.fault
        self._has_races_to_reopen = fault is not None and fault.kind == "reorder"
        self._stacks: dict[int, _Stack] = {}
        """For each recorded step, the user's frames when it was first called."""
        self._latest_effect: _Stack = []
        self._frames_of_retry: list[FrameType] = []
        """The frames of the latest try. They are kept only once the retries seem endless."""
        self._reopen_races()

    def after_decision(self, step: StepState) -> None:
        facts = step.notes.facts
        code = _code_of(step)
        frames = call_sites.users_stack()
        stack = [(frame.f_code, frame.f_lineno) for frame in frames]
        place = f"{stack[-1][0].co_filename}:{stack[-1][1]}" if stack else None
        definition = f"{code.co_filename}:{code.co_firstlineno}" if code else None
        if definition and call_sites.users_caller(()) is None:
            # A framework makes the call, so the tool itself is the nearest code of the user's.
            place = definition
        parting = self._parting(step, stack)
        is_long_retry = self._mode.faults_given > _UNHURRIED_TRIES
        if is_long_retry and {"fault", "stop"} & (step.decision.facts or {}).keys():
            parting = self._line_of_loop(frames)
        lines: Facts = {"place": place, "defined_at": definition, "parts_at": parting}
        moved = self._run.values.path_mapping
        for fact, line in lines.items():
            if line:
                facts[fact] = moved.back.moved(line) if moved else line
        if code and {"current", "key"} <= set(code.co_names):
            facts["reads_key"] = True
        if is_long_retry:
            self._run.readings.lead += _SECONDS_PER_LATER_TRY
        self._reopen_races()

    def _parting(self, step: StepState, stack: _Stack) -> str | None:
        """Returns the line that makes a retry, or that follows one effect with the next.

        That is where the call's stack parts from its first try's, or else from the latest effect's.
        """
        earlier = self._latest_effect
        if step.recorded:
            earlier = self._stacks.get(step.recorded.number, earlier)
            self._stacks.setdefault(step.recorded.number, stack)
        if step.is_effect:
            self._latest_effect = stack
        for (code, line), (earlier_code, earlier_line) in zip(stack, earlier, strict=False):
            if code is not earlier_code:
                break
            if line != earlier_line:
                return f"{code.co_filename}:{line}"
        return None

    def _line_of_loop(self, frames: list[FrameType]) -> str | None:
        """The loop is in the innermost frame that has lasted from one try to the next."""
        lasting = [frame for frame in frames if frame in self._frames_of_retry]
        self._frames_of_retry = frames
        return f"{lasting[-1].f_code.co_filename}:{lasting[-1].f_lineno}" if lasting else None

    def _reopen_races(self) -> None:
        """A replay tells the agent which thread won. Another order needs the real winner."""
        if self._has_races_to_reopen and self._mode.next_expected() is None:
            self._has_races_to_reopen = False
            self._run.readings.forget(_RACES)


def _code_of(step: StepState) -> CodeType | None:
    function = step.call.function
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    return code if code and call_sites.is_users(code.co_filename) else None
