"""Reads a run of which any value may be gone. What cannot be read is None, and never an error."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from runback.core.codec import Tree
from runback.core.compare.difference import Difference, first_difference
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Launch, Recording
from runback.core.settings import Settings
from runback.core.values.hashing import EXPIRED, NOT_CAPTURED, Ref
from runback.providers.conversation import Message
from runback.query.conversations import reply_of
from runback.query.step_values import aspects_of

PRESENT = "present"
GONE = (EXPIRED, NOT_CAPTURED)
"""The other availabilities leave the value readable, with parts left out."""
CHANGES_SHOWN = 20


def first_differences(then: Tree, now: Tree, root: tuple[str, ...] = ()) -> list[Difference]:
    found: list[Difference] = []

    def note(path: str, expected: Tree, got: Tree) -> bool:
        found.append(Difference(path, expected, got))
        return len(found) < CHANGES_SHOWN

    first_difference(then, now, root, note)
    return found


class Contents:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    def availability(self, ref: Ref | None) -> str:
        return self.recording.availability(ref) if ref else NOT_CAPTURED

    def of_answer(self, step: StepRecord) -> str:
        """The availability of what a step gave or raised."""
        given = [self.availability(ref) for ref in (step.output, step.error) if ref]
        lacking = (each for each in given if each != PRESENT)
        return next(lacking, PRESENT if given or step.status != "ok" else NOT_CAPTURED)

    def aspects(self, step: StepRecord) -> dict[str, Tree] | None:
        return aspects_of(self.recording, step) if self.recording.has(step.input) else None

    def reply(self, step: StepRecord) -> Message | None:
        return reply_of(self.recording, step) if self.recording.has(step.output) else None

    def settings_at(self, time: int) -> Settings | None:
        recording = self.recording
        if recording.parent and time < recording.opening.started:
            return self._parent.settings_at(time)
        stored = recording.policy_at(time)
        return recording.settings_at(time) if stored is None or self.recording.has(stored) else None

    def noted(self, topic: str) -> list[Any]:
        notes = (note for note in self.recording.timeline.notes if note.topic == topic)
        return [item for note in notes for item in self.recording.glance(note.items) or ()]

    @cached_property
    def _parent(self) -> Contents:
        assert self.recording.parent
        return Contents(self.recording.parent)

    @cached_property
    def steps(self) -> list[StepRecord]:
        return self.recording.every_step

    @cached_property
    def settings(self) -> Settings | None:
        """Those of the run's latest life."""
        recording = self.recording
        return self.settings_at(max(recording.opening.started, recording.timeline.latest))

    @cached_property
    def launch(self) -> Launch | None:
        return (
            self.recording.launch if self.recording.glance(self.recording.opening.launch) else None
        )

    @cached_property
    def gaps(self) -> list[Gap]:
        """What the run did outside any step."""
        notes = (note for note in self.recording.timeline.notes if note.topic == "gaps")
        if all(self.recording.has(note.items) for note in notes):
            return self.recording.gaps
        return [Gap(None, None, "the list of what was done outside any step is gone", "hook")]

    @cached_property
    def is_imported(self) -> bool:
        is_marked = self.launch is not None and self.launch.imported is not None
        return is_marked or any(step.origin == "imported" for step in self.steps)
