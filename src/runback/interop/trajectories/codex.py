"""What the two formats of Codex have in common."""

from __future__ import annotations

from collections import Counter

from msgspec import Struct

STATUSES = {"failed": "error", "declined": "denied"}

_MAX_NAMED = 10


class Counts(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None


def warnings_of(unread: Counter[str]) -> list[str]:
    """Codex gains types of line from one version to the next."""
    named = [f"{kind[:60]!r} ({count:,})" for kind, count in unread.most_common(_MAX_NAMED)]
    listed = ", ".join([*named, *["..."] * (len(unread) > _MAX_NAMED)])
    return [f"Lines of these types are not read, and are left out: {listed}."] if unread else []
