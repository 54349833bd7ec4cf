"""Keeps a replay or a fork from missing the writes of the steps that it replays.

A replayed step writes nothing. That is usually right, since the real file still holds what the step
wrote. It is wrong if the file is gone, was in a temporary folder, or has been reset in the private
copy, as by an agent that drops its tables at start-up.

So a recording notes which files and tables each step changed, and a rerun follows which of them it
has reset. A discovered tool whose writes would be missing runs again, contained. Any other step is
replayed, and is named in a gap if the agent later uses what that step should have written.
"""

from __future__ import annotations

import os
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any, NamedTuple

from runback.capture.guard.containment import overlays
from runback.capture.guard.step_context import is_harmless_caller, unlabelled_tool
from runback.capture.outside import contents, operations, tables
from runback.capture.outside.later_writes import LaterWrites
from runback.capture.outside.tables import WHOLE_FILE
from runback.capture.outside.tracked_run import tracked_runs
from runback.core.log import found_tools
from runback.core.log.accesses import accesses_of
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.policy.containment import is_system_path
from runback.core.replay.modes.fork import ForkMode
from runback.core.replay.modes.replay import ReplayMode
from runback.core.replay.modes.rollback import RollbackMode
from runback.core.replay.sandbox import can_be_run_again
from runback.runtime.base import call_sites
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions.resume.repeated_work import is_log_or_cache
from runback.runtime.extensions.workspace.observer import workspace_of
from runback.runtime.pipeline.intents import keep_readings
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext, current_task

TOPIC = "step writes"
_MAX_PER_STEP = 100
_LISTINGS = ("os.listdir", "os.scandir")
EVENTS = frozenset((*operations.EVENTS, *_LISTINGS, "tempfile.mkdtemp", "tempfile.mkstemp"))


class StepWrite(NamedTuple):
    path: str
    table: str
    """In a database, the table's name. Otherwise, and where that is unknown, `WHOLE_FILE`."""
    is_removal: bool = False
    is_temporary: bool = False
    """Whether the path is one that `tempfile` chose, so that a rerun will have another."""


class _WriteCollector:
    """Notes what the steps of one run change."""

    def __init__(self) -> None:
        self.temporary: dict[str, bool] = {}
        """The paths that `tempfile` has made, and whether that was outside any step."""
        self.changed: dict[StepState, dict[tuple[str, str], None]] = {}

    def add(self, step: StepState, path: str, table: str) -> None:
        changed = self.changed.setdefault(step, {})
        if len(changed) < _MAX_PER_STEP:
            changed[path, table] = None

    def take(self, run: RunContext, step: StepState) -> list[StepWrite]:
        """Returns what a step has changed, now that it ends, and forgets the step."""
        overlay = overlays.get(run)
        writes = []
        for path, table in self.changed.pop(step, ()):
            made = next(filter(self.temporary.__contains__, _with_parents(path)), None)
            if made and not self.temporary[made]:
                # A step's own scratch file would get another name if the step ran again.
                continue
            with unrecorded():
                exists = os.path.lexists(overlay.locate(path) if overlay else path)
            writes.append(StepWrite(path, table, not exists, made is not None))
        return writes


class _MissingWrites:
    """Knows which of the recorded writes a replay or a fork lacks."""

    def __init__(self, run: RunContext) -> None:
        assert isinstance(run.mode, ReplayMode)
        recording = run.mode.recording
        self._matcher = run.mode.matcher
        self._overlay = overlays[run]
        self._tree_or_none = recording.tree_or_none
        self.writes: dict[int, list[StepWrite]] = defaultdict(list)
        for number, *write in recording.noted(TOPIC):
            self.writes[number].append(StepWrite(*write))
        for access in accesses_of(recording):
            # A write through a file that was open already shows only in the file's size.
            step = recording.step(access.after) if access.verb == "size after" else None
            while step and _is_followed(run, access.path):
                if step.kind == "tool":
                    self.writes[step.number].append(StepWrite(access.path, WHOLE_FILE))
                step = recording.step(step.parent)
        self._discovered: dict[str, deque[StepRecord]] = defaultdict(deque)
        for step in recording.records if self.writes else ():
            if found_tools.is_found(step):
                self._discovered[step.name].append(step)
        self.reset: dict[str, set[str]] = {}
        """For each path, the tables whose earlier content the rerun has thrown away."""
        self._missing: dict[str, dict[str, StepRecord]] = {}
        """For each path and table, the first replayed step whose write to it is missing."""
        self.later: LaterWrites | None = None
        if isinstance(run.mode, ForkMode) and self.writes:
            lasting = [
                (number, write.path, write.table)
                for number, writes in self.writes.items()
                for write in writes
                if not write.is_temporary
            ]
            self.later = LaterWrites(run.mode, lasting)

    def must_run(self, name: str, arguments: dict[str, Any]) -> bool:
        """Whether this is a call of a discovered tool that has to run again for its writes."""
        steps = self._discovered.get(name)
        while steps and self._matcher.is_matched(steps[0]):
            steps.popleft()
        if not steps:
            return False
        waiting = (step for step in steps if not self._matcher.is_matched(step))
        step = next(
            (each for each in waiting if self._tree_or_none(each.input) == arguments), steps[0]
        )
        if "native" in step.facts or not can_be_run_again(step):
            return False
        return any(map(self._is_lost, self.writes.get(step.number, ())))

    def _is_lost(self, write: StepWrite) -> bool:
        """Whether the rerun's files lack this write."""
        path = write.path
        overlay = self._overlay
        if write.is_temporary:
            return True
        with unrecorded():
            if write.is_removal:
                return overlay.is_private(path) and os.path.lexists(overlay.locate(path))
            if not os.path.lexists(path):
                return True
        if write.table == WHOLE_FILE and path in self.reset:
            return True
        if write.table in self.reset.get(path, ()):
            return True
        return any(WHOLE_FILE in self.reset.get(each, ()) for each in _with_parents(path))

    def note_replayed(self, step: StepRecord) -> None:
        if self.later and step.number in self.writes:
            self.later.note_replayed(e.number for e in (step, *self._matcher.descendants(step)))
        for write in filter(self._is_lost, self.writes.get(step.number, ())):
            self._missing.setdefault(write.path, {}).setdefault(write.table, step)
            if write.is_temporary:
                name = os.path.basename(write.path)
                self._missing.setdefault(name, {}).setdefault(write.table, step)

    @property
    def lacks_writes(self) -> bool:
        return bool(self._missing)

    def use(self, run: RunContext, path: str, sql: str | None = None) -> None:
        """Reports missing writes as the agent reads a file, lists a folder or runs `sql` on a
        database."""
        names = [path]
        if path.startswith(os.path.join(os.path.dirname(self._overlay.folder), "tmp", "")):
            # This rerun's temporary folder has another name than the recording's.
            names.append(os.path.basename(path))
        names += [each for each in list(self._missing) if os.path.dirname(each) == path]
        for name in names:
            for table, step in list(self._missing.get(name, {}).items()):
                if sql is None or table == WHOLE_FILE or tables.is_mentioned(table, sql):
                    self._missing[name].pop(table, None)
                    _report(run, step, name)


def _report(run: RunContext, step: StepRecord, path: str) -> None:
    diagnostics = run.mode.diagnostics
    if diagnostics.mismatch or diagnostics.stopped:
        return
    reason = (
        f"{step.name} was replayed and cannot run again, so what it wrote to {path} is missing "
        "from the files that the agent then used"
    )
    gap = Gap(step.number, call_sites.location(), reason, "file")
    # A replay that matches all the same has no gap.
    gaps = diagnostics.gaps if isinstance(run.mode, ForkMode) else diagnostics.changed_reads
    gaps.append(gap)


_collectors: RunLocal[_WriteCollector] = RunLocal()
_reruns: RunLocal[_MissingWrites] = RunLocal()


def observe_run(run: RunContext) -> None:
    if run.recorder.is_writing:
        _collectors[run] = _WriteCollector()
    if run in overlays and not (run.mode.is_live or isinstance(run.mode, RollbackMode)):
        with unrecorded():
            _reruns[run] = _MissingWrites(run)
        if _reruns[run].writes:
            run.extensions.add_observer(_ReplayedWritesObserver(run, _reruns[run]))
    if run in _collectors or run in _reruns:
        run.extensions.add_observer(_WritesObserver(run))


class _WritesObserver(StepObserver):
    """Notes what each step that runs has written."""

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._collector = _collectors.get(run)
        self._rerun = _reruns.get(run)

    def before_result(self, step: StepState) -> None:
        run = self._run
        writes: list[StepWrite] = []
        if self._collector and step in self._collector.changed:
            writes = self._collector.take(run, step)
        elif self._rerun is None and not step.request.is_unlabelled:
            return
        if run.mode.is_live and not step.is_new:
            return
        if self._rerun and step.recorded:
            # Only a recording sees the writes through a file that was open already.
            writes += self._rerun.writes.get(step.recorded.number, ())
        for write in list(dict.fromkeys(writes))[:_MAX_PER_STEP]:
            run.recorder.note(TOPIC, [step.number, *write])
        if step.request.is_unlabelled:
            tracked = tracked_runs.get(run)
            appends = tracked.files.appends if tracked else None
            if writes or (appends and (appends.held or appends.opened)):
                # If the tool runs again, it will read the clock and draw its random numbers again.
                keep_readings(run, step)


class _ReplayedWritesObserver(StepObserver):
    """Follows the writes that a replay or a fork skips."""

    def __init__(self, run: RunContext, rerun: _MissingWrites) -> None:
        self._run = run
        self._rerun = rerun

    def on_call(self, step: StepState) -> None:
        with self._run.control.lock:
            if self._rerun.must_run(step.call.name, step.call.input):
                step.call.must_run = True

    def after_replay(self, step: StepState) -> None:
        recorded = step.recorded
        assert recorded
        self._rerun.note_replayed(recorded)
        # A fork has notes of its own, for its own replays and forks.
        for write in self._rerun.writes.get(recorded.number, ()):
            self._run.recorder.note(TOPIC, [step.number, *write])


def note_event(event: str, args: tuple[Any, ...]) -> None:
    """Follows one of the audit `EVENTS`."""
    task = current_task()
    if task is None or task.run.control.is_closed:
        return
    rerun = _reruns.get(task.run)
    if event.startswith("tempfile."):
        collector = _collectors.get(task.run)
        if collector and (path := _path(task, args[0])):
            collector.temporary[path] = not _open_steps(task)
        return
    if event in _LISTINGS:
        operation = operations.FileOperation("read", args[0] or os.curdir, is_reading=True)
    else:
        operation = operations.EVENTS[event](*args)
    used = operation.path if operation.is_reading else operation.source
    if rerun and rerun.lacks_writes and used:
        path = _path(task, used)
        if path:
            rerun.use(task.run, path)
    if rerun and rerun.later and operation.is_reading and (steps := _open_steps(task)):
        path = _path(task, used)
        if path and not is_harmless_caller():
            rerun.later.note_read(steps[0], path)
    if operation.verb != "read" and (rerun or task.step) and not is_harmless_caller():
        _change_file(task, operation)


def _change_file(task: TaskContext, operation: operations.FileOperation) -> None:
    is_opening = operation.verb in ("write", "append", "update")
    path = _path(task, operation.path, operation.folder, follow=is_opening)
    if path is None:
        return
    with unrecorded():
        if operation.verb in ("mkdir", "write", "append", "update") and contents.is_special(path):
            # It is a device, a pipe, or a folder that is there already.
            return
    keeps_content = operation.verb in ("append", "update", "mkdir")
    _change(task, path, WHOLE_FILE, resets=not keeps_content)
    source = _path(task, operation.source, follow=False) if operation.source else None
    if source:
        _change(task, source, WHOLE_FILE, resets=True)


def is_watching(task: TaskContext, sql: str) -> bool:
    """Whether `note_statement` has to be told of this statement."""
    return task.run in _reruns or bool(task.step and tables.changes_in(sql))


def note_statement(task: TaskContext, database: str, sql: str) -> None:
    """Follows a statement or a script that is about to run on the database in this file."""
    overlay = overlays.get(task.run)
    rerun = _reruns.get(task.run)
    path = overlay.original_of(database) if overlay else database
    changes = tables.changes_in(sql)
    if rerun and rerun.lacks_writes and (not changes or any(resets for _, resets in changes)):
        rerun.use(task.run, path, sql)
    if rerun and rerun.later:
        rerun.later.note_statement(next(iter(_open_steps(task)), None), path, sql)
    for table, resets in changes:
        _change(task, path, table, resets=resets)
    if changes:
        for step in _open_steps(task):
            step.call.has_acted = True
        if tool := unlabelled_tool(task):
            tool.notes.facts["writes"] = True


def _change(task: TaskContext, path: str, table: str, *, resets: bool) -> None:
    run = task.run
    if not _is_followed(run, path):
        return
    rerun = _reruns.get(run)
    if resets and rerun:
        rerun.reset.setdefault(path, set()).add(table)
        if rerun.later and table == WHOLE_FILE:
            rerun.later.note_replaced(path)
    if collector := _collectors.get(run):
        for step in _open_steps(task):
            collector.add(step, path, table)


def _is_followed(run: RunContext, path: str) -> bool:
    """Whether writes to a path are followed. A workspace's snapshots cover its own files."""
    workspace = workspace_of(run)
    if workspace and path.startswith(workspace.root + os.sep):
        return False
    return not (is_system_path(path) or is_log_or_cache(path))


def _open_steps(task: TaskContext) -> list[StepState]:
    around = task.step.lineage() if task.step else ()
    return [step for step in around if step.call.kind != "agent" and not step.is_over]


def _path(
    task: TaskContext, given: Any, folder: int | None = None, *, follow: bool = True
) -> str | None:
    """Returns the real path that the agent's name for a file stands for."""
    overlay = overlays.get(task.run)
    with unrecorded(), suppress(OSError, ValueError, TypeError):
        path = operations.resolved(given, folder, follow=follow)
        return overlay.original_of(path) if overlay else path
    return None


def _with_parents(path: str) -> list[str]:
    paths = [path]
    while (parent := os.path.dirname(paths[-1])) != paths[-1]:
        paths.append(parent)
    return paths
