"""What the two formats of Codex have in common."""

from __future__ import annotations

from collections import Counter
from typing import Any

from msgspec import Struct

from runback.core.log.vocabulary import StepStatus
from runback.interop.trajectories.validation import error_location, validated

STATUSES: dict[str, StepStatus] = {"failed": "error", "declined": "denied"}

_MAX_NAMED = 10


class Counts(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None


class RolloutLine(Struct):
    type: str
    payload: Any = None
    timestamp: str | None = None
    ordinal: int | None = None

    @property
    def fields(self) -> dict[str, Any]:
        """The payload as an object. A line of an unknown type may have any other payload."""
        with error_location("In `payload`"):
            return validated(self.payload, dict[str, Any])


def warnings_of(unread: Counter[str]) -> list[str]:
    """Names the types of line that were not read. New versions of Codex keep adding types."""
    if not unread:
        return []
    names = [f"{kind[:60]!r} ({count:,})" for kind, count in unread.most_common(_MAX_NAMED)]
    if len(unread) > _MAX_NAMED:
        names.append("...")
    return [f"Lines of these types are not read, and are left out: {', '.join(names)}."]
