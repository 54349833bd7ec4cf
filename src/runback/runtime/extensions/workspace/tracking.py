"""Follows a run's workspace: saves it around each step, and in a replay brings it forward."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.accesses import accesses_of
from runback.core.log.diagnostics import Gap, Mismatch
from runback.core.log.entries import Snapshot, StepRecord
from runback.core.log.overlaps import Overlaps
from runback.core.log.recording import Recording
from runback.core.replay.modes.base import ReplayMode
from runback.core.settings import Settings
from runback.core.values.path_mapping import PathMapping
from runback.isolation.temporary_folder import remove_tree
from runback.runtime.base import call_sites, environment
from runback.runtime.base.clock import now
from runback.runtime.base.configuration import FILE
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions.workspace import authorship
from runback.runtime.extensions.workspace.restoring import Restorer, snapshots_of
from runback.store import Store
from runback.store.objects import Objects
from runback.workspace import Workspace, changes, gaps
from runback.workspace.applying import create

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


def _own_work(method: F) -> F:
    @functools.wraps(method)
    def guarded(self: Files, *args: Any) -> Any:
        try:
            with unrecorded():
                return method(self, *args)
        except Error as error:
            self.run.control.fail(error)

    return guarded  # type: ignore[return-value]


class Files:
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
    def start(cls, run: RunContext, store: Store, root: str) -> Files:
        objects = Objects(store)
        with unrecorded():
            files = cls(run, objects, open_workspace(root, objects, run.settings))
            files._put("start", files.look(), environment.head(files.root))
            run.recorder.note(authorship.TOPIC, ["", 0, False])
        return files

    @_own_work
    def look(self) -> bytes:
        self._written = set()
        digest = self.workspace.snapshot()
        self._looked = now()
        if digest != self._latest:
            self._latest = digest
            for path, reason in gaps(self.objects, digest):
                self.run.recorder.note_gap(Gap(None, _printable(path), reason, "workspace"))
        policy = self.run.mode.policy.file or os.path.join(self.run.directory, FILE)
        for file in (*environment.sources.paths(), policy):
            self._note("code", _within(file, self.root), 0)
        return digest

    def changed_by_the_run(self) -> set[str]:
        return set()

    def restorer(self, recording: Recording, target: bytes, at: int) -> Restorer:
        # Nobody else works in a scratch copy.
        since = None if self.run.values.path_mapping else at
        settings = self.run.settings
        return Restorer(recording, settings, self.workspace, self.objects, target, since)

    def go_on(self) -> bytes:
        """Before a step that really runs."""
        return self.look()

    def compare(self, step: StepRecord) -> None:
        """Before a step that the recording has."""

    def bring_forward(self, step: StepRecord) -> None:
        """After a step that was served."""

    def fill(self, copy_of: CopyOf) -> None:
        """In a resume: puts the files that the agent is to see into its private copy."""

    def catch_up(self) -> None:
        """In a fork, before each step from its position on."""

    def differing(self, step: StepRecord) -> set[str]:
        """In a fork: the paths that are not as they were when this recorded step began."""
        return set()

    def changed_by(self, step: StepRecord) -> set[str]:
        return self._paths(*step.files) if step.files else set()

    def end(self) -> None:
        self._put("end", self.go_on())

    def touch(self, verb: str, file: str, step: int) -> bool:
        """Notes that the agent's code `read` or `wrote` a file, `made folder`, or `opened` a
        database. False if it lies elsewhere."""
        path = _within(file, self.workspace.root)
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
        if len(self._written) >= _MAX_NOTED or _is_among(path, self._written):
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


class ScratchFiles(Files):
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
        self._synced = self.look()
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

    def changed_by_the_run(self) -> set[str]:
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

    @_own_work
    def _compare(self, recorded: bytes, step: StepRecord | None) -> None:
        mode = self._mode
        if not mode.is_on_course or mode.jump or self._is_jumping():
            return
        present = self.workspace.snapshot()
        self._own |= self._paths(self._synced, present)
        for found in changes(self.objects, recorded, present):
            if _is_among(found.path, self._own) and "__pycache__" not in found.path:
                then, today = _STATES[found.change]
                number, name = (step.number, step.name) if step else (None, None)
                mode.diagnostics.mismatch = Mismatch(
                    number, "files", _printable(found.path), then, today, name
                )
                if step:
                    mode.drift(mode.diagnostics.mismatch)
                    self.run.control.stop()
                return

    def _is_jumping(self) -> bool:
        return self._mode.diagnostics.started_from is not None and not self._has_jumped

    @_own_work
    def bring_forward(self, step: StepRecord) -> None:
        if not step.files:
            return
        its_own = self._paths(*step.files)
        self._own |= self._paths(self._synced, self.workspace.snapshot())
        spared = self._code if self._is_jumping() else self._code | self._own
        is_in_step = self._mode.is_on_course or self._is_jumping()
        self._restore(
            step.files[1], lambda p: p in its_own or (is_in_step and not _is_among(p, spared))
        )
        self._synced = self.workspace.snapshot()
        self._has_jumped = self._mode.diagnostics.started_from is not None
        self._served = [step] if is_in_step else [*self._served, step]

    @functools.cached_property
    def _overlaps(self) -> Overlaps:
        return Overlaps(self._mode.recording.records)

    @_own_work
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
        self._restore(new, lambda path: path in changed and not _is_among(path, spared))
        self._synced = self.workspace.snapshot()

    @_own_work
    def differing(self, step: StepRecord) -> set[str]:
        if not step.files:
            return set()
        paths = self._paths(step.files[0], self.workspace.snapshot()) - self._todays
        # The recorded snapshot may have caught the work of a step beside this one half done.
        for other in self._overlaps.running_beside.get(step.number, ()):
            paths -= self.changed_by(other)
        return {path for path in paths if "__pycache__" not in path}

    def touch(self, verb: str, file: str, step: int) -> bool:
        if super().touch(verb, file, step):
            return True
        path = _within(file, self.root)
        if path and verb != "read":
            reason = f"writing {_printable(path)} in the original workspace was refused"
            self.run.control.refuse(Gap(None, call_sites.location(), reason, "file"))
        if path and path not in self._code and os.path.isfile(file):
            reason = f"{_printable(path)} was read as it is today, from the original workspace"
            self.run.recorder.note_gap(Gap(None, call_sites.location(), reason, "file"))
        return path is not None


class ResumedFiles(Files):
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
        self._put("resumed", self.look())
        if (last := mode.recording.timeline.snapshots[-1]).purpose == "found":
            self._mend(last.digest)
        if self._own and mode.next_expected():
            self._shown = start.digest

    @_own_work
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

    @_own_work
    def bring_forward(self, step: StepRecord) -> None:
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
        if any(_is_among(path, written) for path in self._paths(after_last_step, present)):
            self._replace(after_last_step, lambda path: _is_among(path, written))

    def go_on(self) -> bytes:
        self._shown = None
        return self.look()

    @_own_work
    def fill(self, copy_of: CopyOf) -> None:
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
        return _is_among(path, self._own)


_STATES = {
    "added": ("absent", "present"),
    "removed": ("present", "absent"),
    "modified": ("one content", "another"),
}


def _within(file: str, root: str) -> str | None:
    real = os.path.realpath(file)
    return real[len(root) + 1 :] if real.startswith(root + os.sep) else None


def _is_among(path: str, paths: set[str]) -> bool:
    return path in paths or any(str(folder) in paths for folder in PurePosixPath(path).parents)


def _printable(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
