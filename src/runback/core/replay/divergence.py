"""Finds the steps that a fork replayed although their recorded results may no longer be true.

A recorded result describes the world as it was in the recording. The fork's world is different once
the fork has made an effect that the recording lacks, has left out a recorded effect, or has other
files in its workspace. The first two cases can be read from the two journals. The fork notes the
third as it runs.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Hashable

from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.vocabulary import INTERNAL_KINDS, REFUSED_STATUSES, StepKind

FILES_PARTED = "parted"
"""The topic of a fork's note that holds the first step at which its files differed."""

_SELF_CONTAINED_KINDS: tuple[StepKind, ...] = ("model", "agent", *INTERNAL_KINDS)
"""The result of such a step follows from its input, which matched."""


def original_world(fork: Recording) -> list[int]:
    """Returns the outermost steps that were replayed after the fork's world began to differ."""
    parent, branch = fork.parent, fork.opening.branch
    if not (parent and branch):
        return []
    own = [step for step in fork.records if step.number >= branch.at]
    recorded = [step for step in parent.records if step.number >= branch.at]
    differences = fork.noted(FILES_PARTED)
    other_effect = _first_with_other_effects(own, recorded)
    if other_effect is not None:
        differences.append(other_effect)
    if not differences:
        return []
    first = min(differences)
    replayed = {step.number for step in own if step.origin == "recorded"}
    return [
        step.number
        for step in own
        if step.number >= first
        and step.number in replayed
        and step.parent not in replayed
        and step.kind not in _SELF_CONTAINED_KINDS
    ]


def _first_with_other_effects(own: list[StepRecord], recorded: list[StepRecord]) -> int | None:
    """Returns the fork's first step that is a new effect, or that lacks an earlier effect.

    A step lacks an effect that came before it in the recording and that the fork has not made.
    """
    counterparts: dict[Hashable, deque[StepRecord]] = defaultdict(deque)
    for step in recorded:
        counterparts[_identity(step)].append(step)
    finished = [step for step in recorded if _is_effect(step) and step.ended is not None]
    due = deque(sorted(finished, key=lambda step: step.ended or 0))
    made: Counter[Hashable] = Counter()
    for step in own:
        equal = counterparts[_identity(step)]
        counterpart = equal.popleft() if equal else None
        if counterpart is None:
            if _is_effect(step) and step.origin != "recorded":
                return step.number
            continue
        while due and (due[0].ended or 0) < counterpart.started:
            effect = _identity(due.popleft())
            if not made[effect]:
                return step.number
            made[effect] -= 1
        made[_identity(step)] += 1
    return None


def _identity(step: StepRecord) -> Hashable:
    output = step.output.digest if step.output else None
    return step.kind, step.name, step.request.digest, output


def _is_effect(step: StepRecord) -> bool:
    """A request or a process inside an effect has no key, and is only a part of that effect."""
    is_whole = "key" in step.facts or step.origin == "imported"
    return step.effect and is_whole and step.status not in REFUSED_STATUSES
