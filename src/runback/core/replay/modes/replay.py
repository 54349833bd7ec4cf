"""Replay."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import msgspec

from runback.core.codec import Tree
from runback.core.compare.difference import first_difference
from runback.core.log import found_tools
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.log.found_tools import reaches_out
from runback.core.log.gaps import gaps_of, obstacle_to_replay
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest, is_same_call
from runback.core.mismatch import Mismatch
from runback.core.policy import approvals
from runback.core.replay.checkpoint_skip import CheckpointSkip
from runback.core.replay.decision import Decision, Source
from runback.core.replay.matcher import StepMatcher
from runback.core.replay.modes.base import Mode
from runback.core.replay.order import GRACE, Event, ReplayOrder
from runback.core.settings import Settings


class ReplayMode(Mode):
    """Frozen replay: every answer comes from the recording."""

    is_frozen = True
    allows_effects = is_live = False

    def __init__(self, recording: Recording, settings: Settings) -> None:
        super().__init__(recording.id)
        self.recording = recording
        self.matcher = StepMatcher(recording, settings.volatile)
        starts = recording.opening.started, *(life.started for life in recording.timeline.resumes)
        self.order = ReplayOrder(recording.records, starts)
        self._setup: dict[int, StepRecord] = {}
        self.pending_skip: CheckpointSkip | None = None
        """Where `restore()` is to take the agent."""
        self._mark_optional(s for s in recording.records if s.number in recording.timeline.optional)
        # A resumed agent met this retry where the failure had been, not where it is written.
        void = {step.number for step in recording.every_step if step.is_void}
        self.order.skip_ordering(step for step in recording.records if step.retry_of in void)
        self._latest = 0
        self._retries = {step.retry_of: step for step in recording.records if step.retry_of}
        self._due_retries: list[StepRecord] = []
        self._overtaking: tuple[StepRecord, StepRecord] | None = None

    def run_id(self, number: int | None = None) -> str:
        return self.recording.owner_of(number or self._latest)

    def epoch(self, number: int | None = None) -> int:
        following = None if number else next(self.matcher.unclaimed(), None)
        return self.recording.timeline.epoch(number or (following.number if following else 1 << 62))

    def prepare(self, jump: CheckpointSkip) -> None:
        self.pending_skip = jump
        self.order.skip_ordering(jump.skipped)

    def apply_skip(self) -> None:
        jump, self.pending_skip = self.pending_skip, None
        assert jump
        self._mark_optional(spared := [*jump.pending, *jump.setup])
        self._setup = {step.number: step for step in jump.setup if step not in jump.pending}
        numbers = {step.number for step in spared}
        for step in jump.skipped:
            if step.number not in numbers:
                self.matcher.claim(step)
        # The agent will not see a skipped answer, so no step can be inferred for its calls.
        skipped = {step.number for step in jump.skipped} - numbers
        self._mark_optional(s for s in self.recording.records if s.facts.get("asked_in") in skipped)
        self.diagnostics.started_from = jump.checkpoint.number

    def _find(self, request: StepRequest) -> StepRecord | None:
        step = self.matcher.find(request)
        if (
            self._setup
            and request.kind != "checkpoint"
            and not (step and step.number in self._setup)
        ):
            while self._setup:
                self.matcher.claim(self._setup.popitem()[1])
        return step

    def _mark_optional(self, steps: Iterable[StepRecord]) -> None:
        for step in steps:
            self.matcher.mark_optional(step)
            self.order.skip_ordering([step])

    def decide(self, request: StepRequest) -> Decision:
        step = self._find(request)
        if step is None:
            return self.reject(request)
        # Data that the agent loaded from a file since changed says nothing about its code.
        is_comparable = "parallel" not in step.facts and not self.diagnostics.changed_reads
        if is_comparable and found_tools.has_other_memory(step, request.memory):
            # Only running the tool shows whether that makes a difference.
            request = msgspec.structs.replace(request, must_run=True)
        return self._repeat(step, request)

    @property
    def is_on_course(self) -> bool:
        """Whether everything so far has gone as it did in the recording."""
        return not (self.diagnostics.stopped or self.diagnostics.mismatch)

    def hold(self, step: StepRecord, task: str, alone: bool) -> float | None:
        """Seconds to wait for progress before this step's answer is released; None to release it.
        `alone` says that no task is running but this one and those that started it."""
        event = self.order.blocker(step)
        if event and alone and event.step.task in (task, step.task):
            # Only a task that started this one could still start another.
            if task:
                return GRACE / 8
            self.give_up(step)
            return self.hold(step, task, alone)
        return self.order.patience(event) if event else None

    def give_up(self, step: StepRecord) -> None:
        """What this step waits for is not going to happen."""
        if event := self.order.blocker(step):
            self._overtaken(event, step)

    def release(self, step: StepRecord) -> None:
        self.order.end(step)
        if retry := self._retries.get(step.number):
            self._due_retries.append(retry)

    def copies(self, served: StepRecord, tick: Callable[[], int]) -> Iterator[StepRecord]:
        """The run's own records of the steps inside a replayed one. Only a fork has any."""
        return iter(())

    def is_retry_due(self, task: str, alone: bool) -> bool:
        """Whether this task's next step, in the recording, repeats one that has just failed."""
        due = self._due_retries = [s for s in self._due_retries if not self.matcher.is_claimed(s)]
        own = (step for step in self.matcher.unclaimed() if alone or step.task == task)
        return bool(due) and next(own, None) in due

    def cancellation(self, step: StepRecord) -> float | None:
        """Seconds to wait for the agent to cancel a step, as it did in the recording. None if it
        was not the agent that did, but whatever cut the run short."""
        ended = step.ended or step.started
        went_on = any(other.started > ended for other in self.recording.records)
        if went_on or self.recording.is_complete:
            return GRACE + 2 * (ended - step.started) / 1e6
        return None

    def check(self, step: StepRecord, got: dict[str, Tree]) -> None:
        """Compares what a re-entered step returned or raised with the recording."""
        if found_tools.has_finished(step):
            # It met today's files. Its own call decides what a different result means.
            return
        refs = {"output": step.output, "error": step.error}
        expected = {name: self.recording.tree_or_none(ref) for name, ref in refs.items() if ref}
        is_known = all(self.recording.has(ref) for ref in refs.values() if ref)
        if (
            step.status in ("ok", "error")
            and is_known
            and (found := first_difference(expected, got))
        ):
            self.drift(self.matcher.changed(step, found))

    def drift(self, mismatch: Mismatch) -> Decision:
        self.diagnostics.mismatch = self.diagnostics.mismatch or mismatch
        return self.halt(str(self.diagnostics.mismatch))

    def conclude(self) -> None:
        if not self.diagnostics.stopped and (step := self.next_expected()):
            self.diagnostics.mismatch = self.diagnostics.mismatch or self.matcher.missing(step)

    def next_expected(self) -> StepRecord | None:
        """The first step that the agent has yet to take again."""
        return next(self.matcher.unclaimed(), None)

    def _enters(self, step: StepRecord, request: StepRequest) -> bool:
        """Whether the body runs again. Never that of an effect, even one marked so only since,
        unless it is a found tool, which then runs contained."""
        if found_tools.must_rerun(step):
            return True
        if request.must_run and not self.is_live and found_tools.has_finished(step):
            return not reaches_out(step)
        if request.is_unlabelled and found_tools.has_finished(step):
            has_model = any(below.kind == "model" for below in self.matcher.descendants(step))
            return has_model and step.origin != "override" and not reaches_out(step)
        return not request.effect and self.matcher.is_sub_agent(step)

    def _repeat(self, step: StepRecord, request: StepRequest) -> Decision:
        enter = self._enters(step, request)
        self._claim(step, enter=enter)
        if request.is_inferred and not step.is_replaced:
            # The agent's code has given the result again, and the model's request will show it.
            return Decision(Source.RECORDED, step.number, step, is_new=False)
        self.diagnostics.gaps += gaps_of(step, with_answer=enter and not found_tools.is_found(step))
        if enter:
            return Decision(
                Source.LIVE, step.number, step, is_new=False, facts=approvals.kept(step)
            )
        if obstacle := obstacle_to_replay(step):
            return self.cannot_tell(obstacle)
        return Decision(Source.RECORDED, step.number, step, is_new=False)

    def _claim(self, step: StepRecord, *, enter: bool) -> None:
        skipped = [] if enter else list(self.matcher.descendants(step))
        for claimed in (step, *skipped):
            self.matcher.claim(claimed)
        self.order.begin(step)
        self.order.skip_ordering(skipped)
        self.diagnostics.matched += 1 + len(skipped)
        self._latest = max(self._latest, step.number, *(below.number for below in skipped))
        if self._overtaking and self._overtaking[0] is step and not self.diagnostics.stopped:
            self.diagnostics.mismatch = self._reordered(*self._overtaking)

    def reject(self, request: StepRequest) -> Decision:
        if self._overtaking and self._repeats_overtaker(request, *self._overtaking):
            self.diagnostics.mismatch = self._changed_into(*self._overtaking)
        mismatch = self.matcher.explain(request)
        if mismatch.expected is None and mismatch.reason == "extra" and self._was_cut_short():
            return self.cannot_tell(Gap(mismatch.step, None, "the recording ends before this step"))
        return self.drift(mismatch)

    def _was_cut_short(self) -> bool:
        return not self.recording.is_complete and not self.diagnostics.mismatch

    def _overtaken(self, event: Event, by: StepRecord) -> None:
        """The run has drifted, but only what follows can tell a step that is missing from one that
        comes late. Serving is harmless, so it goes on, in any order."""
        late = event.step
        if event.is_end:
            mismatch = self._reordered(late, by)
        elif is_same_call(late, by) and not self._are_neighbours(late, by):
            mismatch = self._changed_into(late, by)
        else:
            mismatch = self.matcher.missing(late, self.matcher.summary(by))
        if not self.diagnostics.mismatch:
            self.diagnostics.mismatch, self._overtaking = mismatch, (late, by)
        self.order.skip_ordering(self.recording.records)

    def _are_neighbours(self, late: StepRecord, by: StepRecord) -> bool:
        return all(
            is_same_call(step, late)
            for step in self.matcher.unclaimed()
            if step.parent == late.parent and step.number < by.number
        )

    def _repeats_overtaker(self, request: StepRequest, late: StepRecord, by: StepRecord) -> bool:
        return (
            not self.matcher.is_claimed(late)
            and is_same_call(late, request)
            and by.request.digest == request.input.ref.digest
        )

    def _changed_into(self, step: StepRecord, other: StepRecord) -> Mismatch:
        return self.matcher.changed(step, self.matcher.between(step.request, other.request))

    def _reordered(self, late: StepRecord, by: StepRecord) -> Mismatch:
        missing = self.matcher.missing(late, self.matcher.summary(by))
        return msgspec.structs.replace(missing, reason="reordered")
