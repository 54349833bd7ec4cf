"""Pairs a resumed agent's accesses to files and databases with the recorded accesses.

A write that matches a recorded write has already been made, and is left out. A write that matches
none is new.

A recorded access can match only between the two steps of its task that it originally lay between.
So an access that the agent does not repeat, such as a migration, is not mistaken for a later one.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict, deque

from runback.core.log.accesses import FILE_WRITES, WRITES, Access, accesses_of
from runback.core.log.entries import RunEnded, RunResumed, StepRecord
from runback.core.log.recording import Recording
from runback.core.log.timeline import is_within
from runback.core.replay.matcher import StepMatcher

_MATCHABLE = (*WRITES, "read", "query", "temporary")


class RecordedAccesses:
    """The accesses of the run so far, and where they lie among its steps."""

    def __init__(self, recording: Recording) -> None:
        self.all = accesses_of(recording)
        boundaries = [
            entry for entry in recording.entries if isinstance(entry, RunEnded | RunResumed)
        ]
        last = boundaries[-1] if boundaries else None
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
        """Returns the steps of the access's task that lie just before and just after it."""
        steps = self._steps.get(access.task, [])
        index = bisect_right(steps, access.after, key=lambda step: step.number)
        before = steps[index - 1] if index else None
        following = steps[index] if index < len(steps) else None
        return before, following

    def is_trailing(self, access: Access) -> bool:
        """Whether the task took no step after this access."""
        return self.neighbours(access)[1] is None

    def is_lost(self, access: Access) -> bool:
        """Whether the access was part of a transaction that was never committed."""
        return access.verb in ("statement", "unnoted") and access.id not in self._committed


class AccessMatcher:
    def __init__(self, earlier: RecordedAccesses, matcher: StepMatcher) -> None:
        self._earlier = earlier
        self._matcher = matcher
        self.has_gone_live = False
        self._live_tasks: set[str] = set()
        self._queues: dict[tuple[str, str, str], deque[Access]] = defaultdict(deque)
        self._trailing: dict[int, Access] = {}
        """The unmatched accesses that no step of their task followed."""
        self._unnoted = earlier.of("unnoted")
        self._of_workers: dict[tuple[str, str, str], list[Access]] = defaultdict(list)
        """The statements of threads that take no steps. Such a thread may lag behind the agent, or
        work for its live steps. So once the agent is live, only equal values are a match."""
        for access in sorted(earlier.of(*_MATCHABLE), key=lambda access: access.after):
            path = "" if access.verb == "temporary" else access.path
            self._queues[access.verb, path, access.key].append(access)
            if earlier.is_trailing(access):
                self._trailing[access.id] = access

    def claim(self, verb: str, path: str, key: str = "", digest: str = "") -> Access | None:
        """Returns the recorded access that this access repeats, and marks it as matched."""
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
        """Returns the note that stands for this database's statements, if there were too many."""
        for access in self._unnoted:
            if access.path == path and self._is_due(access) and not self._has_passed(access):
                return access
        return None

    def is_behind(self, task: str) -> bool:
        """Whether the run is known to have got further than this task has now."""
        unmatched = self._matcher.unmatched()
        if self._earlier.all and self._earlier.has_steps(task):
            return any(is_within(step.task, task) for step in unmatched)
        return next(unmatched, None) is not None

    def awaits_writes(self, task: str) -> bool:
        """Whether the task has yet to repeat a write to a file that it made after its last step."""
        return any(a.verb in FILE_WRITES and a.task == task for a in self._trailing.values())

    def is_awaited(self, access: Access) -> bool:
        return access.id in self._trailing

    def is_live(self, task: str) -> bool:
        """Whether the task or one that it started has taken a live step, or the task is new."""
        if self.has_gone_live and not self._earlier.has_steps(task):
            return True
        return any(is_within(live, task) for live in self._live_tasks)

    def drop(self, ids: list[int]) -> None:
        for id in ids:
            self._trailing.pop(id, None)

    def go_live(self, task: str) -> list[int]:
        """Notes that the task takes a live step, so that all of its later accesses are new.

        Returns the ids of the recorded accesses that the task has left unmatched.
        """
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
        return before is None or self._matcher.is_matched(before)

    def _has_passed(self, access: Access) -> bool:
        _, following = self._earlier.neighbours(access)
        if following:
            return self._matcher.is_matched(following)
        return access.verb != "unnoted" and access.id not in self._trailing
