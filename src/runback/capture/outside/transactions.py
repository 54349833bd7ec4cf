"""Follows the SQLite writes that a step leaves for later code to commit.

Such writes are lost if the run stops before that commit, although the step has finished. So the
step's end is noted with the database, and the commit settles that note. A resume runs a discovered
tool with an unsettled note again, and lets its writes to that database through.

Connections are known only by their ids, since a reference would keep a dropped connection's locks.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from runback.capture.guard.step_context import enclosing_step
from runback.capture.outside.tracker import AccessTracker, CodeRegion, region_of
from runback.core.replay.modes.resume import ResumeMode
from runback.core.replay.unfinished import PARTLY
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions.resume.lost_work import may_be_committed
from runback.runtime.extensions.resume.repeated_work import database_stamp
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext, caller_of, main_task

if TYPE_CHECKING:
    import sqlite3

outliving: set[int] = set()
"""The connections that are still in a transaction from a run that has ended."""


@dataclass
class _StepWrites:
    pending: dict[int, str] = field(default_factory=dict)
    """The database of each connection on which the step has uncommitted writes."""
    ended: set[str] = field(default_factory=set)
    """The databases in which some of its writes have been committed or rolled back."""


class Transactions:
    def __init__(self, tracker: AccessTracker) -> None:
        self._tracker = tracker
        self.writing_steps: dict[int, _StepWrites] = {}
        """The steps in progress that have written to a database, by number."""
        self._notes: dict[int, dict[int, str]] = defaultdict(dict)
        """For each connection, the notes of the steps in its open transaction, with the path."""
        self._to_redo: dict[tuple[int, str], int] = {}
        mode = tracker.run.mode
        if isinstance(mode, ResumeMode):
            tracker.void(main_task(tracker.run), mode.unfinished.stale)
            for write in mode.writes_to_redo:
                if not may_be_committed(mode.unfinished, write):
                    self._to_redo[write.size, write.path] = write.id

    def is_pending(self, task: TaskContext, connection: sqlite3.Connection) -> bool:
        """Whether the step here is known to have uncommitted writes on this connection."""
        step = enclosing_step(task)
        writes = self.writing_steps.get(step.number) if step else None
        return writes is not None and id(connection) in writes.pending

    def note_write(
        self, task: TaskContext, connection: sqlite3.Connection, path: str, *, is_script: bool
    ) -> None:
        """Notes that a live step has run a statement that writes."""
        step = enclosing_step(task)
        if step is None:
            return
        writes = self.writing_steps.setdefault(step.number, _StepWrites())
        if connection.in_transaction:
            writes.pending[id(connection)] = path
        if is_script or not connection.in_transaction:
            writes.ended.add(path)

    def end_step(self, step: StepState) -> None:
        """Notes each transaction that a finishing step leaves open."""
        if writes := self.writing_steps.pop(step.number, None):
            for connection, path in writes.pending.copy().items():
                key = PARTLY if path in writes.ended else ""
                note = self._tracker.note(
                    caller_of(self._tracker.run, step),
                    "uncommitted",
                    path,
                    key=key,
                    size=step.number,
                )
                self._notes[connection][note] = path

    def redo(self, task: TaskContext, connection: sqlite3.Connection, path: str) -> bool:
        """Whether a write in a finished step that runs again was lost, and has to be made."""
        step = enclosing_step(task)
        note = self._to_redo.get((step.number, path)) if step else None
        if note is None:
            return False
        if not connection.in_transaction:
            outliving.discard(id(connection))
        self._notes[id(connection)][note] = path
        return id(connection) not in outliving

    def notes_of(self, connection: sqlite3.Connection) -> list[int]:
        return list(self._notes.get(id(connection), ()))

    def end(self, connection: sqlite3.Connection) -> list[int]:
        """Forgets a transaction that is over. Returns the notes of the finished steps in it."""
        for writes in list(self.writing_steps.values()):
            if path := writes.pending.pop(id(connection), None):
                writes.ended.add(path)
        return list(self._notes.pop(id(connection), ()))

    def roll_back(self, task: TaskContext, connection: sqlite3.Connection) -> None:
        """Notes a live step's rollback of earlier steps' writes, which a replayed step cannot
        repeat."""
        notes = self.end(connection)
        step = enclosing_step(task)
        if notes and step and region_of(task) is CodeRegion.LIVE_STEP:
            self._tracker.note(task, "rolled back", size=step.number, value=notes)

    def end_run(self) -> None:
        """Notes the state of each database with an open transaction, which may yet be committed."""
        for connection, notes in self._notes.copy().items():
            outliving.add(connection)
            for path in set(notes.values()):
                with unrecorded():
                    stamp = database_stamp(path)
                task = main_task(self._tracker.run)
                self._tracker.note(task, "left open", path, stamp=stamp, value=list(notes))
