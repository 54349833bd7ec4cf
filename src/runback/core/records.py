"""Runs and steps as users see them. Content is read from the store when it is first asked for."""

from __future__ import annotations

import datetime as dt
import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any

from runback.core.codec import decode_leniently
from runback.core.errors import Error
from runback.core.log import ledger
from runback.core.log.checkpoints import Checkpoint, checkpoints
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord, moment
from runback.core.log.leftovers import latest_report
from runback.core.log.recording import Recording
from runback.core.log.rollbacks import Rollback
from runback.core.policy import approvals
from runback.core.replay.modes.base import gaps_of
from runback.core.values.hashing import UNCAPTURED, Ref

PARTLY_ROLLED_BACK = "partly_rolled_back"
STATUSES = (
    *("running", "ok", "failed", "waiting"),
    *("paused", "interrupted", "stopped", "rolled_back", PARTLY_ROLLED_BACK),
)


@dataclass(frozen=True)
class Step:
    """One crossing of the agent's boundary."""

    run: str
    number: int
    kind: str
    name: str
    status: str
    origin: str
    effect: bool
    parent: int | None
    version: str | None
    retry_of: int | None
    undone_by: int | None
    epoch: int
    """How many rollbacks lie before it."""
    is_lapsed: bool
    """Whether it was rolled back or done over, so that a resumed agent will not meet it again."""
    started: dt.datetime = field(repr=False)
    ended: dt.datetime | None = field(repr=False)
    input_hash: str | None = field(repr=False)
    output_hash: str | None = field(repr=False)
    facts: Mapping[str, Any] = field(repr=False, hash=False)
    """What the recorder noted beside the content: a model's name and token counts, say."""
    _record: StepRecord = field(repr=False, compare=False)
    _recording: Recording = field(repr=False, compare=False)

    @classmethod
    def _of(cls, record: StepRecord, recording: Recording, undone_by: int | None) -> Step:
        branch = recording.opening.branch
        shared = branch is not None and record.started < recording.opening.started
        return cls(
            run=recording.id,
            number=record.number,
            kind=record.kind,
            name=record.name,
            status=record.status,
            origin="recorded" if shared and record.origin == "live" else record.origin,
            effect=record.effect,
            parent=record.parent or None,
            version=record.version,
            retry_of=record.retry_of,
            undone_by=undone_by,
            epoch=recording.timeline.epoch(record.number),
            is_lapsed=recording.timeline.is_lapsed(record.number),
            started=moment(record.started),
            ended=None if record.ended is None else moment(record.ended),
            input_hash=record.input.hash,
            output_hash=record.output.hash if record.output else None,
            facts=MappingProxyType(record.facts),
            _record=record,
            _recording=recording,
        )

    @property
    def input(self) -> Any:
        return _inspect(self._recording, self._record.input)

    @property
    def output(self) -> Any:
        return _inspect(self._recording, self._record.output)

    @property
    def availability(self) -> dict[str, str]:
        """For `input` and `output`: `present`, `redacted`, `expired`, `not_captured` or
        `capture_failed`. One that has expired or was not captured reads as None."""
        refs = {"input": self._record.input, "output": self._record.output or UNCAPTURED}
        return {part: self._recording.availability(ref) for part, ref in refs.items()}

    @property
    def schema(self) -> Any:
        """How a framework's tool was described to the model."""
        return _inspect(self._recording, self._record.schema)

    @property
    def error(self) -> Any:
        """The exception that the step raised, if any."""
        return _inspect(self._recording, self._record.error)

    @property
    def gaps(self) -> tuple[Gap, ...]:
        return tuple(gaps_of(self._record))

    @property
    def identity(self) -> str | None:
        return self._recording.opening.identity

    @property
    def policy(self) -> str | None:
        """The version of the policy that it was taken under. None if there was none."""
        approval = self.approval
        if approval and self.decision not in ("denied", "fallback"):
            return approval.policy
        return self._recording.settings_at(self._record.started).policy_version

    @property
    def decision(self) -> str:
        """`allowed`, `denied` or `fallback` by the policy; `approved`, `rejected` or `answered` by
        a person; or `undecided`."""
        return approvals.decision_of(self._record)

    @property
    def approval(self) -> approvals.Approval | None:
        return approvals.approval_of(self._record)


@dataclass(frozen=True)
class Run:
    """One execution of an agent."""

    id: str
    name: str
    status: str
    started: dt.datetime
    ended: dt.datetime | None
    tags: Mapping[str, str] = field(hash=False)
    parent: str | None
    """The run that this one was forked from."""
    step_count: int | None
    """Known once the run has closed."""
    kept: str
    """`content`, or what retention has left: `hashes`, `metadata`, or `erased`."""
    is_pinned: bool
    home: str | None
    """The store in which it goes on, if this is a copy."""
    _load: Callable[[], Recording] = field(repr=False, compare=False)

    @cached_property
    def _recording(self) -> Recording:
        return self._load()

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        recording = self._recording
        undone = ledger.undone_by(steps := recording.every_step)
        return tuple(Step._of(step, recording, undone.get(step.number)) for step in steps)

    @cached_property
    def checkpoints(self) -> tuple[Checkpoint, ...]:
        return tuple(checkpoints(self._recording))

    @property
    def identity(self) -> str | None:
        return self._recording.opening.identity

    @property
    def input(self) -> Any:
        """The arguments of an `@agent` call."""
        return _inspect(self._recording, self._recording.opening.input)

    @property
    def outcome(self) -> dict[str, Any]:
        """`exit_code` or `value`, `stdout`, and `error` or `stopped` if so. Empty while open."""
        closing = self._recording.closing
        return dict(_inspect(self._recording, closing.outcome) or {}) if closing else {}

    @cached_property
    def rollback(self) -> Rollback | None:
        """The report of its last finished rollback, with what people have decided since."""
        return latest_report(self._recording)

    @property
    def conditions(self) -> dict[str, Any]:
        return dict(_inspect(self._recording, self._recording.opening.conditions))

    @property
    def gaps(self) -> tuple[Gap, ...]:
        """What was not captured: in the steps, and outside them."""
        return (*(gap for step in self.steps for gap in step.gaps), *self._recording.gaps)

    def step(self, step: int | str) -> Step:
        """A step by its number, its name (`refund`, `refund#2`) or its kind (`model#3`)."""
        return self._find(step, self.steps)

    def _step_on_path(self, step: int | str) -> Step:
        """For going to a step: those that an earlier epoch left behind do not count."""
        path = {record.number for record in self._recording.records}
        if str(step).strip().isdecimal() and (found := self.step(step)).number not in path:
            raise Error(
                f"Step {found.number} is off the run's path: it is part of a rollback, was taken "
                "back by one, or was done over.",
                f"Choose another: runback show {self.id}",
            )
        return self._find(step, [each for each in self.steps if each.number in path])

    def _find(self, step: int | str, steps: Sequence[Step]) -> Step:
        text = str(step).strip()
        name, _, occurrence = text.rpartition("#")
        if not (name and occurrence.isdecimal()):
            name, occurrence = text, "1"
        named = [step for step in steps if step.name == name and step.kind != "undo"]
        # A step that only held the model's answer has the name of the tool that it asked about.
        calls = [step for step in named if step.kind != "permission"]
        found = (
            [step for step in steps if str(step.number) == text]
            or calls
            or named
            or [step for step in steps if step._record.checkpoint == name]
            or [step for step in steps if name.lower() in (step.name.lower(), step.kind)]
        )
        if len(occurrence) < 20 and 0 < int(occurrence) <= len(found):
            return found[int(occurrence) - 1]
        names = {step.name for step in self.steps}
        if found:
            detail = f" It has {len(found)} of that name."
        elif close := difflib.get_close_matches(name, names, n=1):
            detail = f" Did you mean {close[0]}?"
        else:
            detail = f" Its last step is {max((each.number for each in steps), default=0)}."
        raise Error(
            f"Run {self.id} has no step {text!r}.{detail}",
            f"List its steps with: runback show {self.id}",
        )


def _inspect(recording: Recording, ref: Ref | None) -> Any:
    return decode_leniently(recording.read(ref)) if ref and recording.has(ref) else None
