"""Notices that a fork got no answer from its model."""

from __future__ import annotations

from typing import Any

from runback.core.log.recording import Recording
from runback.core.log.usage import model_calls
from runback.query import formatting


def model_failure(run: Recording, at: int) -> dict[str, Any] | None:
    """Describes the last model call that was made for real from `at` on, if that failed."""
    made = [s for s in model_calls(run.records) if s.number >= at and s.origin == "live"]
    if not made or made[-1].status != "error":
        return None
    last = made[-1]
    if code := last.facts.get("model_error"):
        reason = str(code)
    elif status := last.facts.get("http_status"):
        reason = f"HTTP status {status}"
    else:
        reason = formatting.brief(run.tree_or_none(last.error))
    return {"step": last.number, "reason": reason}
