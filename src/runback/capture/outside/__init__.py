"""Follows what a run does to files and SQLite databases outside any step.

A recording notes it, and a resume leaves out what the run has done already. The replay inside a
rollback leaves out all of it, and a plain replay finds out what has changed since. The notes, and
the rules for pairing them, are in `core/accesses.py`.
"""

from __future__ import annotations

import sys
import tempfile
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from runback.capture.guard import containment
from runback.capture.outside import operations, step_writes
from runback.capture.outside.runs import Run, runs
from runback.capture.outside.tracker import Role, role_of
from runback.runtime.base import patching
from runback.runtime.pipeline.begin import Crossing, on_step
from runback.runtime.state.run import Session
from runback.runtime.state.task import current_scope, outside

if TYPE_CHECKING:
    from runback.runtime.extensions.workspace.tracking import Files


def install() -> None:
    sys.addaudithook(_audit)
    patching.patch(tempfile, "mkdtemp", operations.make_temporary_folder)
    patching.when_imported("sqlite3", _hook_sqlite)
    for module in ("dbm.gnu", "dbm.ndbm"):
        patching.when_imported(module, lambda dbm: patching.patch(dbm, "open", operations.open_dbm))
    patching.on_start.append(_start)
    on_step.append(_before_step)
    patching.before_body.append(_before_body)
    patching.after_body.append(_after_body)
    patching.after_serving.append(_after_serving)
    patching.on_rewind.append(_fill_private_copy)
    patching.on_finish.append(_finish)
    step_writes.install()


def _hook_sqlite(sqlite3: Any) -> None:
    from runback.capture.outside import statements

    statements.install()


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in step_writes.EVENTS:
        step_writes.note_event(event, args)
    if event in operations.EVENTS:
        scope = current_scope()
        run = runs.get(scope.session) if scope else None
        if scope and run and run.tracker.role is Role.RECORDING:
            operations.watch(scope, run, operations.EVENTS[event](*args))
    elif event == "sqlite3.connect/handle" and not sys.is_finalizing():
        # Nothing can be imported while the interpreter exits, and by then the run is over.
        from runback.capture.outside import databases

        databases.forget_path(args[0])


def _start(session: Session) -> None:
    role = role_of(session)
    overlay = containment.overlays.get(session)
    if role is None or (role is not Role.RECORDING and overlay is None):
        return
    with outside():
        run = runs[session] = Run(session, role, overlay)
        if overlay:
            operations.intercept()
        if role is Role.RESUME:
            containment.rules[session] = run.contains
        if role is Role.RECORDING and run.files.appends.note_sizes(session.scope, "size after"):
            session.commit()


def _before_step(step: Crossing) -> None:
    run = runs.get(step.session)
    if run and run.tracker.takes_notes and run.files.appends.has_files:
        with outside():
            run.files.appends.note_sizes(step.outer, "size before")


def _before_body(step: Crossing) -> None:
    run = runs.get(step.session)
    if run and run.tracker.takes_notes and step.is_new and step.call.kind != "agent":
        run.tracker.go_live(step.outer)


def _after_body(step: Crossing) -> None:
    run = runs.get(step.session)
    if not (run and run.tracker.takes_notes and step.is_new):
        return
    run.transactions.end_step(step)
    if run.files.appends.has_files:
        with outside():
            run.files.appends.note_sizes(step.outer, "size after", ending=step)


def _after_serving(step: Crossing) -> None:
    """The workspace's snapshot from after this step is truer than the private copies of its files,
    which lack what the step did."""
    run, workspace = runs.get(step.session), step.session.files
    if run and run.overlay and workspace and not step.session.path_mapping:
        if run.overlay in containment.holding_the_directory:
            containment.leave_directory(run.overlay)
        with step.session.lock, outside():
            run.overlay.discard(workspace.root)
            _fill_private_copy(workspace)


def _fill_private_copy(workspace: Files) -> None:
    overlay = containment.overlays.get(workspace.session)
    if overlay is None:
        return

    def copy_of(path: str) -> AbstractContextManager[str | None]:
        if overlay.is_free(path):
            return nullcontext()
        return overlay.changing(path, keep_content=False)

    workspace.fill(copy_of)


def _finish(session: Session) -> None:
    if run := runs.get(session):
        run.tracker.end_run()
        if run.tracker.takes_notes:
            run.transactions.end_run()
