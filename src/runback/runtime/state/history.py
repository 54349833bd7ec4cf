"""What a run remembers of its latest steps, because it affects how the next ones are recorded."""

from __future__ import annotations

from typing import Any

from runback.core.log.checkpoints import Schedule


class RecentSteps:
    def __init__(self, schedule: Schedule) -> None:
        self.failed: dict[tuple[Any, ...], tuple[int, str]] = {}
        """For each call whose last attempt failed: that attempt's number and idempotency key."""
        self.quick: set[str] = set()
        """The names of the steps that were over in a moment last time."""
        self.schedule = schedule
        """When the settings' rules call for a checkpoint."""
        self.model_interval = 0.0
        """The least seconds between the starts of two live model calls."""
        self.next_model_call = 0
