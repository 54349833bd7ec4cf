"""Capture levels: how much of a step is taken down."""

from __future__ import annotations

from typing import Any

from runback.core.log.entries import StepRecord, with_refs
from runback.core.settings import LEVELS, Settings
from runback.core.values.hashing import NOT_CAPTURED, UNCAPTURED, Ref

_TOLD_BY_THE_AGENT = ("value", "error", "stdout")


def at_level(ref: Ref, level: str) -> Ref:
    if level == "full":
        return ref
    return Ref(ref.digest, ref.size, (), NOT_CAPTURED) if level == "hashes" else UNCAPTURED


def outcome_at_level(outcome: dict[str, Any], level: str) -> dict[str, Any]:
    if level == "full":
        return outcome
    kept = {part: told for part, told in outcome.items() if part not in _TOLD_BY_THE_AGENT}
    return {**kept, "stdout": "", NOT_CAPTURED: True}


class Capture:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._within: dict[int, str] = {}

    def level(self, step: StepRecord) -> str:
        """What a tool does beneath it says as much as its own answer, and is kept no more fully."""
        own = self._settings.capture_level(step.kind, step.name)
        level = max(own, self._within.get(step.parent, "full"), key=LEVELS.index)
        if level != "full" and step.kind != "agent":
            self._within[step.number] = level
        return level

    def limited(self, step: StepRecord) -> StepRecord:
        level = self.level(step)
        return step if level == "full" else with_refs(step, lambda ref: at_level(ref, level))
