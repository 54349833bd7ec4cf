"""Counts model calls and their tokens."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from runback.core.log.entries import StepRecord


def model_calls(steps: Iterable[StepRecord]) -> list[StepRecord]:
    """Returns the model steps, without those that only wrap another model step."""
    calls = [step for step in steps if step.kind == "model"]
    wrappers = {step.parent for step in calls}
    return [step for step in calls if step.number not in wrappers]


def usage_of(steps: Iterable[StepRecord]) -> dict[str, Any]:
    """Returns the token totals. A total is None, not 0, when no call gave a count."""
    usages = [step.facts.get("usage", {}) for step in model_calls(steps)]
    totals: dict[str, Any] = {"model_calls": len(usages)}
    for side in ("input_tokens", "output_tokens"):
        counts = [usage[side] for usage in usages if side in usage]
        totals[side] = sum(counts) if counts else None
    totals["calls_without_counts"] = sum("output_tokens" not in usage for usage in usages)
    return totals
