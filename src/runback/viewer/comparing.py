"""Two runs side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from runback.core.log.recording import Recording
from runback.core.records import Run, Step
from runback.core.replay.divergence import original_world
from runback.experiments.diff import comparison
from runback.experiments.diff.steps import Diff, Row
from runback.experiments.fork import Contrast, contrasts
from runback.query import formatting
from runback.query.overview import changes_of
from runback.store import Store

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
    """If the right run is a fork of the left: what was held, changed and withheld."""
    contrasts: list[tuple[str, str, str, str]]
    """Each with its title, `changed`, `unchanged` or `unknown`, and both sides in words."""


def compare(left: Run, right: Run, store: Store) -> Comparison:
    one, other = left._recording, right._recording
    diff, branch = comparison.diff(one, other, store), other.opening.branch
    branch = branch if branch and branch.run == left.id else None
    alike = "same", "unknown"
    parting = next((row.left or row.right for row in diff.rows if row.state not in alike), None)
    at = branch.at if branch else parting
    found = contrasts(one, other, at or 1)
    worded = [
        (title, _verdict(one, other, contrast), phrase(contrast.before), phrase(contrast.after))
        for name, (title, phrase) in _CONTRASTS.items()
        if (contrast := found[name]).before or contrast.after
        if at or name != "next_decision"
    ]
    steps = {s.number: s for s in left.steps}, {s.number: s for s in right.steps}
    fork = _fork(left, right, branch.at) if branch else None
    return Comparison(left, right, diff, steps, fork, worded)


def _verdict(one: Recording, other: Recording, contrast: Contrast) -> str:
    """Content that is gone looks the same as any other that is gone, and unlike all that is not."""
    if one.pruning or other.pruning:
        return "unknown"
    if contrast.changed:
        return "changed"
    return "unchanged" if contrast.is_compared else "unknown"


def _fork(parent: Run, child: Run, at: int) -> dict[str, Any]:
    recording = child._recording
    files = comparison.changed_files(parent._recording, recording)
    own = [step for step in child.steps if step.number >= at]
    changes = changes_of(recording)
    is_code_a_change = formatting.change({"change": "code", "to": None}) in changes
    return {
        "at": at,
        "shared": len(child.steps) - len(own),
        "served": sum(step.origin == "recorded" for step in own),
        "is_code_held": None if files is None else not files,
        "changes": [*changes, *([f"the code: {', '.join(files)}"] if files else [])],
        "is_confounded": len(changes) + bool(files and not is_code_a_change) > 1,
        "withheld": [step for step in own if step.status == "withheld"],
        "stale": original_world(recording),
    }


def lines_of(diff: Diff, *, folded: bool) -> Iterator[list[Row]]:
    """A line is one pair of steps, or several in a row that are the same."""
    for is_same, group in groupby(diff.rows, lambda row: row.state == "same"):
        rows = list(group)
        yield from [rows] if is_same and folded else ([row] for row in rows)
