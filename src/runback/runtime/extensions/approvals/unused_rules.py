"""Names the approval rules that matched no tool, when a run with a policy ends."""

from __future__ import annotations

import warnings
from collections.abc import Container
from contextlib import suppress

from runback.core.policy.rules import UNMATCHED, unmatched_rule
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState


class UnusedRulesObserver(StepObserver):
    def __init__(self, run: RunContext, found_functions: Container[str | None]) -> None:
        """`found_functions` holds the functions that the settings name and that were found."""
        self._run = run
        self._found_functions = found_functions

    def on_call(self, step: StepState) -> None:
        self._run.mode.policy.known_tools.add(step.call.name)

    def on_agent_end(self) -> None:
        run, policy = self._run, self._run.mode.policy
        if not run.mode.is_live or run.mode.diagnostics.stopped:
            return
        if run.replayer:
            policy.known_tools.update(step.name for step in run.replayer.recording.records)
        for name, rule in run.settings.tools.items():
            if not rule.approval or policy.knows(name) or rule.function in self._found_functions:
                continue
            run.recorder.note(UNMATCHED, name)
            # A whole process has no input, and the command that started it prints the note.
            if run.opening.input is not None:
                with suppress(Warning):
                    warnings.warn(f"RUNBACK: {unmatched_rule(name)}", stacklevel=1)
