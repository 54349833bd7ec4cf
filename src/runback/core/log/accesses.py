"""What a run did to files and SQLite databases outside any step, and what a resume makes of it.

Code outside steps runs again in a resume. So a recording notes each such access, and the resumed
agent's accesses are paired with those notes much as its steps are paired with the history. A write
that finds its note has been made already, and is left out. One that finds none is new.

A note can be claimed only between the two steps of its task that it lay between. That keeps an
access which the agent does not make again, such as a migration, from standing in for a later one.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict, deque
from typing import Any

import msgspec

from runback.core.log.entries import RunEnded, RunResumed, StepRecord
from runback.core.log.recording import Recording
from runback.core.replay.matcher import StepMatcher

TOPIC = "accesses"
ABSENT = -1
"""The size of a file that does not exist."""

FILE_WRITES = ("write", "append", "update", "remove", "rename", "mkdir", "change")
WRITES = (*FILE_WRITES, "statement")
_CLAIMABLE = (*WRITES, "read", "query", "temporary")


class Access(msgspec.Struct, frozen=True, array_like=True):
    """One note. Besides the writes, `verb` is one of:

    - `read`, `query`: what a file held, or what a query returned.
    - `database`: the state of a database when the run first used it.
    - `row`: a row that the statement with the id `size` returned.
    - `saved`: the text of a small file that the run had read and was about to replace.
    - `changed`: a step is about to change a file that the run had read.
    - `size before`, `size after`: the size of a file that is held open, around a step.
    - `kept`, `closed`: a file stays open across steps, or no longer. `size` is the step that opened
      it, if one did.
    - `uncommitted`: the step `size` has ended with writes in an open transaction.
    - `rolled back`, `left open`: the ids of such notes whose transaction the step `size` rolled
      back, or the run's end found open.
    - `temporary`: a temporary folder was made.
    - `commit`, `committed`: a transaction is about to be committed, or the ids of its statements.
    - `unsynced`, `unnoted`: until the next step, notes are no longer synced, or no longer taken.
    - `unseen`: a file was opened in such a way that its writes cannot be seen.
    - `void`: the ids of notes that no longer count.
    """

    verb: str
    path: str = ""
    key: str = ""
    """What tells it from other accesses to this path: the hash of a statement, say."""
    stamp: str = ""
    """The file's identity, size and time just before."""
    size: int = ABSENT
    digest: str = ""
    value: Any = None
    id: int = 0
    after: int = 0
    """The latest step that had begun."""
    task: str = ""
    line: str | None = None
    is_leaving: bool = False
    """Whether the run had been stopped, or was handling a signal or an error."""


def accesses_of(recording: Recording) -> list[Access]:
    """Without those that were voided, or lie beyond the position of a later rollback."""
    found: list[Access] = []
    timeline = recording.timeline
    for index, note in enumerate(timeline.notes):
        if note.topic != TOPIC or recording.pruning:
            continue
        positions = [at for older_notes, at, _ in timeline.cuts if index < older_notes]
        for access in msgspec.convert(recording.value(note.items), list[Access]):
            is_cut = any(access.after >= at for at in positions)
            if not is_cut or access.verb in ("committed", "left open", "void"):
                found.append(access)
    void = {id for access in found if access.verb == "void" for id in access.value}
    return [access for access in found if access.id not in void]


def is_within(task: str, other: str) -> bool:
    """Whether a task is the other one, or was started by it."""
    return not other or task == other or task.startswith(f"{other}.")


class Earlier:
    """The accesses of the run so far, placed among its steps."""

    def __init__(self, recording: Recording) -> None:
        self.all = accesses_of(recording)
        closings = [
            entry for entry in recording.entries if isinstance(entry, RunEnded | RunResumed)
        ]
        last = closings[-1] if closings else None
        self.was_killed = not isinstance(last, RunEnded) or last.status == "interrupted"
        self._committed = {id for a in self.all if a.verb == "committed" for id in a.value}
        self._steps: dict[str, list[StepRecord]] = defaultdict(list)
        for step in recording.records:
            if step.number not in recording.timeline.optional:
                self._steps[step.task].append(step)

    def of(self, *verbs: str) -> list[Access]:
        return [access for access in self.all if access.verb in verbs]

    def has_steps(self, task: str) -> bool:
        return task in self._steps

    def neighbours(self, access: Access) -> tuple[StepRecord | None, StepRecord | None]:
        """The steps of its task just before and just after it."""
        steps = self._steps.get(access.task, [])
        index = bisect_right(steps, access.after, key=lambda step: step.number)
        before = steps[index - 1] if index else None
        following = steps[index] if index < len(steps) else None
        return before, following

    def is_trailing(self, access: Access) -> bool:
        """Whether its task took no step after it."""
        return self.neighbours(access)[1] is None

    def is_lost(self, access: Access) -> bool:
        """Whether it was part of a transaction that was never committed."""
        return access.verb in ("statement", "unnoted") and access.id not in self._committed


class Claims:
    """Pairs the accesses of an agent that runs again with the earlier ones."""

    def __init__(self, earlier: Earlier, history: StepMatcher) -> None:
        self._earlier, self._history = earlier, history
        self.has_gone_live = False
        self._live_tasks: set[str] = set()
        self._queues: dict[tuple[str, str, str], deque[Access]] = defaultdict(deque)
        self._trailing: dict[int, Access] = {}
        """The unclaimed accesses that no step of their task followed."""
        self._unnoted = earlier.of("unnoted")
        self._of_workers: dict[tuple[str, str, str], list[Access]] = defaultdict(list)
        """Statements of threads that take no steps. Such a thread may lag behind the agent, or
        work for its live steps, so after the first of those only the same values are a match."""
        for access in sorted(earlier.of(*_CLAIMABLE), key=lambda access: access.after):
            path = "" if access.verb == "temporary" else access.path
            self._queues[access.verb, path, access.key].append(access)
            if earlier.is_trailing(access):
                self._trailing[access.id] = access

    def claim(self, verb: str, path: str, key: str = "", digest: str = "") -> Access | None:
        queue = self._queues.get((verb, path, key))
        while queue and self._has_passed(queue[0]):
            queue.popleft()
        if queue and self._is_due(queue[0]):
            self._trailing.pop(queue[0].id, None)
            return queue.popleft()
        if lagging := self._of_workers.get((path, key, digest)):
            return lagging.pop(0)
        return None

    def unnoted(self, path: str) -> Access | None:
        """The note that stands for statements on this database which were too many to note."""
        for access in self._unnoted:
            if access.path == path and self._is_due(access) and not self._has_passed(access):
                return access
        return None

    def is_behind(self, task: str) -> bool:
        """Whether the run is known to have come further than this task now is."""
        unclaimed = self._history.unclaimed()
        if self._earlier.all and self._earlier.has_steps(task):
            return any(is_within(step.task, task) for step in unclaimed)
        return next(unclaimed, None) is not None

    def awaits_writes(self, task: str) -> bool:
        """Whether the task has yet to repeat a write to a file that it made after its last step."""
        return any(a.verb in FILE_WRITES and a.task == task for a in self._trailing.values())

    def is_awaited(self, access: Access) -> bool:
        return access.id in self._trailing

    def is_live(self, task: str) -> bool:
        """Whether it has taken a live step, has started a task that has, or is new since then."""
        if self.has_gone_live and not self._earlier.has_steps(task):
            return True
        return any(is_within(live, task) for live in self._live_tasks)

    def drop(self, ids: list[int]) -> None:
        for id in ids:
            self._trailing.pop(id, None)

    def go_live(self, task: str) -> list[int]:
        """The task takes a live step, so whatever it does from now on is new. Returns the ids of
        the notes that it has left unclaimed."""
        self.has_gone_live = True
        if task in self._live_tasks:
            return []
        self._live_tasks.add(task)
        left = []
        for access in list(self._trailing.values()):
            if is_within(task, access.task):
                left.append(access.id)
            elif not self._earlier.has_steps(access.task):
                del self._trailing[access.id]
                if access.verb == "statement" and access.digest:
                    self._of_workers[access.path, access.key, access.digest].append(access)
        self.drop(left)
        self._unnoted = [a for a in self._unnoted if not is_within(task, a.task)]
        return left

    def _is_due(self, access: Access) -> bool:
        before, _ = self._earlier.neighbours(access)
        return before is None or self._history.is_claimed(before)

    def _has_passed(self, access: Access) -> bool:
        _, following = self._earlier.neighbours(access)
        if following:
            return self._history.is_claimed(following)
        return access.verb != "unnoted" and access.id not in self._trailing
