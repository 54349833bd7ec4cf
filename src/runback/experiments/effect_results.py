"""Compares what effects did, where a fork called them with the same arguments as the recording."""

from __future__ import annotations

from typing import Any

from runback.core.codec import Tree
from runback.core.compare.difference import first_difference
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.vocabulary import COMPLETED_STATUSES


def effect_differences(
    parent: Recording, child: Recording, before: list[Tree], after: list[Tree]
) -> tuple[dict[str, Any], ...]:
    """Lists the effects that ran contained, and had another result or other writes.

    `before` and `after` are the calls of each run, which must be the same.
    """
    differences = []
    for recorded_call, call in zip(before, after, strict=True):
        recorded = parent.timeline.steps[recorded_call["step"]]
        step = child.timeline.steps[call["step"]]
        is_comparable = _has_result(parent, recorded) and _has_result(child, step)
        if not (call["is_contained"] and step.origin == "live" and is_comparable):
            continue
        sides = {"before": _ending(parent, recorded), "after": _ending(child, step)}
        if _result_differs(sides) or _writes_differ(sides):
            differences.append({"step": step.number, "name": step.name, **sides})
    return tuple(differences)


def has_acted_differently(difference: dict[str, Any]) -> bool:
    """Whether both the result and the writes differ.

    Either one alone is weak evidence. A result may hold a fresh id or the time, and a contained
    tool may skip a write because it sees the file that the recorded run made.
    """
    return _result_differs(difference) and _writes_differ(difference)


def _has_result(run: Recording, step: StepRecord) -> bool:
    is_stored = all(run.has(ref) for ref in (step.output, step.error) if ref)
    return is_stored and step.status in COMPLETED_STATUSES


def _ending(run: Recording, step: StepRecord) -> dict[str, Tree]:
    """`writes` is None unless an unlabelled tool ran, since only its writes are noted."""
    is_watched = "unlabelled" in step.facts and step.origin == "live"
    return {
        "status": step.status,
        "result": run.tree_or_none(step.error if step.status == "error" else step.output),
        "writes": "writes" in step.facts if is_watched else None,
    }


def _result_differs(sides: dict[str, Any]) -> bool:
    before, after = ([sides[key]["status"], sides[key]["result"]] for key in ("before", "after"))
    return first_difference(before, after) is not None


def _writes_differ(sides: dict[str, Any]) -> bool:
    return {sides["before"]["writes"], sides["after"]["writes"]} == {True, False}
