"""Checkpoints: when the rules call for one, and how things stood at each.

A checkpoint that the agent takes is a step. A checkpoint that a rule takes is only a name on the
following step, so that changing the rules renumbers nothing and cannot make a replay drift.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from runback.core.log import ledger
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest
from runback.core.log.usage import usage_of
from runback.core.settings import CheckpointRules


class Schedule:
    """Applies the checkpoint rules to a run's steps as they come."""

    def __init__(self, rules: CheckpointRules, started: int) -> None:
        self._rules = rules
        self._last_time = started
        self._steps_since = 0
        self._slow: set[str] = set()
        """The names whose latest call took longer than `slower_than`."""

    def due(self, request: StepRequest, now: int) -> str | None:
        """Counts a step, and returns the name of the checkpoint to take before it, if any."""
        rules = self._rules
        seconds = (now - self._last_time) / 1e6
        is_due = (
            (rules.before_effects and request.effect)
            or request.name in self._slow
            or request.name in rules.before
            or request.kind in rules.before
            or (rules.every_steps is not None and self._steps_since >= rules.every_steps)
            or (rules.every_seconds is not None and seconds >= rules.every_seconds)
        )
        is_checkpoint = request.kind == "checkpoint"
        if is_due or is_checkpoint:
            self._last_time = now
            self._steps_since = 0
        self._steps_since += 1
        return f"before-{request.name}" if is_due and not is_checkpoint else None

    def ended(self, name: str, elapsed: int) -> None:
        limit = self._rules.slower_than
        if limit is not None and elapsed > limit * 1e6:
            self._slow.add(name)
        else:
            self._slow.discard(name)


class Checkpoint(msgspec.Struct, frozen=True):
    """A position with a name, and how things stood there."""

    name: str
    step: int
    by: str
    """`agent` or `rule`."""
    has_state: bool
    snapshot: str | None
    effects: tuple[int, ...]
    """The effects that had finished by then, and had not been undone."""
    pending: tuple[int, ...]
    """The steps that were still running."""
    policy: str | None
    usage: dict[str, Any]


def name_of(step: StepRecord) -> str | None:
    return step.name if step.kind == "checkpoint" else step.checkpoint


def position_of(step: StepRecord) -> int:
    """Returns the first step that a rollback to this step removes. A checkpoint itself is kept."""
    return step.number + 1 if step.kind == "checkpoint" else step.number


def checkpoints(recording: Recording) -> Iterator[Checkpoint]:
    steps = recording.every_step
    undone = ledger.undone_by(steps)
    epoch = recording.timeline.epoch
    for step in steps:
        name = name_of(step)
        if not name:
            continue
        earlier = [other for other in steps if other.started < step.started]
        finished = [other for other in earlier if other.ended and other.ended < step.started]
        begun = {other.number for other in earlier if epoch(other.number) == epoch(step.number)}
        effects = [
            other.number
            for other in filter(ledger.may_have_acted, finished)
            if other.status == "ok" and undone.get(other.number, step.number) >= step.number
        ]
        policy = recording.policy_at(step.started)
        yield Checkpoint(
            name=name,
            step=step.number,
            by="agent" if step.kind == "checkpoint" else "rule",
            has_state="has_state" in step.facts,
            snapshot=snapshot_id(step.files[0]) if step.files else None,
            effects=tuple(effects),
            pending=tuple(sorted(begun - {other.number for other in finished})),
            policy=policy.hash if policy else None,
            usage=usage_of(finished),
        )


def snapshot_id(digest: bytes) -> str:
    return digest[1:7].hex()
