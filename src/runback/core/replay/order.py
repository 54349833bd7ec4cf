"""Releases answers in their recorded order, so that a race has the same winner.

A run is a series of events: each step's beginning and its end. An answer may be handed over once
every event before its own end has happened again.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from runback.core.log.entries import StepRecord

GRACE = 2.0
"""Seconds allowed for an event beyond what the recording suggests it needs."""


class Event(NamedTuple):
    time: int
    is_end: bool
    step: StepRecord


class ReplayOrder:
    def __init__(self, steps: Iterable[StepRecord], starts: Iterable[int]) -> None:
        """`starts` are the times at which the run began, and was resumed."""
        self._starts = list(starts)
        self._events: list[Event] = []
        for step in steps:
            self._events.append(Event(step.started, False, step))
            if step.ended is not None:
                self._events.append(Event(step.ended, True, step))
        self._events.sort(key=lambda event: event[:2])
        self._ends = {e.step.number: at for at, e in enumerate(self._events) if e.is_end}
        self._happened: set[tuple[int, bool]] = set()
        self.progress = 0
        """How many of the first events have happened."""
        self._skipped = 0, 0.0
        """The progress at which sleeps were last skipped, and their seconds."""

    @property
    def due(self) -> Event | None:
        return self._events[self.progress] if self.progress < len(self._events) else None

    def begin(self, step: StepRecord) -> None:
        self._mark((step.number, False))

    def end(self, step: StepRecord) -> None:
        self._mark((step.number, True))

    def skip_ordering(self, steps: Iterable[StepRecord]) -> None:
        """Lets nothing wait for these steps, and them for nothing."""
        for step in steps:
            self._ends.pop(step.number, None)
            self.begin(step)
            self.end(step)

    def blocker(self, step: StepRecord) -> Event | None:
        """The event that has to happen before this step's answer is released, if any."""
        return self.due if self.holds(step.number) else None

    def holds(self, number: int) -> bool:
        return self._ends.get(number, 0) > self.progress

    def patience(self, event: Event) -> float:
        """Seconds to wait for an event. Between steps the agent computes and sleeps for real, so
        this follows how long its task, or one that started that task, had been silent."""
        task = event.step.task
        # The steps that a fork shares with its parent are older than the fork.
        latest = max((at for at in self._starts if at < event.time), default=self._events[0].time)
        for earlier in self._events:
            if earlier.time >= event.time:
                break
            if not earlier.step.task or f"{task}.".startswith(f"{earlier.step.task}."):
                latest = max(latest, earlier.time)
        return GRACE + 2 * (event.time - latest) / 1e6

    def skip(self, seconds: float, end: int | None) -> bool:
        """Whether the recording let this much more time pass before its next event, or before its
        `end` if none is left. If so, that time is used up."""
        until = self.due.time if self.due else end
        if until is None:
            return False
        since = self._events[self.progress - 1].time if self.progress else self._starts[0]
        progress, skipped = self._skipped
        total = seconds + (skipped if progress == self.progress else 0)
        if total > (until - since) / 1e6:
            return False
        self._skipped = self.progress, total
        return True

    def _mark(self, event: tuple[int, bool]) -> None:
        self._happened.add(event)
        while (due := self.due) and (due.step.number, due.is_end) in self._happened:
            self.progress += 1
