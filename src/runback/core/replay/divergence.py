"""Finds where a fork parted from its recording, and what it was still served after that.

A recorded result describes the world in which it was recorded. That is no longer the fork's world
once the fork has made an effect that the recording lacks, has left out one that the recording has,
or has other files in its workspace. The first two can be read from the two journals. The last is
noted by the fork as it runs.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Hashable

from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording

FILES_PARTED = "parted"
"""The topic of a fork's note that holds the first step at which its files differed."""

_NOT_OF_THE_WORLD = ("model", "checkpoint", "claim", "agent", "undo")
"""A model's answer follows from its request, which matched."""


def original_world(fork: Recording) -> list[int]:
    """The steps that were served after the fork had parted, without those inside them."""
    parent, branch = fork.parent, fork.opening.branch
    if not (parent and branch):
        return []
    own = [step for step in fork.records if step.number >= branch.at]
    recorded = [step for step in parent.records if step.number >= branch.at]
    parted = [*fork.noted(FILES_PARTED), *_where_effects_part(own, recorded)]
    if not parted:
        return []
    first = min(parted)
    served = {step.number for step in own if step.origin == "recorded"}
    return [
        step.number
        for step in own
        if step.number >= first
        and step.number in served
        and step.parent not in served
        and step.kind not in _NOT_OF_THE_WORLD
    ]


def _where_effects_part(own: list[StepRecord], recorded: list[StepRecord]) -> list[int]:
    """The fork's first step that is a new effect, or that the recording took only after an effect
    which the fork has not made. The list is empty if there is no such step."""
    twins: dict[Hashable, deque[StepRecord]] = defaultdict(deque)
    for step in recorded:
        twins[_identity(step)].append(step)
    finished = [step for step in recorded if _is_effect(step) and step.ended is not None]
    due = deque(sorted(finished, key=lambda step: step.ended or 0))
    made: Counter[Hashable] = Counter()
    for step in own:
        waiting = twins[_identity(step)]
        twin = waiting.popleft() if waiting else None
        if twin is None:
            if _is_effect(step) and step.origin != "recorded":
                return [step.number]
            continue
        while due and (due[0].ended or 0) < twin.started:
            effect = _identity(due.popleft())
            if not made[effect]:
                return [step.number]
            made[effect] -= 1
        made[_identity(step)] += 1
    return []


def _identity(step: StepRecord) -> Hashable:
    return step.kind, step.name, step.request.digest, step.output and step.output.digest


def _is_effect(step: StepRecord) -> bool:
    """A request or a process inside an effect has no key, and is only a part of that effect."""
    is_whole = "key" in step.facts or step.origin == "imported"
    return step.effect and is_whole and step.status not in ("denied", "withheld")
