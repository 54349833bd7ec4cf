"""The mode of a resumed run: finished steps are served, and the rest run."""

from __future__ import annotations

from msgspec.structs import replace

from runback.core.log import found_tools, ledger
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.log.facts import ALLOWED, APPROVAL, Facts
from runback.core.log.gaps import gaps_of
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest
from runback.core.log.timeline import ancestors, reopened
from runback.core.policy import approvals
from runback.core.policy.rules import PolicyDecision
from runback.core.replay.decision import SOURCE_FOR_POLICY, Decision, Source, WaitFor
from runback.core.replay.modes.replay import ReplayMode
from runback.core.replay.resume_plan import open_steps, resume_plan_of
from runback.core.replay.unfinished import Unfinished
from runback.core.settings import Settings


class ResumeMode(ReplayMode):
    is_frozen = False
    allows_effects = is_live = True

    def __init__(
        self, recording: Recording, settings: Settings, *, has_consent: bool = False
    ) -> None:
        self.has_consent = has_consent
        """Whether the user has agreed that code outside steps may act and read anew."""
        self.resume_plan = resume_plan_of(recording)
        recording = recording.resumed(self.resume_plan.at, self.resume_plan.cleanup)
        self._open, self._fatal = open_steps(recording), self.resume_plan.fatal
        steps = tuple(reopened(s) if s.number in self._open else s for s in recording.records)
        super().__init__(replace(recording, records=steps), settings)
        self._count = max(recording.timeline.steps, default=0)
        self.unresolved_effects = ledger.unresolved_effects(recording.timeline)
        self._redone: set[int] = set()
        """Steps whose body runs anew, and so need not do again what it did."""
        self.unfinished = Unfinished(recording, self._fatal)
        self.writes_to_redo = list(filter(self.unfinished.can_redo, self.unfinished.lost_writes))
        self._with_lost_writes = {write.size for write in self.writes_to_redo}

    @property
    def met(self) -> int:
        return self._latest if self.next_expected() else self._count

    def decide(self, request: StepRequest) -> Decision:
        step = self._find(request)
        if self._is_inside_finished_tool(request):
            # The tool only runs again for the agent's memory, so nothing in it may be live.
            return (
                self._repeat(step, request) if step else self.drift(self.matcher.explain(request))
            )
        if step is None:
            # An effect is never free: it may be one of the history's, under a parent that changed.
            is_afresh = request.parent is None or request.parent in self._redone
            is_free = request.kind == "undo" or (
                is_afresh and (request.is_part or not request.effect)
            )
            if not is_free and self.next_expected():
                return Decision(Source.NONE, wait=WaitFor.HISTORY)
            return self.decide_anew(request)
        is_fatal = step.number in self._fatal
        is_entered = self._enters(step, request) and not found_tools.has_finished(step)
        if step.number in self._open or (is_fatal and is_entered):
            return self._take_up(step, request)
        if is_fatal and self._may_retry(step, request):
            failed = [step, *self.matcher.descendants(step)]
            self._drop(failed)
            self.voided += failed
            return self.decide_anew(request)._replace(retries=step)
        if "native" in step.facts and self._enters(step, request):
            reason = f"{step.name} must run again, and uses a client that cannot be contained"
            return self.cannot_tell(Gap(step.number, None, reason, "memory"))
        return self._repeat(step, request)

    def _enters(self, step: StepRecord, request: StepRequest) -> bool:
        return step.number in self._with_lost_writes or super()._enters(step, request)

    def _is_inside_finished_tool(self, request: StepRequest) -> bool:
        steps = self.recording.timeline.steps
        parent = steps.get(request.parent or 0)
        around = (parent, *ancestors(steps, parent)) if parent else ()
        return any(found_tools.has_finished(s) and s.number not in self._open for s in around)

    def check(self, step: StepRecord, got: dict[str, object]) -> None:
        if step.number not in self._fatal:
            super().check(step, got)

    def release(self, step: StepRecord) -> None:
        unmet = [s for s in self.matcher.descendants(step) if not self.matcher.is_claimed(s)]
        if step.number in self._redone:
            self._drop(unmet)
            self.voided += [below for below in unmet if not below.effect]
        elif unmet and not self.diagnostics.stopped:
            self.drift(self.matcher.missing(unmet[0]))
        super().release(step)

    def _take_up(self, step: StepRecord, request: StepRequest) -> Decision:
        """For a step that was begun and has no answer to serve."""
        below = list(self.matcher.descendants(step))
        was_held_inside = self.recording.timeline.steps[step.number].status == "waiting"
        self._claim(step, enter=True)
        if step.kind == "model" and any(_follows(s, step) for s in self.matcher.unclaimed()):
            reason = "this answer was cut off after the agent had acted on a part of it"
            lacking = gaps_of(self.recording.timeline.steps[step.number])
            return self.cannot_tell(lacking[-1] if lacking else Gap(step.number, None, reason))
        if "waits_for" in step.facts:
            self._redone.add(step.number)
            return self._take_up_request(step, request)._replace(recorded=step)
        kept = approvals.kept(step)
        if (refusal := PolicyDecision(kept.get("ruling", ALLOWED))).refuses:
            return Decision(SOURCE_FOR_POLICY[refusal.decision], step.number, step, facts=kept)
        if was_held_inside or self._enters(step, request):
            return Decision(Source.REENTER, step.number, step, facts=kept)
        wait, ruling = _wait_before_retry(step, request), self.policy.evaluate(request)
        is_cleared = ruling.decision == ALLOWED or (
            ruling.needs_a_person and "approved_by" in step.facts
        )
        if not is_cleared and ledger.may_have_acted(step):
            # Today's policy would not let it be repeated, and must not hide that it may stand.
            wait = WaitFor.OPERATOR
        if wait is WaitFor.OPERATOR:
            self._drop(below)
            return Decision(Source.NONE, step.number, step, wait=wait, facts=kept)
        else:
            # Half of an exchange is no use to a body that starts afresh.
            parts = [s for s in below if s.parent == step.number and _is_part(s)]
            self._drop(parts)
            self.voided += parts
            self._redone.add(step.number)
        if is_cleared:
            return Decision(Source.LIVE, step.number, step, wait=wait, facts=kept)
        return self._carry_out(ruling, request, step.number)._replace(recorded=step)

    def _take_up_request(self, step: StepRecord, request: StepRequest) -> Decision:
        """A request outlives the policy that made it: only a person lets the step run."""
        ruling, kept = self.evaluate(request), approvals.kept(step)
        lapse = approvals.lapse(step, self.policy.version, request.time)
        if lapse and not ruling.refuses:
            ruling = PolicyDecision(
                APPROVAL, f"{ruling.reason or 'was held for approval'}, and {lapse}"
            )
        if lapse or ruling.refuses:
            return self._carry_out(ruling, request, step.number)
        if "approved_by" in step.facts:
            self.use_approval(step.name)
            return Decision(Source.LIVE, step.number, facts=kept)
        facts: Facts = {**kept, "waits_for": kept["ruling"]}
        return Decision(Source.LIVE, step.number, wait=WaitFor.APPROVAL, facts=facts)

    def _may_retry(self, step: StepRecord, request: StepRequest) -> bool:
        """The error that ended the run may have been a passing one."""
        holds_effects = any(map(ledger.may_have_acted, self.matcher.descendants(step)))
        wait = _wait_before_retry(step, replace(request, can_settle=False))
        return not holds_effects and wait is None

    def _drop(self, steps: list[StepRecord]) -> None:
        for step in steps:
            self.matcher.claim(step)
        self.order.skip_ordering(steps)


def _wait_before_retry(step: StepRecord, request: StepRequest) -> WaitFor | None:
    """What has to be waited for before a step with an unknown outcome may run again."""
    if not (step.effect or request.effect) or step.kind == "undo" or request.is_inferred:
        return None
    if step.facts.get("settled") == ledger.NOT_DONE:
        return None
    if request.can_settle:
        return WaitFor.SETTLE_FUNCTION
    # The first attempt must have been made on the same terms.
    if request.is_idempotent and step.facts.get("idempotent"):
        return None
    return WaitFor.OPERATOR


def _follows(step: StepRecord, other: StepRecord) -> bool:
    return (step.parent, step.task) == (other.parent, other.task) and step.number > other.number


def _is_part(step: StepRecord) -> bool:
    return step.kind in ("http", "process") and "key" not in step.facts
