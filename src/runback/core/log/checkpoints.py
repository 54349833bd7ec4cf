"""Checkpoints: when the rules call for one, what each notes, and which to start from.

The agent's own checkpoint is a step. One that a rule takes is a mark on the step that it precedes,
so that a change of rules renumbers nothing and cannot make a replay drift.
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
    def __init__(self, rules: CheckpointRules, started: int) -> None:
        self._rules = rules
        self._since, self._steps = started, 0
        self._slow: set[str] = set()

    def due(self, request: StepRequest, now: int) -> str | None:
        """The name of the checkpoint to take before this step, if any."""
        rules = self._rules
        is_due = (
            (rules.before_effects and request.effect)
            or request.name in self._slow
            or not {request.name, request.kind}.isdisjoint(rules.before)
            or (rules.every_steps is not None and self._steps >= rules.every_steps)
            or (rules.every_seconds is not None and now - self._since >= rules.every_seconds * 1e6)
        )
        if is_due or request.kind == "checkpoint":
            self._since, self._steps = now, 0
        self._steps += 1
        return f"before-{request.name}" if is_due and request.kind != "checkpoint" else None

    def ended(self, name: str, elapsed: int) -> None:
        if (limit := self._rules.slower_than) is not None:
            (self._slow.add if elapsed > limit * 1e6 else self._slow.discard)(name)


class Checkpoint(msgspec.Struct, frozen=True):
    """A position with a name, and how things stood there."""

    name: str
    step: int
    by: str
    """`agent` or `rule`."""
    has_state: bool
    snapshot: str | None
    effects: tuple[int, ...]
    """The effects committed by then, and not undone."""
    pending: tuple[int, ...]
    policy: str | None
    usage: dict[str, Any]


def name_of(step: StepRecord) -> str | None:
    return step.name if step.kind == "checkpoint" else step.checkpoint


def position_of(step: StepRecord) -> int:
    """Going back to a checkpoint keeps it. Going back to another step is to just before it."""
    return step.number + (step.kind == "checkpoint")


def checkpoints(recording: Recording) -> Iterator[Checkpoint]:
    steps = recording.every_step
    undone = ledger.undone_by(steps)
    for step in steps:
        if name := name_of(step):
            earlier = [other for other in steps if other.started < step.started]
            over = [other for other in earlier if (other.ended or step.started) < step.started]
            epoch = recording.timeline.epoch
            pending = {s.number for s in earlier if epoch(s.number) == epoch(step.number)}
            policy = recording.policy_at(step.started)
            yield Checkpoint(
                name=name,
                step=step.number,
                by="agent" if step.kind == "checkpoint" else "rule",
                has_state="has_state" in step.facts,
                snapshot=snapshot_id(step.files[0]) if step.files else None,
                effects=tuple(
                    other.number
                    for other in filter(ledger.may_have_acted, over)
                    if other.status == "ok" and undone.get(other.number, step.number) >= step.number
                ),
                pending=tuple(sorted(pending - {other.number for other in over})),
                policy=policy.hash if policy else None,
                usage=usage_of(over),
            )


def snapshot_id(digest: bytes) -> str:
    return digest[1:7].hex()
