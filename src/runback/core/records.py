"""The public `Run` and `Step`. Content is read from the store when it is first asked for."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, cast

from runback.core.errors import Error
from runback.core.log import ledger
from runback.core.log.entries import StepRecord, to_datetime
from runback.core.log.timeline import ancestors
from runback.core.values.hashing import UNCAPTURED, Ref

if TYPE_CHECKING:
    from runback.core.log.checkpoints import Checkpoint
    from runback.core.log.diagnostics import Gap
    from runback.core.log.recording import Recording
    from runback.core.log.rollbacks import Rollback
    from runback.core.policy import approvals

PARTLY_ROLLED_BACK = "partly_rolled_back"
ASKED = "asked"
"""The listed status of a run that finished with a question for a person still open."""
STATUSES = (
    "running",
    "ok",
    ASKED,
    "failed",
    "waiting",
    "paused",
    "interrupted",
    "stopped",
    "rolled_back",
    PARTLY_ROLLED_BACK,
)


@dataclass(frozen=True)
class Step:
    """One recorded call: of a model, a tool, a service or a person.

    Attributes:
        run: The id of the run.
        number: The step's place in the run, from 1.
        kind: What was called, such as `model`, `tool` or `http`.
        name: The name of the function, tool or API.
        status: How the call ended, such as `ok` or `error`. It is `unknown` if it was interrupted.
        origin: Where the result came from, such as `live`, `recorded` or `simulated`.
        effect: True if the call may change something outside the agent.
        parent: The number of the step inside which this step ran.
        version: The version that the tool declares.
        retry_of: The number of the failed step that this step repeats.
        undone_by: The number of the step that undid this effect.
        epoch: How many rollbacks came before the step.
        is_lapsed: True if the step was rolled back or run again, so that a resume ignores it.
        started, ended: When the call began and ended.
        input_hash, output_hash: Hashes of the input and the output.
        facts: Metadata, such as a model's name and its token counts.
    """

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
    is_lapsed: bool
    started: dt.datetime = field(repr=False)
    ended: dt.datetime | None = field(repr=False)
    input_hash: str | None = field(repr=False)
    output_hash: str | None = field(repr=False)
    facts: Mapping[str, Any] = field(repr=False, hash=False)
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
            started=to_datetime(record.started),
            ended=None if record.ended is None else to_datetime(record.ended),
            input_hash=record.input.hash,
            output_hash=record.output.hash if record.output else None,
            facts=MappingProxyType(cast("dict[str, Any]", record.facts)),
            _record=record,
            _recording=recording,
        )

    @property
    def input(self) -> Any:
        """The arguments or the request, or None if they are not available."""
        return _inspect(self._recording, self._record.input)

    @property
    def output(self) -> Any:
        """The result, or None if it is not available."""
        return _inspect(self._recording, self._record.output)

    @property
    def availability(self) -> dict[str, str]:
        """Whether the `input` and the `output` can be read.

        Each is `present`, `redacted`, `expired`, `not_captured` or `capture_failed`.
        """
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
        """What was not captured in this step."""
        from runback.core.log.gaps import gaps_of

        return tuple(gaps_of(self._record))

    @property
    def identity(self) -> str | None:
        """The user or role on whose behalf the agent acted, if one was given."""
        return self._recording.opening.identity

    @property
    def policy(self) -> str | None:
        """The version of the policy that applied to the step, or None if there was no policy."""
        approval = self.approval
        if approval and self.decision not in ("denied", "fallback"):
            return approval.policy
        return self._recording.settings_at(self._record.started).policy_version

    @property
    def decision(self) -> str:
        """What was decided about the call, or `undecided` while it waits.

        The policy decides `allowed`, `denied` or `fallback`. A person decides `approved`,
        `rejected` or `answered`.
        """
        from runback.core.policy import approvals

        return approvals.decision_of(self._record)

    @property
    def approval(self) -> approvals.Approval | None:
        """Who was asked about the call, and when, or None if nobody was."""
        from runback.core.policy import approvals

        return approvals.approval_of(self._record)


@dataclass(frozen=True)
class Run:
    """One execution of an agent.

    Attributes:
        id: The run's id.
        name: The agent's name: its script, module or function.
        status: `running`, `ok`, `asked`, `failed`, `waiting`, `paused`, `interrupted`, `stopped`,
            `rolled_back` or `partly_rolled_back`. An agent that `asked` has finished, with its
            graph interrupted for a person.
        started, ended: When the run began and ended.
        tags: The names and values that the run was tagged with.
        parent: The id of the run that this run was forked from.
        step_count: The number of steps, once the run has ended.
        kept: `content`, or what retention has left: `hashes`, `metadata` or `erased`.
        is_pinned: True if the run is protected from being pruned or erased.
        home: If this is a copy, the store in which the run can be resumed.
    """

    id: str
    name: str
    status: str
    started: dt.datetime
    ended: dt.datetime | None
    tags: Mapping[str, str] = field(hash=False)
    parent: str | None
    step_count: int | None
    kept: str
    is_pinned: bool
    home: str | None
    _load: Callable[[], Recording] = field(repr=False, compare=False)
    _is_import: bool = field(default=False, repr=False, compare=False)

    @property
    def _has_crashed(self) -> bool:
        """An imported trace that only breaks off is no evidence of a crash."""
        return self.status == "failed" or (self.status == "interrupted" and not self._is_import)

    @cached_property
    def _recording(self) -> Recording:
        return self._load()

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """Every step in order, including those that were rolled back."""
        recording = self._recording
        steps = recording.every_step
        undone = ledger.undone_by(steps)
        return tuple(Step._of(step, recording, undone.get(step.number)) for step in steps)

    @cached_property
    def checkpoints(self) -> tuple[Checkpoint, ...]:
        """The checkpoints that the run can be rolled back to."""
        from runback.core.log.checkpoints import checkpoints

        return tuple(checkpoints(self._recording))

    @property
    def identity(self) -> str | None:
        """The user or role on whose behalf the agent acted, if one was given."""
        return self._recording.opening.identity

    @property
    def input(self) -> Any:
        """The arguments of an `@agent` call."""
        return _inspect(self._recording, self._recording.opening.input)

    @property
    def outcome(self) -> dict[str, Any]:
        """How the agent ended. It is empty until then.

        The keys are `exit_code` or `value`, `stdout`, and where they apply, `error` or `stopped`.
        """
        closing = self._recording.closing
        return dict(_inspect(self._recording, closing.outcome) or {}) if closing else {}

    @cached_property
    def rollback(self) -> Rollback | None:
        """The report of the last finished rollback, with what people have decided since."""
        from runback.core.log.leftovers import latest_report

        return latest_report(self._recording)

    @property
    def conditions(self) -> dict[str, Any]:
        """The code, packages and environment with which the run began."""
        return dict(_inspect(self._recording, self._recording.opening.conditions))

    @property
    def gaps(self) -> tuple[Gap, ...]:
        """What was not captured: in the steps, and outside them."""
        return (*(gap for step in self.steps for gap in step.gaps), *self._recording.gaps)

    def step(self, step: int | str) -> Step:
        """Finds a step.

        Args:
            step: A number, a name (`refund`, `refund#2`) or a kind (`model#3`).

        Returns:
            The step.

        Raises:
            Error: The run has no such step.
        """
        return self._find(step, self.steps)

    def _step_on_path(self, step: int | str) -> Step:
        """Finds a step to fork at or roll back to, which must not have been rolled back."""
        current = {record.number for record in self._recording.records}
        if str(step).strip().isdecimal():
            found = self.step(step)
            if found.number not in current:
                raise Error(
                    f"Step {found.number} cannot be used, because {_why_not_current(found)}.",
                    f"Choose another: runback show {self.id}",
                )
        return self._find(step, [each for each in self.steps if each.number in current])

    def _find(self, step: int | str, steps: Sequence[Step]) -> Step:
        import difflib

        text = str(step).strip()
        name, _, occurrence = text.rpartition("#")
        if not (name and occurrence.isdecimal()):
            name, occurrence = text, "1"
        named = [step for step in steps if step.name == name and step.kind != "undo"]
        # A permission step has the name of the tool that it asks about. The call itself wins.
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


def _why_not_current(step: Step) -> str:
    enclosing = ancestors(step._recording.timeline.steps, step._record)
    if any(each.kind == "undo" for each in (step._record, *enclosing)):
        return "it is part of a rollback"
    if step._record.is_void:
        return "it was run again after a resume"
    return "it was rolled back"


def _inspect(recording: Recording, ref: Ref | None) -> Any:
    from runback.core.codec import decode_leniently

    return decode_leniently(recording.read(ref)) if ref and recording.has(ref) else None
