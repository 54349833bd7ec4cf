"""Follows a run's workspace: saves it around each step, and in a replay brings it forward."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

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
from runback.store import Store
from runback.store.objects import Objects
from runback.workspace import Workspace, changes, gaps

if TYPE_CHECKING:
    from runback.runtime.state.run import RunContext

F = TypeVar("F", bound=Callable[..., Any])
CopyOf: TypeAlias = Callable[[str], AbstractContextManager[str | None]]
"""Given a real path, yields the place of its private copy, or None if it is to have none."""

_MAX_NOTED = 20_000


def open_workspace(
    root: str, objects: Objects, settings: Settings, original: str | None = None
) -> Workspace:
    rules = settings.workspace
    limit = int(rules.max_file_mb * 1e6)
    return Workspace(root, objects, ignore=rules.ignore, max_bytes=limit, original=original)


def workspace_operation(method: F) -> F:
    @functools.wraps(method)
    def guarded(self: WorkspaceTracker, *args: Any) -> Any:
        try:
            with unrecorded():
                return method(self, *args)
        except Error as error:
            self.run.control.fail(error)

    return guarded  # type: ignore[return-value]


class WorkspaceTracker:
    """For a run that is being recorded. The session's lock is held around all but `touch`."""

    def __init__(self, run: RunContext, objects: Objects, workspace: Workspace) -> None:
        self.run, self.objects, self.workspace = run, objects, workspace
        self.root = workspace.root
        """As the run knows it."""
        self._latest = b""
        self._noted: set[tuple[str, str, int]] = set()
        self._looked = 0
        self._written: set[str] = set()
        """The paths that the run has begun to write since the last snapshot."""

    @classmethod
    def start(cls, run: RunContext, store: Store, root: str) -> WorkspaceTracker:
        objects = Objects(store)
        with unrecorded():
            files = cls(run, objects, open_workspace(root, objects, run.settings))
            files._put("start", files.snapshot(), environment.head(files.root))
            run.recorder.note(authorship.TOPIC, ["", 0, False])
        return files

    @workspace_operation
    def snapshot(self) -> bytes:
        self._written = set()
        digest = self.workspace.snapshot()
        self._looked = now()
        if digest != self._latest:
            self._latest = digest
            for path, reason in gaps(self.objects, digest):
                self.run.recorder.note_gap(Gap(None, printable_path(path), reason, "workspace"))
        policy = self.run.mode.policy.file or os.path.join(self.run.directory, FILE)
        for file in (*environment.sources.paths(), policy):
            self._note("code", relative_path(file, self.root), 0)
        return digest

    def changed_by_recorded_run(self) -> set[str]:
        return set()

    def restorer(self, recording: Recording, target: bytes, at: int) -> Restorer:
        # Nobody else works in a scratch copy.
        since = None if self.run.values.path_mapping else at
        settings = self.run.settings
        return Restorer(recording, settings, self.workspace, self.objects, target, since)

    def snapshot_before_live_step(self) -> bytes:
        """Before a step that really runs."""
        return self.snapshot()

    def compare(self, step: StepRecord) -> None:
        """Before a step that the recording has."""

    def apply_recorded_changes(self, step: StepRecord) -> None:
        """After a step that was served."""

    def fill_private_copy(self, copy_of: CopyOf) -> None:
        """In a resume: puts the files that the agent is to see into its private copy."""

    def catch_up(self) -> None:
        """In a fork, before each step from its position on."""

    def paths_that_differ(self, step: StepRecord) -> set[str]:
        """In a fork: the paths that are not as they were when this recorded step began."""
        return set()

    def changed_by(self, step: StepRecord) -> set[str]:
        return self._paths(*step.files) if step.files else set()

    def end(self) -> None:
        self._put("end", self.snapshot_before_live_step())

    def note_access(self, verb: str, file: str, step: int) -> bool:
        """Notes that the agent's code `read` or `wrote` a file, `made folder`, or `opened` a
        database. False if it lies elsewhere."""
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
            is_in_vain = verb == "made folder" and os.path.lexists(file)
            if not (is_in_vain or self.run.values.path_mapping):
                self._note_write(path, file)
        return True

    def _note_write(self, path: str, file: str) -> None:
        """A rollback tells by these notes which changes are the run's own."""
        if len(self._written) >= _MAX_NOTED or is_under_any(path, self._written):
            return
        self._written.add(path)
        was_changed = False
        with suppress(OSError):
            was_changed = os.lstat(file).st_ctime_ns // 1000 > self._looked and os.path.isfile(file)
        self.run.recorder.note(authorship.TOPIC, [path, now(), was_changed])

    def _note(self, verb: str, path: str | None, step: int) -> None:
        if path and (verb, path, step) not in self._noted and len(self._noted) < _MAX_NOTED:
            self._noted.add((verb, path, step))
            self.run.recorder.note("files", [verb, path, step])

    def _put(self, purpose: str, digest: bytes, commit: str | None = None) -> None:
        self.run.recorder.write(self._entry(purpose, digest, commit))

    def _entry(self, purpose: str, digest: bytes, commit: str | None = None) -> Snapshot:
        return Snapshot(purpose, self.run.control.tick(), os.fsencode(self.root), digest, commit)

    def _paths(self, old: bytes, new: bytes) -> set[str]:
        return {change.path for change in changes(self.objects, old, new)}

    def _restore(self, target: bytes, select: Callable[[str], bool]) -> None:
        # In place, because the agent may hold a file open.
        self.workspace.apply(self.workspace.plan(target, select), in_place=True)


def relative_path(file: str, root: str) -> str | None:
    real = os.path.realpath(file)
    return real[len(root) + 1 :] if real.startswith(root + os.sep) else None


def is_under_any(path: str, paths: set[str]) -> bool:
    return path in paths or any(str(folder) in paths for folder in PurePosixPath(path).parents)


def printable_path(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
