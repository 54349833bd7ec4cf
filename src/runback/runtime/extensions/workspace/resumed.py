"""Follows the real workspace while a run is resumed."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from runback.core.log.accesses import accesses_of
from runback.core.log.entries import StepRecord
from runback.core.replay.modes.replay import ReplayMode
from runback.isolation.temporary_folder import remove_tree
from runback.runtime.extensions.workspace.restoring import snapshots_of
from runback.runtime.extensions.workspace.tracking import (
    CopyOf,
    WorkspaceTracker,
    is_under_any,
    open_workspace,
    workspace_operation,
)
from runback.store import Store
from runback.store.objects import Objects
from runback.workspace.applying import create

if TYPE_CHECKING:
    from runback.runtime.state.run import RunContext


class ResumeTracker(WorkspaceTracker):
    """For a resumed run, which works in the real workspace.

    The agent's own code runs again on the way, and has to meet the files that it reads or writes
    outside any step as it did. So its private copy gets them as they were at the start, and then
    after each served step. The real files are left alone, and a kill on the way harms nothing.
    """

    def __init__(self, run: RunContext, store: Store, mode: ReplayMode) -> None:
        objects, start = Objects(store), mode.recording.workspace
        assert start
        workspace = open_workspace(os.fsdecode(start.root), objects, run.settings)
        super().__init__(run, objects, workspace)
        self._mode = mode
        self._shown: bytes | None = None
        """The snapshot that the agent is to see, until it has caught up."""
        noted = mode.recording.noted("files")
        self._noted = {(verb, path, step) for verb, path, step in noted}
        self._own = {path for _, path, step in noted if not step}
        # A database must not change under its connection.
        self._own -= mode.recording.files("code") | mode.recording.files("opened")
        self._put("resumed", self.snapshot())
        if (last := mode.recording.timeline.snapshots[-1]).purpose == "found":
            self._mend(last.digest)
        if self._own and mode.next_expected():
            self._shown = start.digest

    @workspace_operation
    def _mend(self, found: bytes) -> None:
        """Earlier versions rewound the real files, and one of those resumes was killed meanwhile.
        A file that is in no state that the run recorded has been edited since, and stays."""
        present = self.workspace.snapshot()
        recorded = set(snapshots_of(self._mode.recording, ("start",)))
        edited = set.intersection(*(self._paths(each, present) for each in recorded))
        self._replace(found, lambda path: self._is_own(path) and path not in edited)

    def _replace(self, target: bytes, select: Callable[[str], bool]) -> None:
        self.run.recorder.commit_alone(self._entry("saved", self.workspace.snapshot()))
        self._restore(target, select)
        self.run.recorder.commit_alone(self._entry("restored", self.workspace.snapshot()))

    @workspace_operation
    def apply_recorded_changes(self, step: StepRecord) -> None:
        if self._shown and step.files:
            self._shown = step.files[1]
        if self._shown and self.run.mode.is_live and not self._mode.next_expected():
            shown, self._shown = self._shown, None
            if not accesses_of(self._mode.recording):
                self._make_way_for_last_writes(shown)

    def _make_way_for_last_writes(self, after_last_step: bytes) -> None:
        """A recording of an earlier version does not say what the agent wrote after its last step,
        so it is about to write that again. Those files go back, unless another has been at them."""
        recording, present = self._mode.recording, self.workspace.snapshot()
        known = snapshots_of(recording, ("start", "end", "restored"))[-1]
        written = (recording.files("wrote") & self._own) - self._paths(known, present)
        if any(is_under_any(path, written) for path in self._paths(after_last_step, present)):
            self._replace(after_last_step, lambda path: is_under_any(path, written))

    def snapshot_before_live_step(self) -> bytes:
        self._shown = None
        return self.snapshot()

    @workspace_operation
    def fill_private_copy(self, copy_of: CopyOf) -> None:
        if self._shown is None:
            return
        for path, old, new in self.workspace.plan(self._shown, self._is_own).edits:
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

    def _is_own(self, path: str) -> bool:
        return is_under_any(path, self._own)
