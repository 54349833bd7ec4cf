"""Capture levels: whether a value is stored in full, as a hash only, or not at all."""

from __future__ import annotations

from typing import Any

from runback.core.log.entries import StepRecord, with_refs
from runback.core.settings import LEVELS, Settings
from runback.core.values.hashing import NOT_CAPTURED, UNCAPTURED, Ref

_CONTENT_OF_OUTCOME = ("value", "response", "error", "stdout")


def at_level(ref: Ref, level: str) -> Ref:
    if level == "full":
        return ref
    return Ref(ref.digest, ref.size, (), NOT_CAPTURED) if level == "hashes" else UNCAPTURED


def outcome_at_level(outcome: dict[str, Any], level: str) -> dict[str, Any]:
    if level == "full":
        return outcome
    kept = {part: value for part, value in outcome.items() if part not in _CONTENT_OF_OUTCOME}
    return {**kept, "stdout": "", NOT_CAPTURED: True}


class Capture:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._limits: dict[int, str] = {}
        """The level of each step that limits the steps inside it."""

    def level(self, step: StepRecord) -> str:
        """A step inside a tool reveals as much as the tool's result, so it inherits its limit."""
        own = self._settings.capture_level(step.kind, step.name)
        level = max(own, self._limits.get(step.parent, "full"), key=LEVELS.index)
        if level != "full" and step.kind != "agent":
            self._limits[step.number] = level
        return level

    def limited(self, step: StepRecord) -> StepRecord:
        """Returns the record without what its capture level leaves out."""
        level = self.level(step)
        return step if level == "full" else with_refs(step, lambda ref: at_level(ref, level))
