"""Saves a run's workspace around each step, and keeps a rerun's copy of it up to date.

This module is light, so that a run without a workspace does not load the code for snapshots.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from runback.core.errors import Stop
from runback.core.replay.decision import Source
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.step import StepState
from runback.runtime.state.task import is_alone

if TYPE_CHECKING:
    from runback.runtime.extensions.workspace.tracking import WorkspaceTracker

_KINDS_THAT_WRITE_NO_FILES = ("model", "http", "checkpoint", "claim")


class WorkspaceObserver(StepObserver):
    def __init__(self, run: RunContext, tracker: WorkspaceTracker) -> None:
        self._run = run
        self._tracker = tracker

    def after_decision(self, step: StepState) -> None:
        if step.recorded and is_alone(self._run, step.caller):
            self._tracker.compare(step.recorded)

    def intent_fields(self, step: StepState) -> dict[str, Any]:
        if step.request.is_part:
            return {}
        # A step that a resume continues keeps the snapshot from before its first try.
        before = step.record.files[0] if step.record.files else None
        if step.does_new_work:
            current = self._tracker.snapshot_before_live_step()
        else:
            current = before or self._tracker.snapshot()
        return {"files": (before or current, current)}

    def before_result(self, step: StepState) -> None:
        is_overridden = step.decision.source is Source.OVERRIDE
        if is_overridden and step.request.pid is not None:
            # The process's start was replayed, so it counts as run. Only its result is changed.
            self.after_replay(step)

    def result_fields(self, step: StepState) -> dict[str, Any]:
        record = step.record
        if record.files and record.kind not in _KINDS_THAT_WRITE_NO_FILES:
            # The result matters more than the snapshot, whose failure stops the next step.
            with suppress(Stop):
                return {"files": (record.files[0], self._tracker.snapshot())}
        return {}

    def after_replay(self, step: StepState) -> None:
        assert step.recorded
        with self._run.control.lock:
            self._tracker.apply_recorded_changes(step.recorded)

    def on_run_end(self) -> None:
        self._tracker.end()


_workspaces: RunLocal[WorkspaceTracker] = RunLocal()


def observe_workspace(run: RunContext, tracker: WorkspaceTracker) -> None:
    _workspaces[run] = tracker
    run.extensions.add_observer(WorkspaceObserver(run, tracker))


def workspace_of(run: RunContext) -> WorkspaceTracker | None:
    return _workspaces.get(run)
