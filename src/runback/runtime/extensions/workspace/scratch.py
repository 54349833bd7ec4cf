"""Keeps the scratch copy of the workspace, in which a replay or a fork runs, up to date.

The agent's own code runs again, and writes its files again. Those files are compared with the
recording. A replayed step does not run, so its changes are taken from the recorded snapshots, and
so are the changes that came from outside the run.
"""

from __future__ import annotations

import functools
import os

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
from runback.runtime.state.run import RunContext
from runback.store import Store
from runback.store.objects import Objects
from runback.workspace import changes

_DESCRIPTIONS = {
    "added": ("absent", "present"),
    "removed": ("present", "absent"),
    "modified": ("one content", "another"),
}
"""For each kind of change: how a mismatch describes the recorded file and the current one."""


class ScratchTracker(WorkspaceTracker):
    def __init__(
        self, run: RunContext, store: Store, mode: ReplayMode, mapping: PathMapping
    ) -> None:
        recording, start = mode.recording, mode.recording.workspace
        assert start
        objects = Objects(store, keeps=run.recorder.is_writing)
        copy = open_workspace(mapping.copy, objects, run.settings, mapping.root)
        super().__init__(run, objects, copy)
        self.root = mapping.root
        self._mode = mode
        self._agents_paths = recording.files("wrote")
        """The paths that the agent's own code writes, in the recording or in this rerun."""
        self._code_paths = recording.files("code")
        self._synced = self.snapshot()
        """The copy as this tracker last left it. Any change since is the rerun's own."""
        self._current_paths = self._changed_paths(start.digest, self._synced)
        """The paths that the copy has in their current form, such as the agent's script."""
        self._code_paths |= self._current_paths
        self._has_skipped = False
        self._replayed: list[StepRecord] = []
        """The steps whose changes were applied since the last `catch_up`."""
        self._write_entry("start", start.digest, start.commit)

    def _entry(self, purpose: str, digest: bytes, commit: str | None = None) -> Snapshot:
        entry = super()._entry(purpose, digest, commit)
        recording = self._mode.recording
        if recording.worker_paths and recording.workspace:
            # A cluster's worker has the project in a folder of its own, which no later replay has.
            return replace(entry, root=recording.workspace.root)
        return entry

    def changed_by_recorded_run(self) -> set[str]:
        snapshots = snapshots_of(self._mode.recording, ("start", "end"))
        return self._changed_paths(snapshots[0], snapshots[-1])

    def compare(self, step: StepRecord) -> None:
        if step.files:
            self._compare(step.files[0], step)

    def end(self) -> None:
        recording = self._mode.recording
        ends = [entry for entry in recording.timeline.snapshots if entry.purpose == "end"]
        if ends and recording.is_complete and not self._mode.next_expected():
            self._compare(ends[-1].digest, None)
        super().end()

    @workspace_operation
    def _compare(self, recorded: bytes, step: StepRecord | None) -> None:
        """Reports the first of the agent's own files that differs. `step` is None at the end."""
        mode = self._mode
        if not mode.is_on_course or mode.pending_skip or self._is_skipping():
            return
        current = self._note_own_changes()
        for found in changes(self.objects, recorded, current):
            if not is_under_any(found.path, self._agents_paths) or "__pycache__" in found.path:
                continue
            was, is_now = _DESCRIPTIONS[found.change]
            number = step.number if step else None
            name = step.name if step else None
            mismatch = Mismatch(number, "files", printable_path(found.path), was, is_now, name)
            mode.diagnostics.mismatch = mismatch
            if step:
                mode.drift(mismatch)
                self.run.control.stop()
            return

    def _note_own_changes(self) -> bytes:
        """Counts what has changed since the last sync as the agent's. Returns a new snapshot."""
        current = self.workspace.snapshot()
        self._agents_paths |= self._changed_paths(self._synced, current)
        return current

    def _is_skipping(self) -> bool:
        """Whether the rerun has skipped to a checkpoint, and the files have not followed yet."""
        return self._mode.diagnostics.started_from is not None and not self._has_skipped

    @workspace_operation
    def apply_recorded_changes(self, step: StepRecord) -> None:
        if not step.files:
            return
        changed_by_step = self.changed_by(step)
        self._note_own_changes()
        # After a skip, the agent's own code has not written the files that it wrote on the way.
        spared = self._code_paths
        if not self._is_skipping():
            spared = spared | self._agents_paths
        follows_recording = self._mode.is_on_course or self._is_skipping()

        def is_selected(path: str) -> bool:
            return path in changed_by_step or (follows_recording and not is_under_any(path, spared))

        self._restore(step.files[1], is_selected)
        self._synced = self.workspace.snapshot()
        self._has_skipped = self._mode.diagnostics.started_from is not None
        if follows_recording:
            self._replayed = []
        self._replayed.append(step)

    @functools.cached_property
    def _overlaps(self) -> Overlaps:
        return Overlaps(self._mode.recording.records)

    @workspace_operation
    def catch_up(self) -> None:
        """What changed between a replayed step and the next step counts as the former's work.

        A process keeps working after the step that started it, and people edit files too.
        """
        replayed, self._replayed = self._replayed, []
        for step in replayed:
            following = self._overlaps.snapshot_after.get(step.number)
            if step.files and following and following != step.files[1]:
                self._apply_difference(step.files[1], following)

    def _apply_difference(self, old: bytes, new: bytes) -> None:
        current = self._note_own_changes()
        spared = self._code_paths | self._agents_paths | self._changed_paths(old, current)
        changed = self._changed_paths(old, new)
        self._restore(new, lambda path: path in changed and not is_under_any(path, spared))
        self._synced = self.workspace.snapshot()

    @workspace_operation
    def paths_that_differ(self, step: StepRecord) -> set[str]:
        if not step.files:
            return set()
        paths = self._changed_paths(step.files[0], self.workspace.snapshot()) - self._current_paths
        # The recorded snapshot may have caught the work of a concurrent step half done.
        for other in self._overlaps.running_beside.get(step.number, ()):
            paths -= self.changed_by(other)
        return {path for path in paths if "__pycache__" not in path}

    def note_access(self, verb: str, file: str, step: int) -> bool:
        """Also notices when the agent reaches past its copy, into the original workspace."""
        if super().note_access(verb, file, step):
            return True
        path = relative_path(file, self.root)
        if path is None:
            return False
        name = printable_path(path)
        if verb != "read":
            reason = f"writing {name} in the original workspace was refused"
            self.run.control.refuse(Gap(None, call_sites.location(), reason, "file"))
        if path not in self._code_paths and os.path.isfile(file):
            reason = f"{name} was read in its current state, from the original workspace"
            self.run.recorder.note_gap(Gap(None, call_sites.location(), reason, "file"))
        return True
