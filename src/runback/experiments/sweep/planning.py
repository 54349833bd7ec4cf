"""Says which faults fit which steps of a recording, and where the fork for each has to begin."""

from __future__ import annotations

from collections import defaultdict

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log import found_tools
from runback.core.log.entries import StepRecord
from runback.core.log.gaps import can_replay
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.replay.changes import Change
from runback.core.replay.faults import kinds
from runback.core.replay.faults.kinds import Fault, FaultKind
from runback.experiments.sweep.effects import acting_steps

_CALL_KINDS = ("tool", "model", "http", "service", "retrieval", "process")
_TRANSPORTS = ("http", "model")


def require_sweepable(recording: Recording) -> None:
    """Raises an error unless the run has code that can meet a fault, with nothing real at stake."""
    recording.require_content()
    run = recording.id
    if recording.launch.imported:
        raise Error(
            f"Run {run} comes from an imported trace, which has no code to give a fault to.",
            "Record the agent with: runback record -- python agent.py",
        )
    if recording.launch.is_proxied:
        raise Error(
            f"Run {run} was recorded through the proxy, so each fork would run its tools for real.",
            "Faults can be given only to an agent that was recorded in Python.",
        )
    if recording.parent and any("stands_for" in step.facts for step in recording.records):
        raise Error(f"Run {run} has a fault already.", f"Use its parent, {recording.parent.id}.")


class FaultPlanner:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.effects = tuple(step.number for step in acting_steps(recording))
        self._inside: dict[int, list[StepRecord]] = defaultdict(list)
        self._siblings: dict[int, list[StepRecord]] = defaultdict(list)
        for step in recording.records:
            self._siblings[step.parent].append(step)
            for outer in self._around(step):
                self._inside[outer.number].append(step)

    def faults_at(self, step: StepRecord) -> list[Fault]:
        """Returns the faults that fit the step itself."""
        return [self._fault(kind, step) for kind in kinds.KINDS if self._fits(kind, step)]

    def with_inner_steps(self, step: StepRecord) -> list[StepRecord]:
        return [step, *self._inside[step.number]]

    def acts(self, step: StepRecord) -> bool:
        return any(each.number in self.effects for each in self.with_inner_steps(step))

    def aim(self, fault: Fault, step: StepRecord) -> Fault:
        """Gives the fault to the step, or else to the step inside it that does its work."""
        candidates = self.with_inner_steps(step)
        candidates.sort(key=lambda each: each is not step and each.number not in self.effects)
        for each in candidates:
            if self._fits(fault.kind, each):
                aimed = self._fault(fault.kind, each)
                return replace(aimed, persists=fault.persists, asks_model=fault.asks_model)
        fitting = {each.kind for inner in candidates for each in self.faults_at(inner)}
        hint = f"Choose another step from: runback show {self.recording.id}"
        if fitting:
            hint = f"These do: {', '.join(kind for kind in kinds.KINDS if kind in fitting)}."
        raise Error(f"The fault {fault.kind} does not fit step {step.number} ({step.name}).", hint)

    def change_for(self, fault: Fault, *, from_start: bool = False) -> Change:
        """The fork begins at the outermost tool around the step, whose code has to run again.

        With `from_start`, it allows for an agent that no longer repeats its recording exactly.
        """
        if from_start:
            return Change(at=self.recording.records[0].number, fault=fault)
        step = self.recording.timeline.steps[fault.step]
        tools = [outer for outer in self._around(step) if outer.kind != "agent" or outer.effect]
        at = min([step.number, *(tool.number for tool in tools), *fault.finishing_order])
        return Change(at=at, fault=fault)

    def control(self) -> Change:
        """Returns the change for a fork in which no step gets a fault."""
        fault = Fault("error", effects=self.effects, asks_model=False)
        return self.change_for(fault, from_start=True)

    def _fault(self, kind: FaultKind, step: StepRecord) -> Fault:
        order: list[int] = []
        if kind == "reorder":
            order = [each.number for each in (*self._finishing_later(step), step)]
        return Fault(kind, step=step.number, effects=self.effects, finishing_order=tuple(order))

    def _fits(self, kind: FaultKind, step: StepRecord) -> bool:
        if not self._is_call(step):
            return False
        if kind == "reorder":
            return bool(self._finishing_later(step))
        if kind in kinds.DEATHS:
            # A resume treats a tool and the requests inside it as one call.
            return all(outer.kind == "agent" for outer in self._around(step))
        if step.status != "ok":
            return False
        if "http_status" in step.facts:
            return kind not in ("denied", "lost_answer") or step.number in self.effects
        if kind == "denied":
            return step.kind == "tool" and self.acts(step)
        if self._works_by_inner_steps(step):
            return False
        if step.kind == "process":
            return kind == "error" and "returncode" in self.recording.tree(step.output)
        if kind == "cut_off" and "generator" in step.facts:
            return True
        if kind in kinds.DAMAGED_ANSWERS:
            result = self.recording.tree_or_none(step.output)
            return step.kind != "service" and kinds.damaged_result(kind, result) is not None
        return kind in ("error", "timeout") or (kind == "lost_answer" and self.acts(step))

    def _is_call(self, step: StepRecord) -> bool:
        if step.kind not in _CALL_KINDS or found_tools.is_inferred(step) or not can_replay(step):
            return False
        if step.kind == "process" and step.parent:
            return False
        return all(outer.kind not in ("undo", "memory") for outer in self._around(step))

    def _works_by_inner_steps(self, step: StepRecord) -> bool:
        """Such a tool fails only when a step inside it does, and then with that step's error."""
        if step.number in self.effects:
            return False
        inside = self._inside[step.number]
        return any(inner.kind in _TRANSPORTS or inner.number in self.effects for inner in inside)

    def _finishing_later(self, step: StepRecord) -> list[StepRecord]:
        """Returns the calls of other tasks that were still running when this step finished."""
        ended = step.ended or 0
        running = [
            other
            for other in self._siblings[step.parent]
            if other.task != step.task and other.started < ended < (other.ended or 0)
        ]
        return sorted(filter(self._is_call, running), key=lambda other: other.ended or 0)

    def _around(self, step: StepRecord) -> list[StepRecord]:
        return list(ancestors(self.recording.timeline.steps, step))
