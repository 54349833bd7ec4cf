"""What the two formats of Codex have in common."""

from __future__ import annotations

from collections import Counter

from msgspec import Struct

from runback.core.log.vocabulary import StepStatus

STATUSES: dict[str, StepStatus] = {"failed": "error", "declined": "denied"}

_MAX_NAMED = 10


class Counts(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None


def warnings_of(unread: Counter[str]) -> list[str]:
    """Names the types of line that were not read. New versions of Codex keep adding types."""
    if not unread:
        return []
    names = [f"{kind[:60]!r} ({count:,})" for kind, count in unread.most_common(_MAX_NAMED)]
    if len(unread) > _MAX_NAMED:
        names.append("...")
    return [f"Lines of these types are not read, and are left out: {', '.join(names)}."]
