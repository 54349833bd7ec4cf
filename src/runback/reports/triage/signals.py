"""What a detector reports."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

Strength: TypeAlias = Literal[
    "problem",  # Wrong in itself, so it is reported unless passing runs have it too.
    "behaviour",  # Often right, so it is reported only if failing runs clearly have it more often.
    "hint",  # Only helps to rank the steps of one run.
]


class Signal(NamedTuple):
    """One thing that a detector noticed at one step."""

    kind: str
    title: str
    """Signals with the same title are the same pattern, so it holds nothing of a single run."""
    step: int
    reason: str
    weight: float
    """From 0 to 1, how strongly the signal points at its step. It is a judgement, not a rate."""
    strength: Strength = "problem"
    instead: str | None = None
    """As JSON, the reply that a passing trial gave at this point."""
