"""Returns results in their recorded order, so that a race between tasks has the same winner.

A run is a series of events: the beginning and the end of each step. A step's result may be returned
once every event that was recorded before the step's end has happened again.
"""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter

import msgspec

from runback.core.log.entries import StepRecord
from runback.core.log.timeline import is_within

GRACE = 2.0
"""The seconds allowed for an event, beyond the time that the recording suggests it needs."""


class Event(msgspec.Struct, frozen=True, gc=False):
    time: int
    is_end: bool
    step: StepRecord


class ReplayOrder:
    def __init__(self, steps: Iterable[StepRecord], starts: Iterable[int]) -> None:
        """`starts` holds the times at which the run began and was resumed."""
        self._starts = list(starts)
        self._events: list[Event] = []
        for step in steps:
            self._events.append(Event(step.started, False, step))
            if step.elapsed is not None:
                self._events.append(Event(step.started + step.elapsed, True, step))
        self._events.sort(key=attrgetter("time", "is_end"))
        self._end_indexes = {
            event.step.number: index for index, event in enumerate(self._events) if event.is_end
        }
        self._begun: set[int] = set()
        self._ended: set[int] = set()
        self.progress = 0
        """The index of the first event that has not happened again."""
        self._skipped_at = 0
        self._skipped_seconds = 0.0
        """The length of the sleeps that were skipped while `progress` was `_skipped_at`."""

    @property
    def due(self) -> Event | None:
        """The next event that has to happen."""
        return self._events[self.progress] if self.progress < len(self._events) else None

    def begin(self, step: StepRecord) -> None:
        self._begun.add(step.number)
        self._advance()

    def end(self, step: StepRecord) -> None:
        self._ended.add(step.number)
        self._advance()

    def skip_ordering(self, steps: Iterable[StepRecord]) -> None:
        """Takes the steps out of the order: they wait for nothing, and nothing waits for them."""
        for step in steps:
            self._end_indexes.pop(step.number, None)
            self.begin(step)
            self.end(step)

    def blocker(self, step: StepRecord) -> Event | None:
        """Returns the next event that has to happen before this step's result is returned."""
        if self._end_indexes.get(step.number, 0) > self.progress:
            return self._events[self.progress]
        return None

    def holds(self, number: int) -> bool:
        """Whether this step's result still has to wait for other events."""
        return self._end_indexes.get(number, 0) > self.progress

    def timeout_for(self, event: Event) -> float:
        """Returns how many seconds to wait for an event.

        Between steps the agent computes and sleeps for real. So the timeout grows with the time
        since the last event of the same task, or of a task that started it.
        """
        # The steps that a fork shares with its parent are older than the fork's own start.
        earlier_starts = [start for start in self._starts if start < event.time]
        latest = max(earlier_starts, default=self._events[0].time)
        for earlier in self._events:
            if earlier.time >= event.time:
                break
            if is_within(event.step.task, earlier.step.task):
                latest = max(latest, earlier.time)
        return GRACE + 2 * (event.time - latest) / 1e6

    def skip(self, seconds: float, end: int | None) -> bool:
        """Whether a sleep can be skipped, because the recording had time for it at this point.

        That is the time between the last event and the next, or the run's `end` if no event is
        left. Each skipped sleep uses up its share of that time.
        """
        until = self.due.time if self.due else end
        if until is None:
            return False
        since = self._events[self.progress - 1].time if self.progress else self._starts[0]
        total = seconds
        if self._skipped_at == self.progress:
            total += self._skipped_seconds
        if total > (until - since) / 1e6:
            return False
        self._skipped_at = self.progress
        self._skipped_seconds = total
        return True

    def _advance(self) -> None:
        while self.progress < len(self._events):
            due = self._events[self.progress]
            happened = self._ended if due.is_end else self._begun
            if due.step.number not in happened:
                break
            self.progress += 1
