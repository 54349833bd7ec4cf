"""Follows the scratch copy of the workspace in which a replay or a fork runs."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

from msgspec.structs import replace

from runback.core.log.diagnostics import Gap
from runback.core.log.entries import Snapshot, StepRecord
from runback.core.log.overlaps import Overlaps
from runback.core.mismatch import Mismatch
from runback.core.replay.modes.replay import ReplayMode
from runback.core.values.path_mapping import PathMapping
from runback.runtime.base import call_sites
from runback.runtime.extensions.workspace.restoring import snapshots_of
from runback.runtime.extensions.workspace.tracking import (
    WorkspaceTracker,
    is_under_any,
    open_workspace,
    printable_path,
    relative_path,
    workspace_operation,
)
from runback.store import Store
from runback.store.objects import Objects
from runback.workspace import changes

if TYPE_CHECKING:
    from runback.runtime.state.run import RunContext

_STATES = {
    "added": ("absent", "present"),
    "removed": ("present", "absent"),
    "modified": ("one content", "another"),
}


class ScratchTracker(WorkspaceTracker):
    """For a replay or a fork, which runs in a copy.

    What the agent's own code writes is written again, so that is compared with the recording.
    Whatever else changed, by a step or from outside, is brought forward.
    """

    def __init__(self, run: RunContext, store: Store, mode: ReplayMode, moved: PathMapping) -> None:
        objects = Objects(store, keeps=run.recorder.is_writing)
        copy = open_workspace(moved.copy, objects, run.settings, moved.root)
        super().__init__(run, objects, copy)
        self.root, self._mode = moved.root, mode
        self._own, self._code = mode.recording.files("wrote"), mode.recording.files("code")
        self._synced = self.snapshot()
        self._has_jumped = False
        assert mode.recording.workspace
        self._todays = self._paths(mode.recording.workspace.digest, self._synced)
        """What differs from the start, such as the agent's script."""
        self._served: list[StepRecord] = []
        """The steps that were brought forward since the last `catch_up`."""
        self._put("start", mode.recording.workspace.digest, mode.recording.workspace.commit)

    def _entry(self, purpose: str, digest: bytes, commit: str | None = None) -> Snapshot:
        entry, recording = super()._entry(purpose, digest, commit), self._mode.recording
        if recording.worker_paths and recording.workspace:
            # A cluster's worker has the project in a folder of its own, which no later replay has.
            return replace(entry, root=recording.workspace.root)
        return entry

    def changed_by_recorded_run(self) -> set[str]:
        seen = snapshots_of(self._mode.recording, ("start", "end"))
        return self._paths(seen[0], seen[-1])

    def compare(self, step: StepRecord) -> None:
        if step.files:
            self._compare(step.files[0], step)

    def end(self) -> None:
        ends = [s for s in self._mode.recording.timeline.snapshots if s.purpose == "end"]
        if ends and self._mode.recording.is_complete and not self._mode.next_expected():
            self._compare(ends[-1].digest, None)
        super().end()

    @workspace_operation
    def _compare(self, recorded: bytes, step: StepRecord | None) -> None:
        mode = self._mode
        if not mode.is_on_course or mode.pending_skip or self._is_jumping():
            return
        present = self.workspace.snapshot()
        self._own |= self._paths(self._synced, present)
        for found in changes(self.objects, recorded, present):
            if is_under_any(found.path, self._own) and "__pycache__" not in found.path:
                then, today = _STATES[found.change]
                number, name = (step.number, step.name) if step else (None, None)
                mode.diagnostics.mismatch = Mismatch(
                    number, "files", printable_path(found.path), then, today, name
                )
                if step:
                    mode.drift(mode.diagnostics.mismatch)
                    self.run.control.stop()
                return

    def _is_jumping(self) -> bool:
        return self._mode.diagnostics.started_from is not None and not self._has_jumped

    @workspace_operation
    def apply_recorded_changes(self, step: StepRecord) -> None:
        if not step.files:
            return
        its_own = self._paths(*step.files)
        self._own |= self._paths(self._synced, self.workspace.snapshot())
        spared = self._code if self._is_jumping() else self._code | self._own
        is_in_step = self._mode.is_on_course or self._is_jumping()
        self._restore(
            step.files[1], lambda p: p in its_own or (is_in_step and not is_under_any(p, spared))
        )
        self._synced = self.workspace.snapshot()
        self._has_jumped = self._mode.diagnostics.started_from is not None
        self._served = [step] if is_in_step else [*self._served, step]

    @functools.cached_property
    def _overlaps(self) -> Overlaps:
        return Overlaps(self._mode.recording.records)

    @workspace_operation
    def catch_up(self) -> None:
        """A process goes on working after the step that started it, and people edit files too. What
        changed between a served step and the next one is taken to belong to the served step."""
        served, self._served = self._served, []
        for step in served:
            following = self._overlaps.snapshot_after.get(step.number)
            if step.files and following and following != step.files[1]:
                self._bring_in(step.files[1], following)

    def _bring_in(self, old: bytes, new: bytes) -> None:
        present = self.workspace.snapshot()
        self._own |= self._paths(self._synced, present)
        spared = self._code | self._own | self._paths(old, present)
        changed = self._paths(old, new)
        self._restore(new, lambda path: path in changed and not is_under_any(path, spared))
        self._synced = self.workspace.snapshot()

    @workspace_operation
    def paths_that_differ(self, step: StepRecord) -> set[str]:
        if not step.files:
            return set()
        paths = self._paths(step.files[0], self.workspace.snapshot()) - self._todays
        # The recorded snapshot may have caught the work of a step beside this one half done.
        for other in self._overlaps.running_beside.get(step.number, ()):
            paths -= self.changed_by(other)
        return {path for path in paths if "__pycache__" not in path}

    def note_access(self, verb: str, file: str, step: int) -> bool:
        if super().note_access(verb, file, step):
            return True
        path = relative_path(file, self.root)
        if path and verb != "read":
            reason = f"writing {printable_path(path)} in the original workspace was refused"
            self.run.control.refuse(Gap(None, call_sites.location(), reason, "file"))
        if path and path not in self._code and os.path.isfile(file):
            reason = f"{printable_path(path)} was read as it is today, from the original workspace"
            self.run.recorder.note_gap(Gap(None, call_sites.location(), reason, "file"))
        return path is not None
