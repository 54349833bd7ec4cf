"""A redactor that keeps up with this process's environment."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from runback.core.codec import Tree, serialise
from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.redaction import Redactor, has_placeholder
from runback.core.settings import Settings
from runback.runtime.base.configuration import find_settings


class _Environment:
    def __init__(self) -> None:
        self._seen: Any = None

    def __call__(self) -> Mapping[str, str] | None:
        # Comparing the dict behind it takes a microsecond. Reading it through takes fifty.
        now = getattr(os.environ, "_data", os.environ)
        if now == self._seen:
            return None
        self._seen = dict(now)
        return {os.fsdecode(name): os.fsdecode(value) for name, value in self._seen.items()}


def redactor_for(settings: Settings | None = None) -> Redactor:
    """By default, under the settings of the place where the user stands."""
    return Redactor((settings or find_settings(os.getcwd())).redact, _Environment())


def redactor_of(recording: Recording) -> Redactor:
    """For adding to a run from outside its process."""
    return redactor_for(settings_of(recording))


def in_recorded_terms(recording: Recording, outcome: dict[str, Tree]) -> dict[str, Tree]:
    """A replay's outcome, with the recorded form of each part that is only redacted otherwise."""
    if not has_placeholder(serialise(outcome)):
        return outcome
    reveal, recorded = redactor_of(recording).revealed, recording.outcome
    reworded = dict(outcome)
    for part in outcome.keys() & recorded.keys():
        if first_difference(reveal(recorded[part]), reveal(outcome[part])) is None:
            reworded[part] = recorded[part]
    return reworded


def settings_of(recording: Recording) -> Settings:
    """Today's, since the recorded ones lack the patterns. An agent may have spoilt the file."""
    try:
        launch = recording.launch
        directory = launch.directory if os.path.isdir(launch.directory) else os.getcwd()
        return find_settings(directory, launch.policy, recording.settings)
    except Error:
        return recording.settings
