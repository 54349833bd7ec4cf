"""What all modes share: numbering steps, applying the policy, and stopping the run."""

from __future__ import annotations

from runback.core.log.diagnostics import Gap, RunDiagnostics, StopReason
from runback.core.log.entries import StepRecord
from runback.core.log.facts import APPROVAL
from runback.core.log.request import StepRequest
from runback.core.policy import approvals
from runback.core.policy.rules import Policy, PolicyDecision
from runback.core.replay.decision import SOURCE_FOR_POLICY, STOP, Decision, Source, WaitFor


class Mode:
    is_live = True
    """True for the run itself, new or resumed. False for a replay or a fork of it."""
    is_sealed = False
    """Whether the run reaches no service but its model, even after it has left its recording."""
    around = 0
    """The parent of the next step, if the agent itself is not inside any step."""

    def __init__(self, run: str, steps: int = 0) -> None:
        """`steps` is the number of the run's last step so far."""
        self._run = run
        self._count = steps
        self.diagnostics = RunDiagnostics()
        self.policy = Policy()
        self.unresolved_effects: dict[str, list[int]] = {}
        """For each tool, its effects that a rollback could not undo. The tool's next calls might
        repeat them, and so need approval."""
        self.voided: list[StepRecord] = []
        """Recorded steps that are being run again. The runtime records them as void."""

    def decide(self, request: StepRequest) -> Decision:
        """Decides what happens to the step that the agent is about to take."""
        raise NotImplementedError

    @property
    def is_frozen(self) -> bool:
        """Whether live services are off limits at this point, even to code inside a step."""
        return False

    @property
    def allows_effects(self) -> bool:
        """Whether the agent may change real things at this point."""
        return True

    @property
    def latest(self) -> int:
        """The number of the latest step that has begun."""
        return self._count

    @property
    def met(self) -> int:
        """The latest step that the agent has reached. A resumed agent starts behind `latest`."""
        return self.latest

    def contains_writes(self) -> bool:
        """Whether the agent's writes to files go to a private copy at this point."""
        return not self.allows_effects

    def epoch(self, number: int | None = None) -> int:
        """Returns how many rollbacks lie before this step, or by default before the next step."""
        return 0

    def run_id(self, number: int | None = None) -> str:
        """Returns the run id that the agent sees at this step, or by default at the latest step."""
        return self._run

    def next_number(self) -> int:
        self._count += 1
        return self._count

    def decide_anew(self, request: StepRequest) -> Decision:
        """Decides about a request as a new step, whatever a recording holds."""
        return self._apply_policy(self.evaluate(request), request, self.next_number())

    def evaluate(self, request: StepRequest) -> PolicyDecision:
        """Returns the policy's decision, made stricter if the call may repeat an earlier effect."""
        ruling = self.policy.evaluate(request)
        unresolved = self.unresolved_effects.get(request.name)
        if not unresolved or ruling.refuses or not _may_repeat_an_effect(request):
            return ruling
        reason = f"may repeat step {unresolved[0]}, which could not be undone"
        if ruling.reason:
            reason = f"{ruling.reason}, and {reason}"
        return PolicyDecision(APPROVAL, reason)

    def use_approval(self, name: str) -> None:
        """Notes that a person approved a call of this tool, which clears one unresolved effect."""
        unresolved = self.unresolved_effects.get(name)
        if unresolved:
            del unresolved[0]

    def halt(self, message: str, reason: StopReason = StopReason.REQUESTED) -> Decision:
        """Stops the run. If it has already stopped, the first message and reason stay."""
        if not self.diagnostics.stopped:
            self.diagnostics.stopped = message
            self.diagnostics.stop_reason = reason
        return STOP

    def cannot_tell(self, gap: Gap) -> Decision:
        """Stops the run because the recording lacks something that it needs."""
        self.diagnostics.gaps.append(gap)
        return self.halt(str(gap), StopReason.GAP)

    def conclude(self) -> None:
        """Called once the agent has finished."""

    def _apply_policy(self, ruling: PolicyDecision, request: StepRequest, number: int) -> Decision:
        if not ruling.needs_a_person:
            source = SOURCE_FOR_POLICY[ruling.decision]
            return Decision(source, number, facts=approvals.facts_of(ruling))
        term = self.policy.term(request.name) if ruling.decision == APPROVAL else None
        facts = approvals.requested(ruling, self.policy.version, request.time, term)
        return Decision(Source.LIVE, number, wait=WaitFor.APPROVAL, facts=facts)


def _may_repeat_an_effect(request: StepRequest) -> bool:
    if request.is_past_permission or request.is_part or request.kind == "undo":
        return False
    return request.effect or request.is_permission
