"""Runback's own clock, which is no part of a recording."""

from __future__ import annotations

import time


def now() -> int:
    """In microseconds. It goes past Runback's hook, but follows a test that moves the clock."""
    return getattr(time.time_ns, "__wrapped__", time.time_ns)() // 1000
