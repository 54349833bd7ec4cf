"""Reads a run's entries as what holds now.

A run may have several lives, each begun by a resumption, and several epochs, each begun by the
first resumption after a rollback. Until that resumption the run's path is still the one that went
wrong, so it can be replayed and forked.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from runback.core.log.entries import (
    Entry,
    Note,
    RollbackMarker,
    RunEnded,
    RunResumed,
    Snapshot,
    StepRecord,
)


def ancestors(steps: Mapping[int, StepRecord], step: StepRecord) -> Iterator[StepRecord]:
    while above := steps.get(step.parent):
        yield (step := above)


def beyond(steps: Iterable[StepRecord], at: int) -> list[StepRecord]:
    """The steps that going back to just before step `at` takes away. An effect that had begun by
    then stays whole."""
    known = {step.number: step for step in steps}
    return [
        step
        for step in known.values()
        if step.number >= at and not any(s.effect and s.number < at for s in ancestors(known, step))
    ]


def reopened(step: StepRecord) -> StepRecord:
    """The step as it stood while it was running."""
    nothing = dict.fromkeys(("elapsed", "output", "error", "printed", "edits"))
    return replace(step, status="unknown", **nothing)


class Timeline:
    def __init__(self, entries: Iterable[Entry], inherited: Iterable[StepRecord] = ()) -> None:
        self.steps = {step.number: step for step in inherited}
        """Every step, on the path or not."""
        self.closing: RunEnded | None = None
        self.rollback: RollbackMarker | None = None
        """The rollback that has been begun or finished since the agent last ran."""
        self.left: set[int] = set()
        """The effects that a rollback could not undo."""
        self.optional: set[int] = set()
        """The steps that an earlier life took on its way out."""
        self.notes: list[Note] = []
        self.snapshots: list[Snapshot] = []
        self.resumes: list[RunResumed] = []
        self.cuts: list[tuple[int, int, frozenset[int]]] = []
        """For each epoch but the first: how many notes are older, the position that it went back
        to, and the finished steps that it kept."""
        self._epochs: list[int] = []
        self._aside: set[int] = set()
        for entry in entries:
            self._add(entry)

    @property
    def path(self) -> tuple[StepRecord, ...]:
        """The steps that the agent takes when it runs from the top."""
        steps = (self.steps[number] for number in sorted(self.steps.keys() - self._aside))
        return tuple(step for step in steps if not step.is_void)

    @property
    def is_rolling_back(self) -> bool:
        return self.rollback is not None and self.rollback.left is None

    @property
    def latest(self) -> int:
        """The last moment of which it knows."""
        steps = (step.ended or step.started for step in self.steps.values())
        return max((*steps, *(life.started for life in self.resumes)), default=0)

    def epoch(self, number: int) -> int:
        return sum(number > last for last in self._epochs)

    def is_lapsed(self, number: int) -> bool:
        """Whether the step is history only: no resumed agent will meet it again."""
        is_cut = self.rollback and not self.is_rolling_back and number >= self.rollback.at
        return bool(is_cut) or number in self._aside or self.steps[number].is_void

    def _add(self, entry: Entry) -> None:
        if isinstance(entry, StepRecord):
            # The agent takes neither a rollback's steps nor a person's closing of a leftover.
            if (self.rollback or "closes" in entry.facts) and entry.number not in self.steps:
                self._aside.add(entry.number)
            self.steps[entry.number] = entry
        elif isinstance(entry, Note):
            self.notes.append(entry)
        elif isinstance(entry, Snapshot):
            self.snapshots.append(entry)
        elif isinstance(entry, RunEnded):
            self.closing = entry
        elif isinstance(entry, RollbackMarker):
            self.rollback = entry
            self.left.update(entry.left or ())
        elif isinstance(entry, RunResumed):
            if at := self.rollback.at if self.rollback else entry.at:
                self._cut(at)
            self.optional.update(entry.optional)
            self.resumes.append(entry)
            self.closing = self.rollback = None

    def _cut(self, at: int) -> None:
        gone = beyond(self.path, at)
        self._aside.update(step.number for step in gone)
        for number in {above.number for step in gone for above in ancestors(self.steps, step)}:
            if number < at:
                self.steps[number] = reopened(self.steps[number])
        finished = frozenset(step.number for step in self.path if step.ended is not None)
        self.cuts.append((len(self.notes), at, finished))
        self._epochs.append(max(self.steps, default=0))
