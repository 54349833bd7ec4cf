"""Reads a run whose values may have expired or may never have been captured.

A value that cannot be read is returned as None, and never raises.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

from runback.core.codec import Tree
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Launch, Recording
from runback.core.settings import Settings
from runback.core.values.hashing import EXPIRED, NOT_CAPTURED, Ref
from runback.providers.conversation import Message
from runback.providers.recorded import reply_of
from runback.query.step_values import AspectReader

PRESENT = "present"
GONE = (EXPIRED, NOT_CAPTURED)
"""The availabilities of a value that cannot be read at all. The others leave only parts out."""


class Contents:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._aspects = AspectReader(recording)

    def availability(self, ref: Ref | None) -> str:
        return self.recording.availability(ref) if ref else NOT_CAPTURED

    def result_availability(self, step: StepRecord) -> str:
        """Returns the availability of the step's result or error."""
        given = [self.availability(ref) for ref in (step.output, step.error) if ref]
        lacking = (each for each in given if each != PRESENT)
        if not given and step.status == "ok":
            return NOT_CAPTURED
        return next(lacking, PRESENT)

    def aspects(self, step: StepRecord) -> dict[str, Tree] | None:
        """Returns the aspects of a model request, which hold until the next call."""
        return self._aspects.read(step).whole() if self.recording.has(step.input) else None

    def reply(self, step: StepRecord) -> Message | None:
        return reply_of(self.recording, step) if self.recording.has(step.output) else None

    def settings_at(self, time: int) -> Settings | None:
        recording = self.recording
        if recording.parent and time < recording.opening.started:
            return self._parent.settings_at(time)
        stored = recording.policy_at(time)
        return recording.settings_at(time) if stored is None or self.recording.has(stored) else None

    def noted(self, topic: str) -> list[Any]:
        """Returns the items of all the run's notes on a topic."""
        notes = (note for note in self.recording.timeline.notes if note.topic == topic)
        return [item for note in notes for item in self.recording.tree_or_none(note.items) or ()]

    @cached_property
    def _parent(self) -> Contents:
        assert self.recording.parent
        return Contents(self.recording.parent)

    @cached_property
    def steps(self) -> list[StepRecord]:
        return self.recording.every_step

    @cached_property
    def settings(self) -> Settings | None:
        """The settings of the run's latest execution."""
        recording = self.recording
        return self.settings_at(max(recording.opening.started, recording.timeline.latest))

    @cached_property
    def launch(self) -> Launch | None:
        if not self.recording.tree_or_none(self.recording.opening.launch):
            return None
        return self.recording.launch

    @cached_property
    def gaps(self) -> list[Gap]:
        """What the run did outside any step."""
        notes = (note for note in self.recording.timeline.notes if note.topic == "gaps")
        if all(self.recording.has(note.items) for note in notes):
            return self.recording.gaps
        return [Gap(None, None, "the list of what was done outside any step has expired", "hook")]

    @cached_property
    def is_imported(self) -> bool:
        has_import_source = self.launch is not None and self.launch.imported is not None
        return has_import_source or any(step.origin == "imported" for step in self.steps)
