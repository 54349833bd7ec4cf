"""Folds a run's entries into its current state.

A run has one execution, and one more for each resume. The first resume after a rollback also begins
a new epoch. The run's *path* is the steps that an agent takes when it runs from the top. A rollback
shortens the path only at that resume, so until then the failed run can be replayed and forked.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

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


class Cut(NamedTuple):
    """The beginning of an epoch, where the run's path was cut back."""

    older_notes: int
    """How many notes had been written before."""
    at: int
    """The first step that was removed."""
    kept: frozenset[int]
    """The finished steps that stayed on the path."""


def is_within(task: str, outer: str) -> bool:
    """Whether the task is `outer` itself, or was started by it. The arguments are task labels."""
    return not outer or task == outer or task.startswith(f"{outer}.")


def ancestors(steps: Mapping[int, StepRecord], step: StepRecord) -> Iterator[StepRecord]:
    """Yields the steps that this step is inside, innermost first."""
    parent = steps.get(step.parent)
    while parent:
        yield parent
        parent = steps.get(parent.parent)


def beyond(steps: Iterable[StepRecord], at: int) -> list[StepRecord]:
    """Returns the steps that a rollback to just before step `at` removes.

    An effect that had begun before `at` keeps all the steps inside it.
    """
    known = {step.number: step for step in steps}

    def is_in_earlier_effect(step: StepRecord) -> bool:
        return any(outer.effect and outer.number < at for outer in ancestors(known, step))

    return [step for step in known.values() if step.number >= at and not is_in_earlier_effect(step)]


def reopened(step: StepRecord) -> StepRecord:
    """Returns the step as it was while it was running."""
    return replace(
        step, status="unknown", elapsed=None, output=None, error=None, printed=None, edits=None
    )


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
        """The cleanup steps of earlier executions, which the agent need not repeat."""
        self.notes: list[Note] = []
        self.snapshots: list[Snapshot] = []
        self.resumes: list[RunResumed] = []
        self.cuts: list[Cut] = []
        self._epoch_ends: list[int] = []
        """The last step of each epoch that is over."""
        self._off_path: set[int] = set()
        for entry in entries:
            self._add(entry)

    @property
    def path(self) -> tuple[StepRecord, ...]:
        """The steps that the agent takes when it runs from the top."""
        steps = (self.steps[number] for number in sorted(self.steps.keys() - self._off_path))
        return tuple(step for step in steps if not step.is_void)

    @property
    def is_rolling_back(self) -> bool:
        return self.rollback is not None and self.rollback.left is None

    @property
    def latest(self) -> int:
        """The latest time of any step or resume."""
        steps = (step.ended or step.started for step in self.steps.values())
        return max((*steps, *(resume.started for resume in self.resumes)), default=0)

    def epoch(self, number: int) -> int:
        return sum(number > last for last in self._epoch_ends)

    def is_lapsed(self, number: int) -> bool:
        """Whether the step was rolled back or replaced, so that no resumed agent repeats it."""
        if self.rollback and not self.is_rolling_back and number >= self.rollback.at:
            return True
        return number in self._off_path or self.steps[number].is_void

    def _add(self, entry: Entry) -> None:
        if isinstance(entry, StepRecord):
            # The steps of a rollback, and those in which a person closes a leftover, are not the
            # agent's.
            is_by_operator = self.rollback or "closes" in entry.facts
            if is_by_operator and entry.number not in self.steps:
                self._off_path.add(entry.number)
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
            at = self.rollback.at if self.rollback else entry.at
            if at:
                self._cut(at)
            self.optional.update(entry.optional)
            self.resumes.append(entry)
            self.closing = None
            self.rollback = None

    def _cut(self, at: int) -> None:
        gone = beyond(self.path, at)
        self._off_path.update(step.number for step in gone)
        around = {outer.number for step in gone for outer in ancestors(self.steps, step)}
        for number in around:
            if number < at:
                self.steps[number] = reopened(self.steps[number])
        finished = frozenset(step.number for step in self.path if step.ended is not None)
        self.cuts.append(Cut(len(self.notes), at, finished))
        self._epoch_ends.append(max(self.steps, default=0))
