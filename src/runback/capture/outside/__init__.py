"""Follows what a run does to files and SQLite databases outside any step.

A recording notes each access, and a resume skips the writes that the run has already made. The
replay inside a rollback skips every write, and a plain replay finds out what has changed since. The
notes are defined in `core/log/accesses.py`, and `core/replay/access_matcher.py` pairs them up.
"""

from __future__ import annotations

import sys
import tempfile
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from runback.capture.guard import containment
from runback.capture.outside import operations, step_writes
from runback.capture.outside.tracked_run import TrackedRun, tracked_runs
from runback.capture.outside.tracker import Role, role_of
from runback.runtime.base import patching
from runback.runtime.base.context import unrecorded
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState
from runback.runtime.state.task import caller_of, current_task, main_task

if TYPE_CHECKING:
    from runback.capture.guard.overlay import Overlay
    from runback.runtime.extensions.workspace.tracking import WorkspaceTracker


def install() -> None:
    sys.addaudithook(_audit)
    patching.patch(tempfile, "mkdtemp", operations.make_temporary_folder)
    patching.when_imported("sqlite3", _hook_sqlite)
    for module in ("dbm.gnu", "dbm.ndbm"):
        patching.when_imported(module, lambda dbm: patching.patch(dbm, "open", operations.open_dbm))


def _hook_sqlite(sqlite3: Any) -> None:
    from runback.capture.outside import statements

    statements.install()


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in step_writes.EVENTS:
        step_writes.note_event(event, args)
    if event in operations.EVENTS:
        task = current_task()
        tracked = tracked_runs.get(task.run) if task else None
        if task and tracked and tracked.tracker.role is Role.RECORDING:
            operations.watch(task, tracked, operations.EVENTS[event](*args))
    elif event == "sqlite3.connect/handle" and not sys.is_finalizing():
        # Nothing can be imported while the interpreter exits, and by then the run is over.
        from runback.capture.outside import connections

        connections.forget_path(args[0])


def observe_run(run: RunContext) -> None:
    role = role_of(run)
    overlay = containment.overlays.get(run)
    if role is Role.RECORDING or (role and overlay):
        with unrecorded():
            _start_tracking(run, role, overlay)
    step_writes.observe_run(run)


def _start_tracking(run: RunContext, role: Role, overlay: Overlay | None) -> None:
    tracked = tracked_runs[run] = TrackedRun(run, role, overlay)
    if tracked.tracker.takes_notes:
        run.extensions.add_observer(_AccessObserver(run, tracked))
    if overlay:
        operations.intercept()
    if role is Role.RESUME:
        containment.rules[run] = tracked.contains
    if role is Role.RECORDING and tracked.files.appends.note_sizes(main_task(run), "size after"):
        run.recorder.commit()


class _AccessObserver(StepObserver):
    """Notes the state of open files and transactions around each step of a recording or a resume.

    Most runs have neither, so each method first checks plain attributes and returns at once.
    """

    def __init__(self, run: RunContext, tracked: TrackedRun) -> None:
        self._run = run
        self._tracker = tracked.tracker
        self._appends = tracked.files.appends
        self._transactions = tracked.transactions

    def on_call(self, step: StepState) -> None:
        if self._appends.held or self._appends.opened:
            with unrecorded():
                self._appends.note_sizes(caller_of(self._run, step), "size before")

    def before_function(self, step: StepState) -> None:
        if self._tracker.claims is None and not self._tracker.counts:
            return
        if step.is_new and step.call.kind != "agent":
            self._tracker.go_live(caller_of(self._run, step))

    def before_result(self, step: StepState) -> None:
        if not step.is_new:
            return
        if self._transactions.writing_steps:
            self._transactions.end_step(step)
        if self._appends.held or self._appends.opened:
            with unrecorded():
                self._appends.note_sizes(caller_of(self._run, step), "size after", ending=step)

    def on_agent_end(self) -> None:
        self._tracker.end_run()
        self._transactions.end_run()


def show_recorded_workspace(run: RunContext, workspace: WorkspaceTracker) -> None:
    """Lets a resumed agent's own code see the workspace's files as they were at each step."""
    overlay = containment.overlays.get(run)
    if overlay is None:
        return
    _fill_private_copy(workspace, overlay)
    if run in tracked_runs and not run.values.path_mapping:
        run.extensions.add_observer(_WorkspaceCopyObserver(run, workspace, overlay))


class _WorkspaceCopyObserver(StepObserver):
    def __init__(self, run: RunContext, workspace: WorkspaceTracker, overlay: Overlay) -> None:
        self._run = run
        self._workspace = workspace
        self._overlay = overlay

    def after_replay(self, step: StepState) -> None:
        """Replaces the private copies, which lack the step's work, with the snapshot after the
        step."""
        if self._overlay in containment.holding_the_directory:
            containment.leave_directory(self._overlay)
        with self._run.control.lock, unrecorded():
            self._overlay.discard(self._workspace.root)
            _fill_private_copy(self._workspace, self._overlay)


def _fill_private_copy(workspace: WorkspaceTracker, overlay: Overlay) -> None:
    def copy_of(path: str) -> AbstractContextManager[str | None]:
        if overlay.is_free(path):
            return nullcontext()
        return overlay.changing(path, keep_content=False)

    workspace.fill_private_copy(copy_of)
