"""Puts a run's workspace back to one of its snapshots."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from modulefinder import ModuleFinder
from pathlib import PurePosixPath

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

_BOTH = "both the run and something else have changed it"


def snapshots_of(
    recording: Recording, purposes: tuple[str, ...] = ("start", "end", "saved")
) -> list[bytes]:
    """In the order in which the run saw them."""
    seen = [(s.time, s.digest) for s in recording.timeline.snapshots if s.purpose in purposes]
    for step in recording.every_step:
        if step.files:
            seen += [(step.started, step.files[0]), (step.ended or step.started, step.files[1])]
    return [digest for _, digest in sorted(seen, key=lambda sight: sight[0])]


def snapshot_before(recording: Recording, at: int) -> bytes:
    """The files as they were at a position. After a checkpoint, those are the checkpoint's."""
    assert recording.workspace
    earlier = [(s.kind, s.files) for s in recording.records if s.number < at and s.files]
    later = [s.files for s in recording.records if s.number >= at and s.files]
    if not earlier:
        return recording.workspace.digest
    kind, (_, after) = earlier[-1]
    return later[0][0] if later and kind != "checkpoint" else after


def recreate_if_missing(store: Store, recording: Recording) -> None:
    """Makes the workspace as the run last saw it, if the folder is absent or empty, as it is on
    another machine."""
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
            f"The workspace {root} cannot be made here: {problem.strerror}.",
            "Make an empty folder at that path.",
        ) from None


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
        """With `at`, it takes back the run's own work from that step on, and leaves the work of
        others alone. Without, it puts back the whole folder."""
        self._at = at
        self._recording, self._workspace, self._objects = recording, workspace, objects
        self._target = target
        self._settings = settings

    def preview(self) -> Restoring:
        with unrecorded():
            plan, report = self._plan()
        return report(plan.skipped)

    def save(self, put_down: Callable[[Snapshot], None]) -> None:
        """Before undo functions run, so that what they change can be told from earlier changes."""
        with unrecorded():
            root = os.fsencode(self._workspace.root)
            put_down(Snapshot("saved", now(), root, self._workspace.snapshot()))

    def restore(self, put_down: Callable[[Snapshot], None]) -> Restoring:
        """`put_down` makes an entry durable. Nothing is replaced before it has been saved."""
        with unrecorded():
            (plan, report), root = self._plan(), os.fsencode(self._workspace.root)
            if plan.changes:
                put_down(Snapshot("saved", now(), root, plan.found))
            skipped = self._workspace.apply(plan)
            if plan.changes:
                put_down(Snapshot("restored", now(), root, self._workspace.snapshot()))
            return report(skipped)

    def _plan(self) -> tuple[RestorePlan, Callable[[list[tuple[str, str]]], Restoring]]:
        start, found = self._recording.workspace, self._workspace.snapshot()
        assert start
        foreign = self._foreign(found)
        # A fix made since the run failed must outlive the rollback.
        changed = self._paths(self._target, found) - self._changed_by_steps()
        kept = changed & self._todays_code() if changed else set()
        contested: set[str] = set()
        lost: list[tuple[str, str]] = []
        if self._at is not None:
            authorship = Authorship(self._recording, self._settings, self._target, found)
            own, others = authorship.divide(self._paths)
            others &= self._paths(self._target, found)
            contested = (others & own) - kept
            kept |= others - own
            lost = list(self._losses(authorship, found, self._at))
        spared = kept | contested
        # A folder that another has removed is not made again unless the run's files need it.
        folders = {str(folder) for path in spared for folder in PurePosixPath(path).parents}
        spared |= {f for f in folders if not os.path.lexists(f"{self._workspace.root}/{f}")}
        plan = self._workspace.plan(self._target, lambda path: path not in spared)
        obstacles = {**dict(lost), **dict.fromkeys(contested, _BOTH)}

        def report(skipped: list[tuple[str, str]]) -> Restoring:
            skipped = sorted({**obstacles, **dict(skipped)}.items())
            return Restoring(
                root=self._workspace.root,
                changes=tuple(
                    {"path": c.path, "change": c.change, "is_foreign": c.path in foreign}
                    for c in plan.changes
                ),
                skipped=tuple({"path": path, "reason": reason} for path, reason in skipped),
                kept=tuple(sorted(kept)),
                saved=snapshot_id(plan.found),
                commits=(start.commit, environment.head(self._workspace.root)),
            )

        return plan, report

    def _losses(self, authorship: Authorship, found: bytes, at: int) -> Iterator[tuple[str, str]]:
        """What the run has done to files that no snapshot holds."""
        is_during = authorship.during_workspace_effects(at)
        earlier = set(unsaved(self._objects, self._target))
        for path in set(unsaved(self._objects, found)) - earlier:
            is_secret = names_credentials(os.path.basename(path), is_folder=False)
            if is_secret and harm_to(os.path.join(self._workspace.root, path), is_during):
                yield (
                    path,
                    "the run made it, and credentials cannot be saved before they are removed",
                )
        for path in earlier:
            place = os.path.join(self._workspace.root, path)
            harm = None
            if os.path.lexists(place):
                harm = harm_to(place, is_during)
            elif authorship.has_removed(path, partial(holds_name, self._objects, path=path)):
                harm = "it was removed"
            if harm:
                yield path, f"{harm}, and snapshots leave it out, so there is no copy"

    def _foreign(self, found: bytes) -> set[str]:
        """What changed while the run was not going."""
        seen, paths = found, set()
        for entry in self._recording.entries:
            if isinstance(entry, StepRecord) and entry.files:
                seen = entry.files[1]
            elif isinstance(entry, Snapshot) and entry.purpose != "found":
                if entry.purpose in ("resumed", "saved"):
                    paths |= self._paths(seen, entry.digest)
                seen = entry.digest
        return paths | self._paths(seen, found)

    def _todays_code(self) -> set[str]:
        """The agent's files, the modules that its settings name, and whatever those now import."""
        root, recorded = self._workspace.root, self._recording.files("code")
        scripts = [os.path.join(root, path) for path in recorded if path.endswith(".py")]
        folders = {self._recording.launch.directory, *map(os.path.dirname, scripts)}
        rules = self._settings.tools.values()
        named = {name for rule in rules for name in (rule.function, rule.undo, rule.settle) if name}
        finder, files = ModuleFinder(sorted(folders)), set()
        for source in (*scripts, *named):
            # Whatever cannot be read or found is no code that could run.
            with suppress(Exception):
                if source in named:
                    finder.import_hook(source.partition(":")[0])
                else:
                    finder.load_file(source)
            files |= {vars(module)["__file__"] for module in finder.modules.values()}
        return recorded | {os.path.relpath(file, root) for file in files if file}

    def _changed_by_steps(self) -> set[str]:
        steps = (step for step in self._recording.every_step if step.kind not in ("agent", "undo"))
        return set().union(*(self._paths(*step.files) for step in steps if step.files))

    def _paths(self, old: bytes, new: bytes) -> set[str]:
        return {change.path for change in changes(self._objects, old, new)}
