"""The mode of a fork: a replay up to a position, and from there the agent's own way, with a change.

From the position on, each request is decided in two stages. If the change applies to it, it gets
the given result or the replacement function, or runs live. `fork_targets` says which requests those
are. Otherwise it is replayed, if the recording has it and it starts from the same files and memory.

What cannot be replayed runs live if it is a read or a model call. An effect is simulated if it can
be, or runs in the fork's private copy if `fork_effects` allows that. Any other effect is withheld,
and the fork stops there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from runback.core.codec import Tree, parse
from runback.core.compare.difference import first_difference
from runback.core.log import found_tools
from runback.core.log.diagnostics import StopReason, Withholding
from runback.core.log.entries import StepRecord
from runback.core.log.facts import ALLOWED, Facts
from runback.core.log.gaps import can_replay
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest, is_same_call
from runback.core.policy import approvals, withholding
from runback.core.replay.changes import Change
from runback.core.replay.decision import SOURCE_FOR_POLICY, Decision, Source
from runback.core.replay.fork_checks import result_at_position, steps_around
from runback.core.replay.fork_effects import ContainedStep, ForkEffects
from runback.core.replay.fork_targets import ForkTargets, applicable_edit
from runback.core.replay.modes.replay import ReplayMode
from runback.core.replay.order import Event
from runback.core.replay.sandbox import CONTAINED, Sandbox, can_be_run_again
from runback.core.settings import Settings


class ForkMode(ReplayMode):
    def __init__(self, run: str, recording: Recording, settings: Settings, change: Change) -> None:
        super().__init__(recording, settings)
        self._settings = settings
        self._effects = ForkEffects(change.allow_effects)
        self.has_used_change = False
        """Whether an adapter has acted on the change before the fork's first step of its own."""
        self._has_branched = False
        """Whether the fork has taken a step of its own, at or after the position."""
        self._has_diverged = False
        """Whether any step has gone differently from the recording."""
        self._has_overridden = False
        self._has_new_answer = False
        """Whether a person's answer has come from anywhere but the recording."""
        self._own_numbers: dict[int, int] = {}
        """The fork's own number for each recorded step that it has matched since the position."""
        self.retarget(run, change)

    def retarget(self, run: str, change: Change) -> None:
        """Sets the fork's id and change. A copy of a parked process calls this again.

        So a subclass derives whatever depends on the change here, and not in its constructor.
        """
        recording = self.recording
        self.change = change
        self._run = run
        self._count = change.at - 1
        self._targets = ForkTargets(change, recording, self.matcher, self._effects)
        self._position = recording.timeline.steps[change.at]
        self._around_position = {step.number for step in steps_around(recording, change.at)}
        self._result = result_at_position(recording, change)

    @property
    def can_retarget(self) -> bool:
        """Whether the agent has only repeated its recording, as it would have under any change."""
        return self.is_on_course and not (self._has_diverged or self.has_used_change)

    @property
    def sandbox(self) -> Sandbox:
        return self._effects.sandbox

    @sandbox.setter
    def sandbox(self, sandbox: Sandbox) -> None:
        self._effects.sandbox = sandbox

    @property
    def latest(self) -> int:
        return self._count if self._has_branched else self._latest_matched

    @property
    def is_frozen(self) -> bool:
        return not self._has_branched and self.next_expected() is not None

    @property
    def allows_effects(self) -> bool:
        return self.change.allow_effects and not self.is_frozen

    @property
    def is_on_course(self) -> bool:
        return super().is_on_course and not self._has_branched

    def contains_writes(self) -> bool:
        return not (self.allows_effects and self.latest >= self.change.at)

    def run_id(self, number: int | None = None) -> str:
        is_own = number >= self.change.at if number else self._has_branched
        return self._run if is_own else super().run_id(number)

    def next_expected(self) -> StepRecord | None:
        """Only the steps before the position have to be repeated."""
        step = super().next_expected()
        return step if step and step.number < self.change.at else None

    def decide(self, request: StepRequest) -> Decision:
        step = self._find(request)
        if step and step.number < self.change.at:
            decision = self._repeat(step, request)
            if self._is_shared(step):
                return decision._replace(is_new=False)
            # The step was still open at the position, so the fork needs its own record of it.
            return self._mark_contained(decision._replace(is_new=True), request)

        expected = self.next_expected()
        if self.diagnostics.mismatch or (expected and not step and not self._has_branched):
            return self.reject(request)
        if expected and step and (expected.parent, expected.task) == (step.parent, step.task):
            return self.drift(self.matcher.missing(expected, self.matcher.summary(request)))

        number = self.next_number()
        self.sandbox.catch_up()
        if self._effects.is_about_own_process(request):
            # A recorded process may have had the same id.
            step = None
        changed = self._decide_changed(request, step, number)
        decision = changed or self._decide_unchanged(request, step, number)
        self._has_branched = True
        if request.kind == "human" and decision.source is not Source.RECORDED:
            self._has_new_answer = True
        if decision.recorded:
            self._own_numbers[decision.recorded.number] = number
        return self._mark_contained(decision, request)

    def check(self, step: StepRecord, got: dict[str, Tree]) -> None:
        if self._is_shared(step):
            super().check(step, got)

    def copies(self, served: StepRecord, tick: Callable[[], int]) -> Iterator[StepRecord]:
        numbers = self._own_numbers
        for inner in sorted(self.matcher.descendants(served), key=lambda step: step.number):
            if inner.number >= self.change.at:
                numbers[inner.number] = self.next_number()
                yield replace(
                    inner,
                    number=numbers[inner.number],
                    parent=numbers.get(inner.parent, inner.parent),
                    retry_of=numbers.get(inner.retry_of or 0),
                    started=tick(),
                    elapsed=0,
                    origin="recorded",
                )

    # Requests that the change applies to

    def _decide_changed(
        self, request: StepRequest, step: StepRecord | None, number: int
    ) -> Decision | None:
        """Returns None if the change does not apply to this request."""
        change = self.change
        if self._result is not None and self._is_position(request, step):
            labels = [f"state {path}" for path in change.state]
            self._note_applied(labels or ["result"], number)
            return self._override(self._position, request, self._result, number)
        if step and step.number in change.swaps:
            self._note_applied(["swap"], number)
            return self._override(step, request, change.swaps[step.number], number)
        if request.kind == "undo":
            # What there is to undo depends on what the fork itself did, which only its code knows.
            self._discard(step)
            return Decision(Source.SIMULATION if request.can_simulate else Source.LIVE, number)
        if "policy" in self._targets.labels:
            decision = self._decide_under_new_policy(request, step, number)
            if decision:
                return decision
        if not step and self.policy.evaluate(request).refuses:
            return self._discard_and_run(request, step, number)
        if f"tool {request.name}" in self._targets.labels and request.can_replace:
            self._discard(step)
            self._note_applied([f"tool {request.name}"], number)
            return Decision(Source.REPLACEMENT, number)

        labels = self._targets.labels_that_run_live(request, step)
        if not labels:
            return None
        self._note_applied(labels, number)
        if labels == ["code"] and step and not self._has_other_files(step, request, number):
            return self._run_again(request, step, number)
        return self._discard_and_run(request, step, number)

    def _decide_under_new_policy(
        self, request: StepRequest, step: StepRecord | None, number: int
    ) -> Decision | None:
        """Returns None if the fork's policy makes no difference to this request."""
        ruling = self.policy.evaluate(request)
        recorded = step.facts.get("ruling") if step else None
        if request.is_question or request.is_inferred:
            return None
        if not recorded and not self.policy.governs(request):
            return None
        self._note_applied(["policy"], number)
        if not step or ruling.decision == (recorded or ALLOWED):
            return None
        ran_as_asked = approvals.decision_of(step) == "approved" and not approvals.is_edited(step)
        if ruling.decision == ALLOWED and ran_as_asked:
            return None
        self._discard(step)
        if ruling.needs_a_person:
            return self._withhold(request, number)._replace(facts=approvals.facts_of(ruling))
        if ruling.decision == ALLOWED and request.name in self.change.tools:
            return None
        return self._decide_live(request, number)

    def _override(
        self, step: StepRecord, request: StepRequest, result: bytes, number: int
    ) -> Decision:
        # A discovered tool may have to run for its memory or its writes. The agent still gets the
        # given result.
        is_needed = request.must_run and found_tools.has_finished(step) and can_be_run_again(step)
        enter = is_needed or found_tools.must_rerun(step)
        self._mark_matched(step, enter=enter)
        self._has_overridden = True
        if first_difference(self.recording.tree(step.output), parse(result)):
            self._diverge()
        return Decision(Source.LIVE if enter else Source.OVERRIDE, number, step, result=result)

    def _note_applied(self, labels: list[str], number: int) -> None:
        for label in labels:
            self.diagnostics.applied.setdefault(label, []).append(number)

    def _is_position(self, request: StepRequest, step: StepRecord | None) -> bool:
        if step or self._has_branched:
            return step is self._position
        return is_same_call(self._position, request)

    # Requests that the change does not apply to

    def _decide_unchanged(
        self, request: StepRequest, step: StepRecord | None, number: int
    ) -> Decision:
        if request.is_inferred:
            return self._decide_inferred(request, step, number)
        if step is None:
            return self._decide_unmatched(request, number)
        if request.is_permission and self.change.allow_effects and step.status == "ok":
            # The tool would really act, and an approval from another run must not allow that.
            return self._discard_and_run(request, step, number)
        if self._has_other_files(step, request, number):
            return self._discard_and_run(request, step, number)
        if found_tools.has_other_memory(step, request.memory):
            return self._run_again(request, step, number)
        if self._has_new_answer and "interrupts" in step.facts:
            # The step gets the answer from its framework, so its input does not show the change.
            return self._run_again(request, step, number)
        if self.enters(step, request):
            self._mark_matched(step, enter=True)
            return Decision(Source.LIVE, number, step, facts=approvals.kept(step))
        if request.follows_live_write or not can_replay(step):
            return self._discard_and_run(request, step, number)
        self._mark_matched(step, enter=False)
        return Decision(Source.RECORDED, number, step)

    def _decide_inferred(
        self, request: StepRequest, step: StepRecord | None, number: int
    ) -> Decision:
        """The agent has already run the tool. Its result counts, unless a change replaced it."""
        if step is None:
            self._diverge()
        elif step.is_replaced and step.output and can_replay(step):
            return self._override(step, request, self.recording.read(step.output), number)
        else:
            self._mark_matched(step, enter=True)
        return Decision(Source.LIVE, number, step)

    def _decide_unmatched(self, request: StepRequest, number: int) -> Decision:
        """A sub-agent with a new input may still make calls that the recording has results for."""
        similar = next(self.matcher.like(request), None)
        is_real_effect = request.effect and self.change.allow_effects
        may_enter = self._may_run(request) and not is_real_effect
        if similar and may_enter and self.enters(similar, request):
            self._diverge()
            self._mark_matched(similar, enter=True)
            return Decision(Source.LIVE, number, similar)
        return self._discard_and_run(request, None, number)

    def enters(self, step: StepRecord, request: StepRequest) -> bool:
        can_contain = self._effects.can_contain
        if step.number in self._around_position:
            return not request.effect or self.change.allow_effects or can_contain(request)
        if super().enters(step, request):
            return True
        if not self._targets.lie_inside(step, is_effect=request.effect):
            return False
        return not request.effect or (can_be_run_again(step) and can_contain(request))

    def _has_other_files(self, step: StepRecord, request: StepRequest, number: int) -> bool:
        if not self._has_diverged and not self._has_overridden:
            return False
        return self._targets.uses_changed_files(step, request, number)

    # Running a step live

    def _run_again(self, request: StepRequest, step: StepRecord, number: int) -> Decision:
        """Decides about a recorded call whose result no longer holds.

        A contained tool cannot make its requests for real. So it is entered, and those of its
        requests that are unchanged are replayed.
        """
        if self._effects.can_contain(request) and self._may_run(request):
            self._diverge()
            self._mark_matched(step, enter=True)
            return Decision(Source.LIVE, number, step)
        return self._discard_and_run(request, step, number)

    def _discard_and_run(
        self, request: StepRequest, step: StepRecord | None, number: int
    ) -> Decision:
        self._discard(step)
        return self._decide_live(request, number)

    def _decide_live(self, request: StepRequest, number: int) -> Decision:
        """Decides about a request that the recording has no usable result for.

        A fork cannot wait for a person, and an approval from another run does not count.
        """
        change = self.change
        ruling = self.policy.evaluate(request)
        facts = approvals.facts_of(ruling)
        is_replaced = request.name in change.tools and request.can_replace and not ruling.refuses
        if is_replaced and change.is_in_force(f"tool {request.name}", number):
            return Decision(Source.REPLACEMENT, number)
        edit, _ = applicable_edit(change.edit_at(number), request)
        if ruling.refuses or self._may_run(request):
            return Decision(SOURCE_FOR_POLICY[ruling.decision], number, edit=edit, facts=facts)
        if request.can_simulate and not change.allow_effects:
            return Decision(Source.SIMULATION, number, facts=facts)
        if ruling.decision == ALLOWED and self._effects.should_contain(request):
            cause = str(self._effects.obstacle_to_containing(request))
            if request.is_part:
                self.withhold_contained(request.part_of, cause)
            else:
                self._withhold_for(cause, number, ContainedStep.of(request))
            return Decision(Source.WITHHELD, number, facts=facts)
        return self._withhold(request, number)._replace(edit=edit, facts=facts)

    def _may_run(self, request: StepRequest) -> bool:
        """Whether the step's own function may run, for real or contained."""
        if request.is_inferred:
            return True
        if self.policy.evaluate(request).decision != ALLOWED:
            return False
        if not request.effect or self._effects.may_act(request):
            return True
        return self._effects.can_contain(request) and not request.can_simulate

    def _mark_contained(self, decision: Decision, request: StepRequest) -> Decision:
        """Marks an effect whose function is going to run as contained, unless it may really act.

        A recorded call that a plain replay would also enter is contained even if effects are
        allowed, because it has already acted once.
        """
        if decision.source is not Source.LIVE or not request.effect or request.kind == "undo":
            return decision
        if request.is_inferred and request.is_remote:
            # An agent behind the proxy has already run the tool, and may have used the network.
            return decision
        step = decision.recorded
        is_repeated = step is not None and super().enters(step, request)
        if self._effects.may_act(request) and not is_repeated:
            return decision
        self._effects.contained[decision.number] = ContainedStep.of(request)
        facts: Facts = {**(decision.facts or {}), CONTAINED: True}
        return decision._replace(facts=facts)

    # Withholding an effect

    def withhold_contained(self, number: int, cause: str) -> None:
        """Stops the fork at a contained step that has tried to reach outside the private copy."""
        self._withhold_for(cause, number, self._effects.contained[number])

    def _withhold_for(self, cause: str, number: int, step: ContainedStep) -> None:
        """Stops the fork at a step that cannot be contained."""
        if number in self.diagnostics.withheld:
            return
        self.diagnostics.withheld.append(number)
        why = Withholding(cause)
        if step.is_unlabelled:
            why = withholding.of_unlabelled(step.name, cause, self._settings)
        self.diagnostics.why_withheld[number] = why
        self.halt(f"{step.name} was withheld at step {number}", StopReason.WITHHELD)

    def _withhold(self, request: StepRequest, number: int) -> Decision:
        self.diagnostics.withheld.append(number)
        subject = f"the effect {request.name}" if request.effect else request.name
        self.halt(f"{subject} was withheld at step {number}", StopReason.WITHHELD)
        return Decision(Source.WITHHELD, number)

    # Leaving the recording

    def _is_shared(self, step: StepRecord) -> bool:
        """Whether the step ended before the position, so that no change can reach it."""
        return step.ended is not None and step.ended < self._position.started

    def _discard(self, step: StepRecord | None) -> None:
        """Notes that the fork does not use this recorded step, or has none for the request."""
        self._diverge()
        if step:
            self._mark_matched(step, enter=False)

    def _note_out_of_order(self, event: Event, early: StepRecord) -> None:
        if event.time < self._position.started:
            super()._note_out_of_order(event, early)
        else:
            self._diverge()

    def _diverge(self) -> None:
        """Stops enforcing the recorded order from the position on."""
        if self._has_diverged:
            return
        self._has_diverged = True
        for step in self.recording.records:
            if step.number >= self.change.at:
                self.order.skip_ordering([step])
            elif not self._is_shared(step):
                self.order.end(step)
