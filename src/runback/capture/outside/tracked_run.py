"""Holds together the objects that follow one run's accesses outside steps."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from runback.capture.outside.files import FileAccesses
from runback.capture.outside.tracker import AccessTracker, CodeRegion, Role, region_of
from runback.capture.outside.transactions import Transactions
from runback.core.log.accesses import FILE_WRITES
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.task import TaskContext, main_task

if TYPE_CHECKING:
    from runback.capture.guard.overlay import Overlay
    from runback.capture.outside.databases import DatabaseAccesses


class TrackedRun:
    def __init__(self, run: RunContext, role: Role, overlay: Overlay | None) -> None:
        self.overlay = overlay
        self.tracker = AccessTracker(run, role)
        self.files = FileAccesses(self.tracker, overlay)
        self.transactions = Transactions(self.tracker)
        # The check before a resume has dealt with the commits that were under way.
        self.tracker.void(main_task(run), [commit.id for commit in self.tracker.recorded("commit")])

    @functools.cached_property
    def databases(self) -> DatabaseAccesses:
        from runback.capture.outside.databases import DatabaseAccesses

        return DatabaseAccesses(self.tracker, self.overlay, self.transactions)

    @functools.cached_property
    def written(self) -> set[str]:
        """The files that the recorded run changed outside any step."""
        return {access.path for access in self.tracker.recorded(*FILE_WRITES)}

    def contains(self, task: TaskContext) -> bool:
        """Whether this task's writes in a resume go to the private copy."""
        region = region_of(task)
        if region is CodeRegion.LIVE_STEP:
            return False
        if region is CodeRegion.REPEATED_STEP or self.tracker.is_behind(task):
            return True
        assert self.tracker.claims
        with task.run.control.lock:
            return self.tracker.claims.awaits_writes(task.label)


tracked_runs: RunLocal[TrackedRun] = RunLocal()
