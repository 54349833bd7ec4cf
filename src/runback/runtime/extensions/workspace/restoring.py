"""Restores a run's workspace to one of its snapshots.

The files as they are now are saved first, so a restore can itself be undone. A rollback restores
only what the run changed. It keeps other people's edits, and the agent's current code.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from modulefinder import ModuleFinder
from operator import itemgetter
from pathlib import PurePosixPath
from typing import NamedTuple

from runback.core.errors import Error
from runback.core.log.checkpoints import snapshot_id
from runback.core.log.entries import Snapshot, StepRecord
from runback.core.log.recording import Recording
from runback.core.log.rollbacks import Restoring
from runback.core.settings import Settings
from runback.runtime.base import environment
from runback.runtime.base.clock import now
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions.workspace.authorship import Authorship
from runback.store import Store
from runback.store.objects import Objects
from runback.workspace import RestorePlan, Workspace, changes
from runback.workspace.credentials import names_credentials
from runback.workspace.unsaved import harm_to, holds_name, unsaved

_CONTESTED = "both the run and something else have changed it"
_NEW_CREDENTIALS = "the run made it, and credentials cannot be saved before they are removed"


def snapshots_of(
    recording: Recording, purposes: tuple[str, ...] = ("start", "end", "saved")
) -> list[bytes]:
    """Returns the snapshots with these purposes, and those of all steps, in order of time."""
    timed = [
        (entry.time, entry.digest)
        for entry in recording.timeline.snapshots
        if entry.purpose in purposes
    ]
    for step in recording.every_step:
        if step.files:
            timed.append((step.started, step.files[0]))
            timed.append((step.ended or step.started, step.files[1]))
    return [digest for _, digest in sorted(timed, key=itemgetter(0))]


def snapshot_before(recording: Recording, at: int) -> bytes:
    """Returns the files as they were at a position. A checkpoint just before it has precedence."""
    assert recording.workspace
    steps = recording.records
    earlier = [(step.kind, step.files[1]) for step in steps if step.files and step.number < at]
    later = [step.files[0] for step in steps if step.files and step.number >= at]
    if not earlier:
        return recording.workspace.digest
    previous_kind, after_previous = earlier[-1]
    if later and previous_kind != "checkpoint":
        return later[0]
    return after_previous


def recreate_if_missing(store: Store, recording: Recording) -> None:
    """Writes the run's last snapshot into a folder that is absent or empty, as on a new machine."""
    if not recording.workspace or recording.is_foreign:
        return
    root = os.fsdecode(recording.workspace.root)
    try:
        with unrecorded():
            if os.path.lexists(root) and (not os.path.isdir(root) or os.listdir(root)):
                return
            latest = snapshots_of(recording, ("start", "end", "resumed", "restored"))[-1]
            os.makedirs(root, exist_ok=True)
            workspace = Workspace(root, Objects(store))
            workspace.apply(workspace.plan(latest))
    except OSError as problem:
        raise Error(
            f"The workspace {root} cannot be created on this machine: {problem.strerror}.",
            "Make an empty folder at that path.",
        ) from None


class _Restore(NamedTuple):
    """A planned restore, with what its report has to say about the files that it leaves alone."""

    plan: RestorePlan
    foreign: set[str]
    """The paths that changed while the run was not running."""
    kept: set[str]
    """The paths that are left alone on purpose."""
    obstacles: dict[str, str]
    """The paths that ought to be restored and cannot be, each with the reason."""


class Restorer:
    def __init__(
        self,
        recording: Recording,
        settings: Settings,
        workspace: Workspace,
        objects: Objects,
        target: bytes,
        at: int | None = None,
    ) -> None:
        """Restores the whole folder or, with `at`, only the run's own changes from that step on."""
        self._recording = recording
        self._settings = settings
        self._workspace = workspace
        self._objects = objects
        self._target = target
        self._at = at

    def preview(self) -> Restoring:
        with unrecorded():
            restore = self._plan()
        return self._report(restore, restore.plan.skipped)

    def save(self, commit: Callable[[Snapshot], None]) -> None:
        """Takes a snapshot before undo functions run, so that their changes can be told apart."""
        with unrecorded():
            root = os.fsencode(self._workspace.root)
            commit(Snapshot("saved", now(), root, self._workspace.snapshot()))

    def restore(self, commit: Callable[[Snapshot], None]) -> Restoring:
        """`commit` puts an entry on disk. No file is replaced before it has been saved."""
        with unrecorded():
            restore = self._plan()
            root = os.fsencode(self._workspace.root)
            if restore.plan.changes:
                commit(Snapshot("saved", now(), root, restore.plan.found))
            skipped = self._workspace.apply(restore.plan)
            if restore.plan.changes:
                commit(Snapshot("restored", now(), root, self._workspace.snapshot()))
            return self._report(restore, skipped)

    def _plan(self) -> _Restore:
        current = self._workspace.snapshot()
        changed = self._changed_paths(self._target, current)
        # A fix to the agent's code that was made since the run failed must outlive the rollback.
        kept = changed - self._changed_by_steps()
        if kept:
            kept &= self._current_code()
        contested: set[str] = set()
        obstacles: dict[str, str] = {}
        if self._at is not None:
            authorship = Authorship(self._recording, self._settings, self._target, current)
            by_run, by_others = authorship.divide(self._changed_paths)
            by_others &= changed
            contested = (by_others & by_run) - kept
            kept |= by_others - by_run
            obstacles.update(self._losses(authorship, current, self._at))
            obstacles.update(dict.fromkeys(contested, _CONTESTED))
        spared = kept | contested
        spared |= self._missing_folders_above(spared)
        plan = self._workspace.plan(self._target, lambda path: path not in spared)
        return _Restore(plan, self._foreign_paths(current), kept, obstacles)

    def _missing_folders_above(self, paths: set[str]) -> set[str]:
        """A folder that someone else removed is not made again, unless the run's files need it."""
        folders = {str(folder) for path in paths for folder in PurePosixPath(path).parents}
        root = self._workspace.root
        return {folder for folder in folders if not os.path.lexists(f"{root}/{folder}")}

    def _report(self, restore: _Restore, skipped: list[tuple[str, str]]) -> Restoring:
        start = self._recording.workspace
        assert start
        foreign = restore.foreign
        reasons = restore.obstacles | dict(skipped)
        return Restoring(
            root=self._workspace.root,
            changes=tuple(
                {"path": each.path, "change": each.change, "is_foreign": each.path in foreign}
                for each in restore.plan.changes
            ),
            skipped=tuple({"path": path, "reason": reasons[path]} for path in sorted(reasons)),
            kept=tuple(sorted(restore.kept)),
            saved=snapshot_id(restore.plan.found),
            commits=(start.commit, environment.head(self._workspace.root)),
        )

    def _losses(self, authorship: Authorship, current: bytes, at: int) -> Iterator[tuple[str, str]]:
        """Yields each file that the run has changed and that no snapshot holds, with a reason."""
        root = self._workspace.root
        is_during_effect = authorship.during_workspace_effects(at)
        unsaved_before = set(unsaved(self._objects, self._target))
        for path in set(unsaved(self._objects, current)) - unsaved_before:
            is_secret = names_credentials(os.path.basename(path), is_folder=False)
            if is_secret and harm_to(os.path.join(root, path), is_during_effect):
                yield path, _NEW_CREDENTIALS
        for path in unsaved_before:
            file = os.path.join(root, path)
            harm = None
            if os.path.lexists(file):
                harm = harm_to(file, is_during_effect)
            elif authorship.has_removed(path, partial(holds_name, self._objects, path=path)):
                harm = "it was removed"
            if harm:
                yield path, f"{harm}, and snapshots leave it out, so there is no copy"

    def _foreign_paths(self, current: bytes) -> set[str]:
        previous = current
        paths: set[str] = set()
        for entry in self._recording.entries:
            if isinstance(entry, StepRecord) and entry.files:
                previous = entry.files[1]
            elif isinstance(entry, Snapshot) and entry.purpose != "found":
                if entry.purpose in ("resumed", "saved"):
                    paths |= self._changed_paths(previous, entry.digest)
                previous = entry.digest
        return paths | self._changed_paths(previous, current)

    def _current_code(self) -> set[str]:
        """The agent's files, the modules that its settings name, and whatever those now import."""
        root = self._workspace.root
        recorded = self._recording.files("code")
        scripts = [os.path.join(root, path) for path in recorded if path.endswith(".py")]
        folders = {self._recording.launch.directory, *map(os.path.dirname, scripts)}
        references: set[str] = set()
        for rule in self._settings.tools.values():
            references.update(name for name in (rule.function, rule.undo, rule.settle) if name)
        finder = ModuleFinder(sorted(folders))
        files = set()
        for source in (*scripts, *references):
            # A module that cannot be found or read is no code that the agent could run.
            with suppress(Exception):
                if source in references:
                    finder.import_hook(source.partition(":")[0])
                else:
                    finder.load_file(source)
            files |= {vars(module)["__file__"] for module in finder.modules.values()}
        return recorded | {os.path.relpath(file, root) for file in files if file}

    def _changed_by_steps(self) -> set[str]:
        paths: set[str] = set()
        for step in self._recording.every_step:
            if step.files and step.kind not in ("agent", "undo"):
                paths |= self._changed_paths(*step.files)
        return paths

    def _changed_paths(self, old: bytes, new: bytes) -> set[str]:
        return {change.path for change in changes(self._objects, old, new)}
