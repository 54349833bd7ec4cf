"""The mode of a resumed run: finished steps are replayed, and the rest run.

The agent runs from the top. A step that was open when the run stopped is reopened under its old
number. If it is an effect, it may already have happened, so it runs again only when that is known
to be safe. A step whose error ended the run is retried as a new step, on the same condition.

A new step has to wait until the agent has repeated all of its recorded steps. Otherwise an agent
whose code has changed could perform an effect before its drift is noticed.
"""

from __future__ import annotations

from msgspec.structs import replace

from runback.core.codec import Tree
from runback.core.log import found_tools, ledger
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.log.facts import ALLOWED, APPROVAL, REFUSING_RULINGS, Facts
from runback.core.log.gaps import gaps_of
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest
from runback.core.log.timeline import ancestors, reopened
from runback.core.log.vocabulary import TRANSPORT_KINDS
from runback.core.policy import approvals
from runback.core.policy.rules import PolicyDecision
from runback.core.replay.decision import SOURCE_FOR_POLICY, Decision, Source, WaitFor
from runback.core.replay.modes.replay import ReplayMode
from runback.core.replay.resume_plan import open_steps, resume_plan_of
from runback.core.replay.unfinished import Unfinished
from runback.core.settings import Settings


class ResumeMode(ReplayMode):
    is_live = True
    is_frozen = False
    allows_effects = True

    def __init__(
        self, recording: Recording, settings: Settings, *, has_consent: bool = False
    ) -> None:
        self.has_consent = has_consent
        """Whether the user has agreed that code outside steps may act and read again."""
        self.resume_plan = resume_plan_of(recording)
        recording = recording.resumed(self.resume_plan.at, self.resume_plan.cleanup)
        self._open = open_steps(recording)
        self._fatal = self.resume_plan.fatal
        records = tuple(
            reopened(step) if step.number in self._open else step for step in recording.records
        )
        super().__init__(replace(recording, records=records), settings)
        self._count = max(recording.timeline.steps, default=0)
        self.unresolved_effects = ledger.unresolved_effects(recording.timeline)
        self._restarted: set[int] = set()
        """Steps whose function starts afresh, and so need not repeat the steps inside it."""
        self.unfinished = Unfinished(recording, self._fatal)
        self.writes_to_redo = list(filter(self.unfinished.can_redo, self.unfinished.lost_writes))
        self._with_lost_writes = {write.size for write in self.writes_to_redo}

    @property
    def met(self) -> int:
        return self._latest_matched if self.next_expected() else self._count

    def decide(self, request: StepRequest) -> Decision:
        step = self._find(request)
        if self._is_inside_finished_tool(request):
            # The tool runs again only to rebuild the agent's memory, so nothing in it may be live.
            if step is None:
                return self.drift(self.matcher.explain(request))
            return self._repeat(step, request)
        if step is None:
            if self._must_wait_for_history(request):
                return Decision(Source.NONE, wait=WaitFor.HISTORY)
            return self.decide_anew(request)
        if step.number in self._open:
            return self._reopen(step, request)
        if step.number in self._fatal:
            if self.enters(step, request) and not found_tools.has_finished(step):
                return self._reopen(step, request)
            if self._may_retry(step, request):
                return self._retry(step, request)
        if "native" in step.facts and self.enters(step, request):
            reason = f"{step.name} must run again, and uses a client that cannot be contained"
            return self.cannot_tell(Gap(step.number, None, reason, "memory"))
        return self._repeat(step, request)

    def check(self, step: StepRecord, got: dict[str, Tree]) -> None:
        if step.number not in self._fatal:
            super().check(step, got)

    def release(self, step: StepRecord) -> None:
        inside = self.matcher.descendants(step)
        unmatched = [inner for inner in inside if not self.matcher.is_matched(inner)]
        if step.number in self._restarted:
            self._drop(unmatched)
            self.voided += [inner for inner in unmatched if not inner.effect]
        elif unmatched and not self.diagnostics.stopped:
            self.drift(self.matcher.missing(unmatched[0]))
        super().release(step)

    def enters(self, step: StepRecord, request: StepRequest) -> bool:
        return step.number in self._with_lost_writes or super().enters(step, request)

    def _is_inside_finished_tool(self, request: StepRequest) -> bool:
        steps = self.recording.timeline.steps
        parent = steps.get(request.parent or 0)
        if parent is None:
            return False
        return any(
            found_tools.has_finished(outer) and outer.number not in self._open
            for outer in (parent, *ancestors(steps, parent))
        )

    def _must_wait_for_history(self, request: StepRequest) -> bool:
        """Whether a new step has to wait until the agent has repeated its recorded steps."""
        if request.kind == "undo":
            return False
        is_inside_live_step = request.parent is None or request.parent in self._restarted
        # Even there an effect waits: it may be a recorded effect whose parent has changed.
        if is_inside_live_step and (request.is_part or not request.effect):
            return False
        return self.next_expected() is not None

    def _reopen(self, step: StepRecord, request: StepRequest) -> Decision:
        """Decides about a step that had begun, and has no result to replay."""
        stored = self.recording.timeline.steps[step.number]
        self._mark_matched(step, enter=True)
        if step.kind == "model" and self._was_acted_on(step):
            gaps = gaps_of(stored)
            reason = "this answer was cut off after the agent had acted on a part of it"
            return self.cannot_tell(gaps[-1] if gaps else Gap(step.number, None, reason))
        if "waits_for" in step.facts:
            self._restarted.add(step.number)
            return self._reopen_request(step, request)._replace(recorded=step)
        facts = approvals.kept(step)
        if facts.get("ruling") in REFUSING_RULINGS:
            return Decision(SOURCE_FOR_POLICY[facts["ruling"]], step.number, step, facts=facts)
        was_waiting_inside = stored.status == "waiting"
        if was_waiting_inside or self.enters(step, request):
            return Decision(Source.REENTER, step.number, step, facts=facts)
        return self._restart(step, request, facts)

    def _restart(self, step: StepRecord, request: StepRequest, facts: Facts) -> Decision:
        """Decides about an interrupted step whose function would have to start afresh."""
        inside = list(self.matcher.descendants(step))
        wait = wait_before_retry(step, request)
        ruling = self.policy.evaluate(request)
        is_approved = ruling.needs_a_person and "approved_by" in step.facts
        is_allowed = ruling.decision == ALLOWED or is_approved
        if not is_allowed and ledger.may_have_acted(step):
            # The current policy forbids a repeat, and a denial would hide that it may have acted.
            wait = WaitFor.OPERATOR
        if wait is WaitFor.OPERATOR:
            self._drop(inside)
            return Decision(Source.NONE, step.number, step, wait=wait, facts=facts)

        # Half of an exchange with a server or a process is no use to a function that starts afresh.
        parts = [inner for inner in inside if inner.parent == step.number and _is_part(inner)]
        self._drop(parts)
        self.voided += parts
        self._restarted.add(step.number)
        if is_allowed:
            return Decision(Source.LIVE, step.number, step, wait=wait, facts=facts)
        return self._apply_policy(ruling, request, step.number)._replace(recorded=step)

    def _reopen_request(self, step: StepRecord, request: StepRequest) -> Decision:
        """Decides about a step that was waiting for a person.

        The step runs only once a person has approved it, even if the current policy would allow it.
        """
        ruling = self.evaluate(request)
        if ruling.refuses:
            return self._apply_policy(ruling, request, step.number)
        lapse = approvals.lapse(step, self.policy.version, request.time)
        if lapse:
            reason = f"{ruling.reason or 'was held for approval'}, and {lapse}"
            return self._apply_policy(PolicyDecision(APPROVAL, reason), request, step.number)
        facts = approvals.kept(step)
        if "approved_by" in step.facts:
            self.use_approval(step.name)
            return Decision(Source.LIVE, step.number, facts=facts)
        facts["waits_for"] = facts["ruling"]
        return Decision(Source.LIVE, step.number, wait=WaitFor.APPROVAL, facts=facts)

    def _was_acted_on(self, step: StepRecord) -> bool:
        """Whether the step's task took another step beside it while it was still streaming."""
        return any(
            (other.parent, other.task) == (step.parent, step.task) and other.number > step.number
            for other in self.matcher.unmatched()
        )

    def _may_retry(self, step: StepRecord, request: StepRequest) -> bool:
        """Whether the step whose error ended the run can run again without asking anybody."""
        if any(map(ledger.may_have_acted, self.matcher.descendants(step))):
            return False
        return wait_before_retry(step, replace(request, can_settle=False)) is None

    def _retry(self, step: StepRecord, request: StepRequest) -> Decision:
        failed = [step, *self.matcher.descendants(step)]
        self._drop(failed)
        self.voided += failed
        return self.decide_anew(request)._replace(retries=step)

    def _drop(self, steps: list[StepRecord]) -> None:
        """Stops expecting these recorded steps."""
        for step in steps:
            self.matcher.mark_matched(step)
        self.order.skip_ordering(steps)


def wait_before_retry(step: StepRecord, request: StepRequest) -> WaitFor | None:
    """Returns what a step with an unknown outcome has to wait for before it may run again."""
    if not (step.effect or request.effect) or step.kind == "undo" or request.is_inferred:
        return None
    if step.facts.get("settled") == ledger.NOT_DONE or "no_effect" in step.facts:
        return None
    if request.can_settle:
        return WaitFor.SETTLE_FUNCTION
    # The first call must have had a key too, or the service may not recognise the repeat.
    if request.is_idempotent and (step.facts.get("idempotent") or step.facts.get("request_key")):
        return None
    return WaitFor.OPERATOR


def _is_part(step: StepRecord) -> bool:
    """Whether the step is a request or a process that belongs to the tool around it."""
    return step.kind in TRANSPORT_KINDS and "key" not in step.facts
