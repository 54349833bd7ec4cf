"""The one decision: given this history and this request, what happens?

| mode                      | the request matches        | no match: read | no match: effect     |
|---------------------------|----------------------------|----------------|----------------------|
| record                    |                            | run            | run                  |
| replay, and a fork before | serve                      | stop           | stop                 |
| a fork from its position  | serve, unless changed here | run            | simulate or withhold |
| resume                    | serve, if it finished      | run, once all of the history is met   |

A mode only decides and remembers. The runtime carries decisions out, and calls one at a time.
"""

from __future__ import annotations

from runback.core.log.diagnostics import Gap, RunDiagnostics
from runback.core.log.entries import StepRecord
from runback.core.log.facts import APPROVAL
from runback.core.log.request import StepRequest
from runback.core.policy import approvals
from runback.core.policy.rules import Policy, PolicyDecision
from runback.core.replay.decision import SOURCE_FOR_POLICY, STOP, Decision, Source, WaitFor


class Mode:
    """Recording, and what every other mode starts from."""

    is_frozen = False
    """Whether the outside world is out of bounds just now, even inside a step."""
    allows_effects = True
    is_live = True
    """Whether this is the run itself, and no replay or fork of it."""
    around = 0
    """The step that holds the next one, where the agent itself is inside none."""

    def __init__(self, run: str, steps: int = 0) -> None:
        self.diagnostics = RunDiagnostics()
        self._run = run
        self._count = steps
        self.unresolved_effects: dict[str, list[int]] = {}
        """For each tool, the effects that its next calls might repeat. Those need a person."""
        self.policy = Policy()
        self.voided: list[StepRecord] = []
        """Steps that are being done over, for the runtime to write down as void."""

    @property
    def latest(self) -> int:
        """The number of the latest step begun."""
        return self._count

    @property
    def met(self) -> int:
        """The latest step that the agent has come to, which in a history it may not have yet."""
        return self.latest

    def epoch(self, number: int | None = None) -> int:
        """How many rollbacks lie before this step; by default, before the next."""
        return 0

    def run_id(self, number: int | None = None) -> str:
        """The id under which the agent knows its run at this step; by default, the latest."""
        return self._run

    def decide(self, request: StepRequest) -> Decision:
        raise NotImplementedError

    def contains_writes(self) -> bool:
        return not self.allows_effects

    def decide_anew(self, request: StepRequest) -> Decision:
        """Decides about a request as a new step, whatever a recording holds."""
        return self._carry_out(self.evaluate(request), request, self.next_number())

    def use_approval(self, name: str) -> None:
        """It also answers for one effect in doubt."""
        del self.unresolved_effects.get(name, [])[:1]

    def evaluate(self, request: StepRequest) -> PolicyDecision:
        ruling, unresolved_effects = (
            self.policy.evaluate(request),
            self.unresolved_effects.get(request.name),
        )
        may_act = (request.effect or request.is_permission) and not request.is_past_permission
        may_repeat = may_act and not (request.is_part or request.kind == "undo")
        if unresolved_effects and may_repeat and not ruling.refuses:
            doubt = f"may repeat step {unresolved_effects[0]}, which could not be undone"
            return PolicyDecision(APPROVAL, ", and ".join(filter(None, (ruling.reason, doubt))))
        return ruling

    def _carry_out(self, ruling: PolicyDecision, request: StepRequest, number: int) -> Decision:
        if not ruling.needs_a_person:
            return Decision(
                SOURCE_FOR_POLICY[ruling.decision], number, facts=approvals.facts_of(ruling)
            )
        term = self.policy.term(request.name) if ruling.decision == APPROVAL else None
        facts = approvals.requested(ruling, self.policy.version, request.time, term)
        return Decision(Source.LIVE, number, wait=WaitFor.APPROVAL, facts=facts)

    def next_number(self) -> int:
        self._count += 1
        return self._count

    def halt(self, reason: str) -> Decision:
        self.diagnostics.stopped = self.diagnostics.stopped or reason
        return STOP

    def cannot_tell(self, gap: Gap) -> Decision:
        self.diagnostics.gaps.append(gap)
        return self.halt(str(gap))

    def conclude(self) -> None:
        """The agent has finished."""
