"""The mode of a fork with a fault: one step fails, and the recording answers all that follows.

The faulted call does not use up its recorded step, so a retry gets the recorded result. So does any
other call that the agent repeats, unless it is a read whose answer may no longer hold. A tool with
the faulted step inside it runs contained, since that is where a retry loop usually is.

Nothing runs for real but a model call, and that only if the fault allows it. A call that takes an
effect back is assumed to succeed. The fork ends at any other call that the recording cannot answer.
Each step says which recorded step it stands for, and `experiments/sweep/ledger.py` reads from that
which effects would have taken place.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property

from msgspec.structs import replace

from runback.core.codec import Tree, serialise
from runback.core.log import found_tools
from runback.core.log.diagnostics import StopReason
from runback.core.log.entries import StepRecord
from runback.core.log.facts import ALLOWED, DENIED, Facts
from runback.core.log.gaps import can_replay
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest
from runback.core.log.timeline import is_within
from runback.core.log.vocabulary import EXTERNAL_KINDS, MARKER_KINDS
from runback.core.policy import approvals
from runback.core.replay.changes import Change
from runback.core.replay.decision import Decision, Source, WaitFor
from runback.core.replay.faults import kinds
from runback.core.replay.faults.answers import RecordedAnswers
from runback.core.replay.faults.kinds import ForkStop
from runback.core.replay.fork_checks import steps_around
from runback.core.replay.fork_effects import ContainedStep
from runback.core.replay.modes.fork import ForkMode
from runback.core.replay.modes.resume import wait_before_retry
from runback.core.replay.sandbox import CONTAINED
from runback.core.settings import Settings

MAX_TRIES = 120
"""An agent that makes one call this often is taken to retry without end."""
_EXTRA_MODEL_CALLS = 25
"""How many more real model calls a fork may make than its recording has steps."""
_TRIES_OF_A_MODEL = 12
"""A model that has asked for the faulted call this often by then is taken to retry without end."""
_REORDER_SECONDS = 3.0
"""How long a result waits for the steps that are to finish before it."""
_REACTION_SECONDS = 0.1
"""How long the agent has to be quiet after one of those results before it gets the next."""

_STOPS: dict[ForkStop, str] = {
    "model": "needs a new answer from the model",
    "read": "is a read that the recording has no answer for",
    "stale": "may have another answer after the fault than the recorded one",
    "effect": "is an effect that the recording has no answer for",
    "loop": "is still being retried",
    "limit": "was repeated too often",
    "person": "may have taken place, so a resume would wait for a person",
}


class FaultedForkMode(ForkMode):
    is_sealed = True
    has_fault = True

    def __init__(self, run: str, recording: Recording, settings: Settings, change: Change) -> None:
        super().__init__(run, recording, settings, change)
        self.faults_given = 0
        self._uses: Counter[int] = Counter()
        self._assumed_undos = 0
        self._live_models: set[int] = set()
        self._backing_off: str | None = None
        """The task that got the fault, until a retry has succeeded."""
        self._is_reacting = False
        """Whether the agent is still acting on the latest of the results that are reordered."""

    def retarget(self, run: str, change: Change) -> None:
        super().retarget(run, change)
        assert change.fault
        self._fault = fault = change.fault
        self._answers.aim_at(fault.step)
        around = steps_around(self.recording, fault.step) if fault.step else []
        self._around_fault = {step.number for step in around}
        self._still_to_finish = list(fault.finishing_order)
        if fault.finishing_order:
            self._diverge()

    @cached_property
    def _answers(self) -> RecordedAnswers:
        return RecordedAnswers(self.recording, self.matcher, self._fault)

    def is_backing_off(self, task: str) -> bool:
        return self._backing_off is not None and is_within(self._backing_off, task)

    def decide(self, request: StepRequest) -> Decision:
        step = self._find(request)
        is_before_position = step.number < self.change.at if step else self.is_frozen
        if is_before_position or self.diagnostics.mismatch:
            decision = super().decide(request)
            if decision.recorded:
                self._note_use(decision.recorded, is_entered=decision.source is Source.LIVE)
            return self._contained(decision, request) if decision.is_new else decision

        number = self.next_number()
        self.sandbox.catch_up()
        self._has_branched = True
        decision = self._contained(self._decide_from_position(request, step, number), request)
        if decision.recorded is None:
            return decision
        self._own_numbers[decision.recorded.number] = number
        return _with_facts(decision, {"stands_for": decision.recorded.number})

    def check(self, step: StepRecord, got: dict[str, Tree]) -> None:
        if not self._has_branched:
            super().check(step, got)

    def copies(self, served: StepRecord, tick: Callable[[], int]) -> Iterator[StepRecord]:
        inner = sorted(step.number for step in self.matcher.descendants(served))
        originals = [number for number in inner if number >= self.change.at]
        for number, copy in zip(originals, super().copies(served, tick), strict=True):
            yield replace(copy, facts=copy.facts | {"stands_for": number})

    def _decide_from_position(
        self, request: StepRequest, step: StepRecord | None, number: int
    ) -> Decision:
        if request.is_inferred:
            return self._decide_inferred(request, step, number)
        if request.kind == "undo":
            # The undo of an effect that this fork has not performed is always simulated.
            self._discard(step)
            return Decision(Source.SIMULATION if request.can_simulate else Source.LIVE, number)
        is_exact = step is not None
        if step is None:
            self._diverge()
            if request.kind not in (*MARKER_KINDS, "memory"):
                step = self._answers.repeated_by(request)
        if step and (can_replay(step) or self.enters(step, request)):
            return self._decide_repeated(request, step, number, is_exact=is_exact)
        if request.effect and not self.policy.evaluate(request).refuses:
            similar = self._answers.similar_effect(request)
            if similar:
                decision = self._decide_repeated(request, similar, number, is_exact=False)
                return _with_facts(decision, {"other_input": True})
        return self._decide_new(request, number)

    # A call that the recording has

    def _decide_repeated(
        self, request: StepRequest, step: StepRecord, number: int, *, is_exact: bool
    ) -> Decision:
        fault = self._fault
        if self._answers.is_target(step):
            is_first = step.number == fault.step and not self.faults_given
            if is_first or (self.faults_given and fault.persists):
                return self._give_fault(request, step, number)
            self._backing_off = None
        if self._uses[step.number] >= MAX_TRIES:
            return self._stop("limit", request, number)
        if self._has_to_run(step, request, is_exact=is_exact):
            return self._enter(step, number)
        is_read = step.kind in EXTERNAL_KINDS and not self._answers.acts(step)
        if is_read and self.faults_given and fault.kind != "reorder":
            holding = self._answers.that_still_holds(step)
            if holding is None or self._assumed_undos:
                return self._stop("stale", request, number)
            step = holding
        return self._serve(step, number)

    def _has_to_run(self, step: StepRecord, request: StepRequest, *, is_exact: bool) -> bool:
        """Whether only the step's own function can show what this call does."""
        if step.number in self._around_fault or self.enters(step, request):
            return True
        if step.status != "ok" or self._effects.obstacle_to_containing(request):
            return False
        if not is_exact and self._answers.acts(step) and step.number in self.matcher.children:
            # Its requests may carry the same idempotency key as before, or a fresh one.
            return True
        if not self._is_local(step):
            return False
        is_repeat = self._uses[step.number] > 0 and self._answers.acts(step)
        return is_repeat or found_tools.has_other_memory(step, request.memory)

    def _is_local(self, step: StepRecord) -> bool:
        """Whether the step is an unlabelled tool that works on nothing but files and memory."""
        if step.kind != "tool" or "unlabelled" not in step.facts or "native" in step.facts:
            return False
        return not found_tools.reaches_out(step) and step.number not in self.matcher.children

    def _serve(self, step: StepRecord, number: int) -> Decision:
        self._mark_matched(step, enter=False)
        self._note_use(step, is_entered=False)
        return Decision(Source.RECORDED, number, step)

    def _enter(self, step: StepRecord, number: int) -> Decision:
        self._mark_matched(step, enter=True)
        self._note_use(step, is_entered=True)
        return Decision(Source.LIVE, number, step, facts=approvals.kept(step))

    def _note_use(self, step: StepRecord, *, is_entered: bool) -> None:
        self._uses[step.number] += 1
        self._answers.note_taken_place(step, with_inner=not is_entered)

    # The fault

    def _give_fault(self, request: StepRequest, step: StepRecord, number: int) -> Decision:
        if self.faults_given >= MAX_TRIES:
            return self._stop("loop", request, number)
        self.faults_given += 1
        self._note_applied(["fault"], number)
        kind = self._fault.kind
        facts: Facts = {"fault": kind}
        if kind == "die_after" and _needs_person(step, request):
            return _with_facts(self._stop("person", request, number), facts)
        if kind in (*kinds.DEATHS, "reorder"):
            # A resume replays the earlier steps, as this fork has, and then gets this result.
            decide = self._enter if self.enters(step, request) else self._serve
            return _with_facts(decide(step, number), facts)

        self._diverge()
        self._backing_off = request.task
        if kind in kinds.TAKING_PLACE:
            self._note_use(step, is_entered=False)
        if self.policy.governs(request):
            facts["governed"] = True
        return _with_facts(self._failure(request, step, number), facts)

    def _failure(self, request: StepRequest, step: StepRecord, number: int) -> Decision:
        kind = self._fault.kind
        if "http_status" in step.facts or (kind == "cut_off" and "generator" in step.facts):
            return Decision(Source.FAULT, number, step)
        if kind == "denied":
            facts: Facts = {"ruling": DENIED, "reason": f"was denied ({kinds.ERROR_TEXT})"}
            return Decision(Source.DENIED, number, step, facts=facts)
        if kind in kinds.DAMAGED_ANSWERS:
            damaged = kinds.damaged_result(kind, self.recording.tree(step.output))
            return Decision(Source.OVERRIDE, number, step, result=serialise(damaged))
        if step.kind == "process":
            return Decision(Source.OVERRIDE, number, step, result=serialise({"returncode": 1}))
        is_containable = self._effects.obstacle_to_containing(request) is None
        if kind == "lost_answer" and self._is_local(step) and is_containable:
            self._effects.contained[number] = ContainedStep.of(request)
            return Decision(Source.FAULT, number, step, facts={CONTAINED: True})
        return Decision(Source.FAULT, number, step)

    # Another finishing order

    def hold(self, step: StepRecord, task: str, alone: bool) -> float | None:
        if step.number in self._still_to_finish[1:]:
            return _REORDER_SECONDS
        if step.number in self._still_to_finish and self._is_reacting:
            return _REACTION_SECONDS
        return super().hold(step, task, alone)

    def give_up(self, step: StepRecord) -> None:
        self._is_reacting = False
        if step.number in self._still_to_finish[1:]:
            self._still_to_finish.clear()
            self.halt("the steps did not run at once this time", StopReason.GAP)
        super().give_up(step)

    def release(self, step: StepRecord) -> None:
        if step.number in self._still_to_finish:
            self._still_to_finish.remove(step.number)
            self._is_reacting = True
        super().release(step)

    # A call that the recording lacks

    def _decide_new(self, request: StepRequest, number: int) -> Decision:
        if request.kind == "model" or request.part_of in self._live_models:
            return self._ask_model(request, number)
        is_own_code = request.kind in ("agent", "memory", *MARKER_KINDS)
        if is_own_code or request.can_simulate or self.policy.evaluate(request).decision == DENIED:
            return self._decide_live(request, number)
        if self._may_assume(request):
            self._assumed_undos += 1
            return Decision(Source.SIMULATION, number, facts={"assumed": True})
        return self._stop("effect" if request.effect else "read", request, number)

    def _may_assume(self, request: StepRequest) -> bool:
        """Whether the call is an undo after a failure. An agent seldom needs the answer to one."""
        if self._fault.kind == "reorder" or not self.faults_given:
            return False
        if self._assumed_undos >= MAX_TRIES or self.policy.evaluate(request).decision != ALLOWED:
            return False
        return self._answers.is_undo(request)

    def _ask_model(self, request: StepRequest, number: int) -> Decision:
        if request.effect:
            # The provider may run tools of its own for this call.
            return self._stop("effect", request, number)
        if not self._fault.asks_model:
            return self._stop("model", request, number)
        if len(self._live_models) >= len(self.recording.records) + _EXTRA_MODEL_CALLS:
            is_loop = self.faults_given >= _TRIES_OF_A_MODEL
            return self._stop("loop" if is_loop else "limit", request, number)
        # A real model needs a real pause before a retry.
        self._backing_off = None
        self._live_models.add(number)
        return self._decide_live(request, number)

    def _contained(self, decision: Decision, request: StepRequest) -> Decision:
        """Keeps each function that is going to run off the network, even if it only reads."""
        number = decision.number
        has_function = request.kind not in ("agent", "undo", *MARKER_KINDS)
        runs = decision.source in (Source.LIVE, Source.SIMULATION)
        if not (runs and has_function) or request.is_inferred or number in self._live_models:
            return decision
        self._effects.contained[number] = ContainedStep.of(request)
        obstacle = self._effects.obstacle_to_containing(request)
        if obstacle and decision.source is Source.LIVE:
            self.withhold_contained(number, obstacle)
            return Decision(Source.WITHHELD, number)
        return _with_facts(decision, {CONTAINED: True})

    def _stop(self, why: ForkStop, request: StepRequest, number: int) -> Decision:
        self.diagnostics.withheld.append(number)
        self.halt(f"{request.name} {_STOPS[why]}", StopReason.WITHHELD)
        return Decision(Source.WITHHELD, number, facts={"stop": why})


def _needs_person(step: StepRecord, request: StepRequest) -> bool:
    """Asks the resume's own rule, about the call as the current code declares it."""
    begun = replace(step, facts=step.facts | {"idempotent": request.is_idempotent})
    return wait_before_retry(begun, request) is WaitFor.OPERATOR


def _with_facts(decision: Decision, facts: Facts) -> Decision:
    return decision._replace(facts=(decision.facts or {}) | facts)
