"""Builds redactors that know the secrets in this process's environment, even as it changes."""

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


class _EnvironmentReader:
    """Returns the environment, or None if it has not changed since the last call."""

    def __init__(self) -> None:
        self._seen: Any = None

    def __call__(self) -> Mapping[str, str] | None:
        # Comparing the dict behind `os.environ` is far quicker than reading every variable.
        current = getattr(os.environ, "_data", os.environ)
        if current == self._seen:
            return None
        self._seen = dict(current)
        return {os.fsdecode(name): os.fsdecode(value) for name, value in self._seen.items()}


def redactor_for(settings: Settings | None = None) -> Redactor:
    """Without `settings`, this uses those of the working directory."""
    return Redactor((settings or find_settings(os.getcwd())).redact, _EnvironmentReader())


def redactor_of(recording: Recording) -> Redactor:
    """Returns a redactor for text that is added to a run from outside the run's process."""
    return redactor_for(settings_of(recording))


def in_recorded_terms(recording: Recording, outcome: dict[str, Tree]) -> dict[str, Tree]:
    """Returns a replay's outcome, with each part that differs only in redaction as recorded."""
    if not has_placeholder(serialise(outcome)):
        return outcome
    reveal = redactor_of(recording).revealed
    recorded = recording.outcome
    result = dict(outcome)
    for part in outcome.keys() & recorded.keys():
        if first_difference(reveal(recorded[part]), reveal(outcome[part])) is None:
            result[part] = recorded[part]
    return result


def settings_of(recording: Recording) -> Settings:
    """Returns the run's current settings, because the recorded ones lack the redaction patterns.

    If the settings file has become unreadable, the recorded settings are returned.
    """
    try:
        launch = recording.launch
        directory = launch.directory if os.path.isdir(launch.directory) else os.getcwd()
        return find_settings(directory, launch.policy, recording.settings)
    except Error:
        return recording.settings
