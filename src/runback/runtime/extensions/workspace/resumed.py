"""Follows the workspace of a resumed run, which works in the real folder.

Up to the first live step, the agent's own code runs a second time. It has to find the files that it
reads or writes outside any step as it found them the first time. So its private copy gets those
files as they were at the start, and then as they were after each replayed step. The real files are
left alone, so a resume that is killed on the way harms nothing.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress

from runback.core.log.accesses import accesses_of
from runback.core.log.entries import StepRecord
from runback.core.replay.modes.replay import ReplayMode
from runback.isolation.temporary_folder import remove_tree
from runback.runtime.extensions.workspace.restoring import snapshots_of
from runback.runtime.extensions.workspace.tracking import (
    FILES_TOPIC,
    CopyOf,
    WorkspaceTracker,
    is_under_any,
    open_workspace,
    workspace_operation,
)
from runback.runtime.state.run import RunContext
from runback.store import Store
from runback.store.objects import Objects
from runback.workspace.applying import create


class ResumeTracker(WorkspaceTracker):
    def __init__(self, run: RunContext, store: Store, mode: ReplayMode) -> None:
        recording, start = mode.recording, mode.recording.workspace
        assert start
        objects = Objects(store)
        workspace = open_workspace(os.fsdecode(start.root), objects, run.settings)
        super().__init__(run, objects, workspace)
        self._mode = mode
        self._visible_snapshot: bytes | None = None
        """The snapshot that the agent is to see. It is None once the resume runs live."""
        notes = recording.noted(FILES_TOPIC)
        self._noted = {(verb, path, step) for verb, path, step in notes}
        self._agents_paths = {path for _, path, step in notes if not step}
        """The paths that the agent's own code used outside any step."""
        # The agent needs its current code, and a database must not change under its connection.
        self._agents_paths -= recording.files("code") | recording.files("opened")
        self._write_entry("resumed", self.snapshot())
        last = recording.timeline.snapshots[-1]
        if last.purpose == "found":
            self._repair_interrupted_resume(last.digest)
        if self._agents_paths and mode.next_expected():
            self._visible_snapshot = start.digest

    @workspace_operation
    def _repair_interrupted_resume(self, found: bytes) -> None:
        """Restores the files as an interrupted resume of an earlier version `found` them.

        Earlier versions rewound the real files during a resume. A file that is in no state that the
        run recorded has been edited since, and stays.
        """
        current = self.workspace.snapshot()
        recorded = set(snapshots_of(self._mode.recording, ("start",)))
        edited = set.intersection(*(self._changed_paths(digest, current) for digest in recorded))
        self._save_and_restore(found, lambda path: self._is_agents(path) and path not in edited)

    def _save_and_restore(self, target: bytes, select: Callable[[str], bool]) -> None:
        self.run.recorder.commit_alone(self._entry("saved", self.workspace.snapshot()))
        self._restore(target, select)
        self.run.recorder.commit_alone(self._entry("restored", self.workspace.snapshot()))

    @workspace_operation
    def apply_recorded_changes(self, step: StepRecord) -> None:
        if self._visible_snapshot is None:
            return
        if step.files:
            self._visible_snapshot = step.files[1]
        if self.run.mode.is_live and not self._mode.next_expected():
            after_last_step, self._visible_snapshot = self._visible_snapshot, None
            if not accesses_of(self._mode.recording):
                self._make_way_for_last_writes(after_last_step)

    def _make_way_for_last_writes(self, after_last_step: bytes) -> None:
        """Restores the files that the agent wrote after its last step, unless others edited them.

        A recording of an earlier version does not list those writes, so the resume cannot skip
        them, and the agent is about to make them again.
        """
        recording = self._mode.recording
        current = self.workspace.snapshot()
        last_recorded = snapshots_of(recording, ("start", "end", "restored"))[-1]
        edited_by_others = self._changed_paths(last_recorded, current)
        written = (recording.files("wrote") & self._agents_paths) - edited_by_others
        changed = self._changed_paths(after_last_step, current)
        if any(is_under_any(path, written) for path in changed):
            self._save_and_restore(after_last_step, lambda path: is_under_any(path, written))

    def snapshot_before_live_step(self) -> bytes:
        self._visible_snapshot = None
        return self.snapshot()

    @workspace_operation
    def fill_private_copy(self, copy_of: CopyOf) -> None:
        if self._visible_snapshot is None:
            return
        for path, old, new in self.workspace.plan(self._visible_snapshot, self._is_agents).edits:
            if old and new and old.kind == new.kind == "folder":
                continue
            with suppress(OSError), copy_of(os.path.join(self.root, path)) as copy:
                if copy is None:
                    continue
                remove_tree(copy)
                if new and new.kind == "folder":
                    os.mkdir(copy)
                elif new:
                    create(self.objects, new, copy)

    def _is_agents(self, path: str) -> bool:
        return is_under_any(path, self._agents_paths)
