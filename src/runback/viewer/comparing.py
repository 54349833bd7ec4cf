"""Prepares the comparison of two runs for a page."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from runback.core.records import Run, Step
from runback.experiments.diff import comparison
from runback.experiments.diff.steps import Diff, Row
from runback.experiments.fork import Contrast, contrasts
from runback.experiments.model_failures import model_failure
from runback.providers.recorded import meaning_of
from runback.query import editing, formatting, status
from runback.query.overview import fork_changes, fork_point, stale_steps
from runback.store import Store
from runback.viewer import whole_values
from runback.viewer.edits import COHORT_CHANGES

_LONGEST = 20_000
_CONTRASTS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "next_decision": ("Next decision", formatting.decision),
    "effects": ("Effects", formatting.effects),
    "outcome": ("Outcome", formatting.outcome),
}


class Comparison(NamedTuple):
    left: Run
    right: Run
    diff: Diff
    steps: tuple[dict[int, Step], dict[int, Step]]
    fork: dict[str, Any] | None
    """What was held constant, changed and withheld, if the right run is a fork of the left."""
    contrasts: list[tuple[str, str, str, str]]
    """Each has a title, a verdict such as `changed` or `unknown`, and both sides."""
    model_failure: dict[str, Any] | None
    """The `step` and the `reason`, if the right run's last real model call failed."""


def compare(left: Run, right: Run, store: Store) -> Comparison:
    one, other = status.recording_of(left), status.recording_of(right)
    diff = comparison.diff(one, other, store)
    fork = None
    at = fork_point(right) if right.parent == left.id else None
    if at is None:
        differing = (row for row in diff.rows if row.state not in ("same", "unknown"))
        at = next((row.left or row.right for row in differing), None)
    else:
        fork = _fork(right, at, comparison.changed_files(one, other))
        fork["edited"] = _edited_result(left, right, at)
    failure = model_failure(other, at or 1)
    is_pruned = status.is_pruned(left) or status.is_pruned(right)
    found = contrasts(one, other, at or 1)
    lines = []
    for name, (title, phrase) in _CONTRASTS.items():
        contrast = found[name]
        if (contrast.before or contrast.after) and (at or name != "next_decision"):
            # Expired values are all equal to each other, which says nothing about the runs.
            verdict = "unknown" if is_pruned else _verdict(contrast)
            before, after = phrase(contrast.before), phrase(contrast.after)
            if name == "effects" and found["effect_differences"]:
                verdict = "changed" if contrast.changed else "other results or writes"
                sides = map(formatting.effect_difference, found["effect_differences"])
                before, after = ("; ".join(side) for side in zip(*sides, strict=True))
            elif name == "effects" and verdict == "unchanged":
                verdict = "same calls"
            elif name == "next_decision" and verdict == "changed":
                before, after = _in_full(contrast.before), _in_full(contrast.after)
            elif verdict == "unknown":
                after = "The model gave no answer." if failure else "Its content is not stored."
            lines.append((title, verdict, before, after))
    steps = {s.number: s for s in left.steps}, {s.number: s for s in right.steps}
    return Comparison(left, right, diff, steps, fork, lines, failure)


def _edited_result(parent: Run, child: Run, at: int) -> whole_values.Sides | None:
    """Returns the recorded result and the one that the fork was given instead, if it was."""
    parts = [part for part in editing.changes_of(child) if part["change"] == "result"]
    recording = status.recording_of(parent)
    step = recording.step(at)
    if not (parts and step and step.output and recording.has(step.output)):
        return None
    return whole_values.sides(meaning_of(recording, step), parts[0]["to"])


def _in_full(decision: Any) -> str:
    """Words a decision without shortening it, since the difference may lie far into it."""
    if not decision or "tool_calls" not in decision:
        return formatting.decision(decision)
    calls = [
        formatting.call(each["name"], each["arguments"], _LONGEST)
        for each in decision["tool_calls"]
    ]
    return ", ".join(calls) or f'"{decision["text"]}"'


def _verdict(contrast: Contrast) -> str:
    if contrast.changed:
        return "changed"
    return "unchanged" if contrast.is_compared else "unknown"


def _fork(child: Run, at: int, changed_files: Sequence[str] | None) -> dict[str, Any]:
    own = [step for step in child.steps if step.number >= at]
    changes = list(fork_changes(child))
    kinds = {part["change"] for part in editing.changes_of(child)}
    causes = len(changes)
    if changed_files:
        if formatting.change({"change": "code", "to": None}) not in changes:
            causes += 1
        changes.append(f"the code: {', '.join(changed_files)}")
    return {
        "at": at,
        "shared": len(child.steps) - len(own),
        "served": sum(step.origin == "recorded" for step in own),
        "is_code_held": None if changed_files is None else not changed_files,
        "changes": changes,
        "can_be_repeated": bool(kinds) and kinds <= set(COHORT_CHANGES),
        "is_confounded": causes > 1,
        "withheld": [step for step in own if step.status == "withheld"],
        "stale": stale_steps(child),
    }


def lines_of(diff: Diff, *, folded: bool) -> Iterator[list[Row]]:
    """Yields each pair of steps as a line. If `folded`, consecutive equal pairs share a line."""
    for is_same, group in groupby(diff.rows, lambda row: row.state == "same"):
        if is_same and folded:
            yield list(group)
        else:
            yield from ([row] for row in group)
