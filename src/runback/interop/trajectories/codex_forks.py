"""Finds where the lines that a forked Codex session copied from its parent end.

Codex stamps the copies with the time of the fork, and most versions mark none of them. The id of a
turn is a version 7 UUID, though, which holds the time at which the turn first ran.
"""

from __future__ import annotations

import re
from typing import Any

from runback.interop.traces import microseconds
from runback.interop.trajectories.codex import RolloutLine
from runback.providers.loose import as_dict, as_str

_UUID_7 = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-7[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}", re.I)
_TURN_STARTS = ("task_started", "turn_started")
_COPYING_MICROSECONDS = 1_000_000


def count_copied(meta: dict[str, Any], lines: list[RolloutLine]) -> int | None:
    """Returns how many leading lines are copies, or None if the file does not show that.

    `lines` starts with the session's own `session_meta`.
    """
    first_own = meta.get("subagent_history_start_ordinal")
    if isinstance(first_own, int) and lines[-1].ordinal is not None:
        return sum((line.ordinal or 0) < first_own for line in lines)
    forked = _time_of_id(meta.get("id")) or microseconds(meta.get("timestamp"))
    turn_times = [_time_of_turn(line) for line in lines]
    if forked and any(turn_times):
        own = (index for index, time in enumerate(turn_times) if time and time >= forked)
        return next(own, len(lines))
    return _count_by_timestamps(lines)


def _time_of_id(value: object) -> int | None:
    match = _UUID_7.fullmatch(as_str(value))
    return int(match[1] + match[2], 16) * 1000 if match else None


def _time_of_turn(line: RolloutLine) -> int | None:
    payload = as_dict(line.payload)
    if line.type == "turn_context" or payload.get("type") in _TURN_STARTS:
        return _time_of_id(payload.get("turn_id"))
    return None


def _count_by_timestamps(lines: list[RolloutLine]) -> int | None:
    """Copying takes a moment, so the first answer that comes later is in the fork's first turn."""
    opened = microseconds(lines[0].timestamp)
    if opened is None:
        return None
    turn_start = 0
    has_answer = True
    for index, line in enumerate(lines):
        payload = as_dict(line.payload)
        kind = as_str(payload.get("type"))
        if kind in _TURN_STARTS or payload.get("role") == "user":
            if has_answer:
                turn_start = index
            has_answer = False
        elif payload.get("role") == "assistant" or kind.endswith("_call"):
            if (microseconds(line.timestamp) or 0) > opened + _COPYING_MICROSECONDS:
                return turn_start
            has_answer = True
    return None
