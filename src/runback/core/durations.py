"""Parses spans of time as people write them: `90s`, `30m`, `12h`, `7d`, `2w`, `1y`."""

from __future__ import annotations

import re

HINT = "Write it like 90s, 30m, 12h, 7d, 2w or 1y."

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800, "y": 31_536_000}
_MAX_SECONDS = 1000 * _SECONDS_PER_UNIT["y"]


def microseconds(span: str | float) -> int | None:
    """Returns the span's length, or None if it is invalid. A number without a unit is seconds."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdwy]?)", str(span).strip().lower())
    if match is None:
        return None
    seconds = float(match[1]) * _SECONDS_PER_UNIT[match[2] or "s"]
    return round(seconds * 1e6) if seconds <= _MAX_SECONDS else None


def period(span: str | float) -> float | None:
    """Like `microseconds`, but also accepts `forever`, which is infinite."""
    if str(span).strip().lower() == "forever":
        return float("inf")
    return microseconds(span)
