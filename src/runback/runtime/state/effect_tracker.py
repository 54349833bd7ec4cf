"""The steps taken in a part of a run that may have to be undone."""

from __future__ import annotations

from dataclasses import dataclass, field

from runback.runtime.state.call import Call


@dataclass(eq=False)
class EffectTracker:
    calls: dict[int, Call | None] = field(default_factory=dict)
    """Each step's number, with its call if the step is an effect."""
    start: int = 0
    """For an attempt: its first step."""
    is_closed: bool = False
    """Once the tracker is closed, a task that was left running there may begin no more effects."""
