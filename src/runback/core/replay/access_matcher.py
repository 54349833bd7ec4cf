"""Pairs accesses."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict, deque

from runback.core.log.accesses import FILE_WRITES, WRITES, Access, accesses_of, is_within
from runback.core.log.entries import RunEnded, RunResumed, StepRecord
from runback.core.log.recording import Recording
from runback.core.replay.matcher import StepMatcher

_CLAIMABLE = (*WRITES, "read", "query", "temporary")


class RecordedAccesses:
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


class AccessMatcher:
    """Pairs the accesses of an agent that runs again with the earlier ones."""

    def __init__(self, earlier: RecordedAccesses, history: StepMatcher) -> None:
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
