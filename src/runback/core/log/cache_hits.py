"""Recognises the steps at which DSPy took a model's response from its cache."""

from __future__ import annotations

from runback.core.codec import Tree
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording

DSPY_CACHE = "dspy.cache"
"""The name of the `memory` step for a hit."""
DSPY_FORMAT = "_dspy_format"
"""The key by which DSPy recognises a cached response."""


def dspy_entry(recording: Recording, step: StepRecord) -> dict[str, Tree] | None:
    """Returns the cached response that the step gave to DSPy, or None for any other step."""
    if step.kind != "memory" or step.name != DSPY_CACHE:
        return None
    entry = recording.tree_or_none(step.output)
    return entry if isinstance(entry, dict) and DSPY_FORMAT in entry else None
