"""In a fork with a fault: notes where each call is made, and hurries the clock of a long retry."""

from __future__ import annotations

import inspect
from types import CodeType

from runback.core.replay.modes.faulted_fork import FaultedForkMode
from runback.runtime.base import call_sites
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState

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
        self._reopen_races()

    def after_decision(self, step: StepState) -> None:
        facts = step.notes.facts
        code = _code_of(step)
        place = call_sites.location()
        if code and call_sites.users_caller(()) is None:
            # A framework makes the call, so the tool itself is the nearest code of the user's.
            place = f"{code.co_filename}:{code.co_firstlineno}"
        if place:
            moved = self._run.values.path_mapping
            facts["place"] = moved.back.moved(place) if moved else place
        if code and {"current", "key"} <= set(code.co_names):
            facts["reads_key"] = True
        if self._mode.faults_given > _UNHURRIED_TRIES:
            self._run.readings.lead += _SECONDS_PER_LATER_TRY
        self._reopen_races()

    def _reopen_races(self) -> None:
        """A replay tells the agent which thread won. Another order needs the real winner."""
        if self._has_races_to_reopen and self._mode.next_expected() is None:
            self._has_races_to_reopen = False
            self._run.readings.forget(_RACES)


def _code_of(step: StepState) -> CodeType | None:
    function = step.call.function
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    return code if code and call_sites.is_users(code.co_filename) else None
