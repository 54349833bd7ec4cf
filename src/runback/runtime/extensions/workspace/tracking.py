"""Takes snapshots of a run's workspace, and notes which files the run reads and writes.

`WorkspaceTracker` is all that a recording needs. Its subclasses in `scratch.py` and `resumed.py`
also give a rerun the files that the recorded run had at each step.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import PurePosixPath
from typing import Any, Final, TypeAlias, TypeVar

from runback.core.errors import Error
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import Snapshot, StepRecord
from runback.core.log.recording import Recording
from runback.core.settings import Settings
from runback.runtime.base import environment
from runback.runtime.base.clock import now
from runback.runtime.base.configuration import FILE
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions.workspace import authorship
from runback.runtime.extensions.workspace.restoring import Restorer
from runback.runtime.state.run import RunContext
from runback.store import Store
from runback.store.objects import Objects
from runback.workspace import Workspace, changes, gaps

F = TypeVar("F", bound=Callable[..., Any])
CopyOf: TypeAlias = Callable[[str], AbstractContextManager[str | None]]
"""Given a real path, yields the path of its private copy, or None if it is to have no copy."""

FILES_TOPIC: Final = "files"
"""The topic of notes that hold a verb, a path, and a step's number or 0 for outside any step."""

_MAX_NOTED = 20_000


def open_workspace(
    root: str, objects: Objects, settings: Settings, original: str | None = None
) -> Workspace:
    rules = settings.workspace
    limit = int(rules.max_file_mb * 1e6)
    return Workspace(root, objects, ignore=rules.ignore, max_bytes=limit, original=original)


def workspace_operation(method: F) -> F:
    """Keeps a tracker's own file access out of the recording, and stops the run if it fails."""

    @functools.wraps(method)
    def guarded(self: WorkspaceTracker, *args: Any) -> Any:
        try:
            with unrecorded():
                return method(self, *args)
        except Error as error:
            self.run.control.fail(error)

    return guarded  # type: ignore[return-value]


class WorkspaceTracker:
    """The run's lock is held around every method but `note_access`."""

    def __init__(self, run: RunContext, objects: Objects, workspace: Workspace) -> None:
        self.run = run
        self.objects = objects
        self.workspace = workspace
        self.root = workspace.root
        """The folder that the journal names. In a scratch copy, this is the original."""
        self._latest_digest = b""
        self._latest_time = 0
        self._noted: set[tuple[str, str, int]] = set()
        self._written: set[str] = set()
        """The paths that the run has begun to write since the latest snapshot."""

    @classmethod
    def start(cls, run: RunContext, store: Store, root: str) -> WorkspaceTracker:
        """Takes the first snapshot of a new run's workspace."""
        objects = Objects(store)
        with unrecorded():
            tracker = cls(run, objects, open_workspace(root, objects, run.settings))
            tracker._write_entry("start", tracker.snapshot(), environment.head(tracker.root))
            run.recorder.note(authorship.TOPIC, ["", 0, False])
        return tracker

    @workspace_operation
    def snapshot(self) -> bytes:
        """Saves the workspace, notes what had to be left out, and returns the snapshot's digest."""
        self._written = set()
        digest = self.workspace.snapshot()
        self._latest_time = now()
        if digest != self._latest_digest:
            self._latest_digest = digest
            for path, reason in gaps(self.objects, digest):
                self.run.recorder.note_gap(Gap(None, printable_path(path), reason, "workspace"))
        settings_file = self.run.mode.policy.file or os.path.join(self.run.directory, FILE)
        for file in (*environment.sources.paths(), settings_file):
            self._note("code", relative_path(file, self.root), 0)
        return digest

    def snapshot_before_live_step(self) -> bytes:
        return self.snapshot()

    def changed_by(self, step: StepRecord) -> set[str]:
        return self._changed_paths(*step.files) if step.files else set()

    def restorer(self, recording: Recording, target: bytes, at: int) -> Restorer:
        # Nobody else works in a scratch copy, so all of it can be restored.
        since = None if self.run.values.path_mapping else at
        return Restorer(recording, self.run.settings, self.workspace, self.objects, target, since)

    def end(self) -> None:
        self._write_entry("end", self.snapshot_before_live_step())

    def compare(self, step: StepRecord) -> None:
        """In a replay or a fork: checks that the files are as this recorded step found them."""

    def apply_recorded_changes(self, step: StepRecord) -> None:
        """In a rerun: gives the agent the files as they were after this replayed step."""

    def fill_private_copy(self, copy_of: CopyOf) -> None:
        """In a resume: puts the files that the agent is to see into its private copy."""

    def catch_up(self) -> None:
        """In a fork: applies the changes that came between the replayed steps and the next."""

    def paths_that_differ(self, step: StepRecord) -> set[str]:
        """In a fork: the paths that are not as they were when this recorded step began."""
        return set()

    def changed_by_recorded_run(self) -> set[str]:
        """In a replay or a fork: the paths that differ between the recording's start and end."""
        return set()

    def note_access(self, verb: str, file: str, step: int) -> bool:
        """Notes that the agent used a file. Returns False if the file is not in the workspace.

        `verb` is "read", "wrote", "made folder", or "opened" for a database. `step` is 0 outside
        any step.
        """
        path = relative_path(file, self.workspace.root)
        if path is None:
            return False
        if verb == "read":
            if os.path.isfile(file):
                self._note(verb, path, step)
        elif verb == "opened":
            self._note(verb, path, step)
        else:
            if not step:
                self._note("wrote", path, step)
            changes_nothing = verb == "made folder" and os.path.lexists(file)
            if not (changes_nothing or self.run.values.path_mapping):
                self._note_write_time(path, file)
        return True

    def _note_write_time(self, path: str, file: str) -> None:
        """A rollback tells by these notes which changes are the run's own."""
        if len(self._written) >= _MAX_NOTED or is_under_any(path, self._written):
            return
        self._written.add(path)
        was_changed = False
        with suppress(OSError):
            changed_at = os.lstat(file).st_ctime_ns // 1000
            was_changed = changed_at > self._latest_time and os.path.isfile(file)
        self.run.recorder.note(authorship.TOPIC, [path, now(), was_changed])

    def _note(self, verb: str, path: str | None, step: int) -> None:
        if path and (verb, path, step) not in self._noted and len(self._noted) < _MAX_NOTED:
            self._noted.add((verb, path, step))
            self.run.recorder.note(FILES_TOPIC, [verb, path, step])

    def _write_entry(self, purpose: str, digest: bytes, commit: str | None = None) -> None:
        self.run.recorder.write(self._entry(purpose, digest, commit))

    def _entry(self, purpose: str, digest: bytes, commit: str | None = None) -> Snapshot:
        return Snapshot(purpose, self.run.control.tick(), os.fsencode(self.root), digest, commit)

    def _changed_paths(self, old: bytes, new: bytes) -> set[str]:
        return {change.path for change in changes(self.objects, old, new)}

    def _restore(self, target: bytes, select: Callable[[str], bool]) -> None:
        # Files are overwritten in place, because the agent may hold one open.
        self.workspace.apply(self.workspace.plan(target, select), in_place=True)


def relative_path(file: str, root: str) -> str | None:
    """Returns None for a file that, after symbolic links, is not inside `root`."""
    real = os.path.realpath(file)
    return real[len(root) + 1 :] if real.startswith(root + os.sep) else None


def is_under_any(path: str, paths: set[str]) -> bool:
    """Whether the path, or a folder above it, is among the `paths`."""
    return path in paths or any(str(folder) in paths for folder in PurePosixPath(path).parents)


def printable_path(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
