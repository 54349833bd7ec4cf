"""Notes one run's new accesses, and matches its repeated accesses with those of the recording."""

from __future__ import annotations

import enum
from collections import Counter
from os.path import join, realpath
from typing import Any

from msgspec.structs import astuple

from runback.capture.guard.step_context import enclosing_step
from runback.core.log.accesses import TOPIC, Access
from runback.core.log.diagnostics import Gap
from runback.core.replay.access_matcher import AccessMatcher, RecordedAccesses
from runback.core.replay.modes.replay import ReplayMode
from runback.core.replay.modes.resume import ResumeMode
from runback.core.replay.modes.rollback import RollbackMode
from runback.runtime.base import call_sites
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions.resume.repeated_work import is_log_or_cache, reported_writes
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import TaskContext, main_task

# What one task may cost between two of its steps.
_MAX_SYNCS = 40
_MAX_NOTES = 1000


class Role(enum.Enum):
    """What a run does about the accesses outside steps."""

    RECORDING = "notes what is done"
    RESUME = "leaves out what was done, and notes the rest"
    ROLLBACK = "leaves everything out"
    REPLAY = "looks for what has changed since"


class CodeRegion(enum.Enum):
    """Where a task is running, relative to the steps."""

    OUTSIDE = "outside any step"
    LIVE_STEP = "in a step that really runs"
    REPEATED_STEP = "in a finished step whose function runs again"


def region_of(task: TaskContext) -> CodeRegion:
    step = enclosing_step(task)
    if step is None:
        return CodeRegion.OUTSIDE
    return CodeRegion.REPEATED_STEP if step.recorded and not step.is_new else CodeRegion.LIVE_STEP


class AccessTracker:
    def __init__(self, run: RunContext, role: Role) -> None:
        self.role = role
        self.run = run
        self.takes_notes = role in (Role.RECORDING, Role.RESUME)
        self.leaves_out = role in (Role.RESUME, Role.ROLLBACK)
        """Whether the writes that the recording has are skipped."""
        self.keeps_content = not run.settings.limits_capture
        self._last_id = 0
        self.counts: Counter[tuple[str, str]] = Counter()
        """By task label and kind, how many notes or syncs were asked for since the task's step."""
        self._unsynced: list[int] = []
        self.earlier: RecordedAccesses | None = None
        self.claims: AccessMatcher | None = None
        self.written_unnoted: set[str] = set()
        """What a recording of an earlier version, which has no notes, may have changed."""
        if isinstance(run.mode, ReplayMode):
            with unrecorded():
                self.earlier = RecordedAccesses(run.mode.recording)
                if not self.earlier.all:
                    for path, _ in reported_writes(run.mode.recording):
                        self.written_unnoted.add(realpath(join(run.directory, path)))
                self._last_id = len(run.mode.recording.noted(TOPIC))
            self.claims = AccessMatcher(self.earlier, run.mode.matcher)

    def recorded(self, *verbs: str) -> list[Access]:
        return self.earlier.of(*verbs) if self.earlier else []

    def claim(self, verb: str, path: str, key: str = "", digest: str = "") -> Access | None:
        with self.run.control.lock:
            return self.claims.claim(verb, path, key, digest) if self.claims else None

    def is_behind(self, task: TaskContext) -> bool:
        """Whether the run has been past this point, so that nothing done here is new."""
        if self.claims is None or self.role is not Role.RESUME:
            return self.role is not Role.RECORDING
        if region_of(task) is CodeRegion.REPEATED_STEP:
            return True
        with self.run.control.lock:
            diagnostics = self.run.mode.diagnostics
            has_failed = diagnostics.mismatch or (diagnostics.stopped and not diagnostics.is_held)
            if self.run.control.awaited_agent or (has_failed and not self.claims.has_gone_live):
                return True
            return self.claims.is_behind(task.label)

    def note(self, task: TaskContext, verb: str, path: str = "", **fields: Any) -> int:
        """Notes an access, which goes to disk with the next commit. Returns the note's id."""
        run = self.run
        with run.control.lock:
            self._last_id += 1
            access = Access(
                verb, path, id=self._last_id, after=run.mode.met, task=task.label, **fields
            )
            run.recorder.note(TOPIC, list(astuple(access)))
            return access.id

    def void(self, task: TaskContext, ids: list[int]) -> None:
        """Notes that these earlier notes no longer count."""
        if ids and self.takes_notes:
            self.note(task, "void", value=ids)
            if self.claims:
                self.claims.drop(ids)

    def has_room(self, task: TaskContext, kind: str) -> bool:
        """Whether one more note of this kind may be taken before the task's next step."""
        return self._count(task, kind) <= _MAX_NOTES

    def _count(self, task: TaskContext, kind: str) -> int:
        self.counts[task.label, kind] += 1
        return self.counts[task.label, kind]

    def sync(self, task: TaskContext, path: str) -> None:
        """Puts the notes on disk, so that they survive a kill.

        A task that writes a great deal between two steps is noted once as unsynced instead, and a
        resume from there needs consent.
        """
        if self.run.control.is_closed:
            return
        if region_of(task) is CodeRegion.OUTSIDE and self._count(task, "sync") > _MAX_SYNCS:
            if is_log_or_cache(path) or not self.is_first(task, "unsynced"):
                return
            self._unsynced.append(self.note(task, "unsynced", path, line=call_sites.location()))
        self.run.recorder.commit()

    def is_first(self, task: TaskContext, kind: str) -> bool:
        """Whether this is asked for the first time since the task's last step."""
        return self._count(task, kind) == 1

    def go_live(self, task: TaskContext) -> None:
        """Resets the task's limits as it starts a live step, and voids the writes it skipped."""
        for key in list(self.counts):
            if key[0] == task.label:
                del self.counts[key]
        if self.claims and self.role is Role.RESUME:
            with self.run.control.lock:
                self.void(task, self.claims.go_live(task.label))

    def end_run(self) -> None:
        """Voids the warnings about unsynced notes, since the run's end commits them all."""
        self.void(main_task(self.run), self._unsynced)

    def report_change(self, path: str) -> None:
        """Reports that the agent has read something that differs from the recording."""
        diagnostics = self.run.mode.diagnostics
        if is_log_or_cache(path):
            return
        reason = f"{path} was read outside any step, and has changed since it was recorded"
        if self.role is Role.REPLAY and not (diagnostics.mismatch or diagnostics.stopped):
            if all(gap.reason != reason for gap in diagnostics.changed_reads):
                diagnostics.changed_reads.append(Gap(None, call_sites.location(), reason, "file"))
        elif isinstance(self.run.mode, ResumeMode) and not self.run.mode.has_consent:
            reason += " (resume with `yes=True` to continue with it as it is now)"
            self.run.control.refuse(Gap(None, call_sites.location(), reason, "file"))


def role_of(run: RunContext) -> Role | None:
    """Returns a run's role. A fork has a replay's role, since it is a replay up to its position."""
    if isinstance(run.mode, ResumeMode):
        return Role.RESUME
    if isinstance(run.mode, RollbackMode):
        return Role.ROLLBACK
    if run.mode.is_live:
        return Role.RECORDING if run.recorder.is_writing else None
    return Role.REPLAY
