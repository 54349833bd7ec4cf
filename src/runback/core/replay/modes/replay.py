"""The mode of a replay, and the base of every other mode that has a recording.

Each request must match a recorded step, and gets that step's result. `StepMatcher` finds the step,
and `ReplayOrder` says when its result may be returned. A request that matches nothing is drift. A
step whose result was not stored stops the replay as unverifiable.

Some matched steps are entered: their function runs again, and the steps inside it are matched one
by one. Otherwise the steps inside are skipped, and count as matched along with their parent.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from msgspec.structs import replace

from runback.core.codec import Tree, parse
from runback.core.compare.difference import first_difference
from runback.core.log import found_tools
from runback.core.log.diagnostics import Gap, StopReason
from runback.core.log.entries import END_OF_TIME, StepRecord
from runback.core.log.gaps import gaps_of, is_fully_stored, obstacle_to_replay
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest, is_same_call
from runback.core.log.timeline import is_within
from runback.core.log.vocabulary import COMPLETED_STATUSES
from runback.core.mismatch import Mismatch
from runback.core.policy import approvals
from runback.core.replay.checkpoint_skip import CheckpointSkip
from runback.core.replay.decision import Decision, Source
from runback.core.replay.matcher import StepMatcher
from runback.core.replay.modes.base import Mode
from runback.core.replay.order import GRACE, Event, ReplayOrder
from runback.core.settings import Settings


class ReplayMode(Mode):
    is_live = False

    def __init__(self, recording: Recording, settings: Settings) -> None:
        super().__init__(recording.id)
        self.recording = recording
        self.matcher = StepMatcher(recording, settings.volatile)
        resumes = [resume.started for resume in recording.timeline.resumes]
        self.order = ReplayOrder(recording.records, [recording.opening.started, *resumes])
        self.pending_skip: CheckpointSkip | None = None
        """The checkpoint that the agent's `restore()` is going to return."""
        self._setup: dict[int, StepRecord] = {}
        """After a skip to a checkpoint: the early steps that the agent may still ask for."""
        self._latest_matched = 0
        self._retries = {step.retry_of: step for step in recording.records if step.retry_of}
        self._due_retries: list[StepRecord] = []
        self._out_of_order: tuple[StepRecord, StepRecord] | None = None
        """The first step that did not come in time, and the step that came in its place."""

        optional = recording.timeline.optional
        self._mark_optional(step for step in recording.records if step.number in optional)
        # A resume records a retry at the end, but the agent took it where the failed step had been.
        void = {step.number for step in recording.every_step if step.is_void}
        self.order.skip_ordering(step for step in recording.records if step.retry_of in void)

    @property
    def is_frozen(self) -> bool:
        return True

    @property
    def allows_effects(self) -> bool:
        return False

    @property
    def is_on_course(self) -> bool:
        """Whether everything so far has gone as it did in the recording."""
        return not (self.diagnostics.stopped or self.diagnostics.mismatch)

    def run_id(self, number: int | None = None) -> str:
        return self.recording.owner_of(number or self._latest_matched)

    def epoch(self, number: int | None = None) -> int:
        if not number:
            following = next(self.matcher.unmatched(), None)
            number = following.number if following else END_OF_TIME
        return self.recording.timeline.epoch(number)

    def next_expected(self) -> StepRecord | None:
        """Returns the first recorded step that the agent still has to repeat."""
        return next(self.matcher.unmatched(), None)

    # Matching a request

    def decide(self, request: StepRequest) -> Decision:
        step = self._find(request)
        if step is None:
            return self.reject(request)
        if request.memory and self._has_other_memory(step, request):
            # Only running the tool shows whether the other data makes a difference.
            request = replace(request, must_run=True)
        return self._repeat(step, request)

    def _find(self, request: StepRequest) -> StepRecord | None:
        step = self.matcher.find(request)
        if self._setup and request.kind != "checkpoint":
            is_setup = step is not None and step.number in self._setup
            if not is_setup:
                # The agent is past its setup, so those steps must not match any later request.
                for unused in self._setup.values():
                    self.matcher.mark_matched(unused)
                self._setup.clear()
        return step

    def _has_other_memory(self, step: StepRecord, request: StepRequest) -> bool:
        # Data from a parallel tool, or from a file that has changed, says nothing about the code.
        if "parallel" in step.facts or self.diagnostics.changed_reads:
            return False
        return found_tools.has_other_memory(step, request.memory)

    def _repeat(self, step: StepRecord, request: StepRequest) -> Decision:
        """Returns the decision for a request that matches this recorded step."""
        enter = self.enters(step, request)
        self._mark_matched(step, enter=enter)
        replay = Decision(Source.RECORDED, step.number, step, is_new=False)
        if request.is_inferred and not step.is_replaced:
            # The agent's code has already run the tool. The next model request checks its result.
            return replay
        if enter:
            with_result = not found_tools.is_found(step)
            self.diagnostics.gaps += gaps_of(step, with_result=with_result)
            return replay._replace(source=Source.LIVE, facts=approvals.kept(step))
        if is_fully_stored(step):
            return replay
        if step.status == "withheld" and (self.has_fault or self.recording.is_accepted):
            # The fork has shown what it was made for, and the agent has repeated all of it.
            return self.halt(f"the fork ended at step {step.number}", StopReason.WITHHELD)
        self.diagnostics.gaps += gaps_of(step, with_result=False)
        obstacle = obstacle_to_replay(step)
        return self.cannot_tell(obstacle) if obstacle else replay

    def enters(self, step: StepRecord, request: StepRequest) -> bool:
        """Whether the step's function runs again.

        An effect is not entered, even if it was labelled as one only after the recording. The
        exception is a discovered tool, which then runs contained.
        """
        if "function" in step.facts and found_tools.has_finished(step):
            if found_tools.must_rerun(step):
                return True
            if request.must_run and not self.is_live:
                return not found_tools.reaches_out(step)
            if request.is_unlabelled:
                if step.origin == "override" or found_tools.reaches_out(step):
                    return False
                return self.matcher.has_model_call(step)
        return not request.effect and self.matcher.is_sub_agent(step)

    def _mark_matched(self, step: StepRecord, *, enter: bool) -> None:
        """Marks the step as matched. Unless it is entered, so are all the steps inside it."""
        matched = [step]
        self.order.begin(step)
        if not enter and step.number in self.matcher.children:
            skipped = list(self.matcher.descendants(step))
            self.order.skip_ordering(skipped)
            matched += skipped
        for each in matched:
            self.matcher.mark_matched(each)
            self._latest_matched = max(self._latest_matched, each.number)
        self.diagnostics.matched += len(matched)
        if self._out_of_order and self._out_of_order[0] is step and not self.diagnostics.stopped:
            # The step that seemed to be missing has come after all.
            self.diagnostics.mismatch = self._reordered(*self._out_of_order)

    def _mark_optional(self, steps: Iterable[StepRecord]) -> None:
        for step in steps:
            self.matcher.mark_optional(step)
            self.order.skip_ordering([step])

    def copies(self, served: StepRecord, tick: Callable[[], int]) -> Iterator[StepRecord]:
        """Yields the run's own records of the steps inside a replayed step. Only a fork has any."""
        return iter(())

    # Faults

    @cached_property
    def has_fault(self) -> bool:
        """Whether the run is a fork with a fault, or repeats one."""
        change = self.recording.launch.change
        return change is not None and "fault" in parse(change)

    def is_backing_off(self, task: str) -> bool:
        """Whether a sleep of this task is likely to be the pause after a fault."""
        first = self._first_faulted_step
        return first is not None and self.matcher.is_matched(first) and is_within(first.task, task)

    @cached_property
    def _first_faulted_step(self) -> StepRecord | None:
        return next((step for step in self.recording.records if "fault" in step.facts), None)

    # Starting from a checkpoint

    def prepare(self, skip: CheckpointSkip) -> None:
        """Arranges for the agent's `restore()` to return this checkpoint."""
        self.pending_skip = skip
        self.order.skip_ordering(skip.skipped)

    def apply_skip(self) -> None:
        """Passes over the steps before the checkpoint, now that the agent has its state."""
        skip = self.pending_skip
        assert skip
        self.pending_skip = None
        optional = [*skip.pending, *skip.setup]
        self._mark_optional(optional)
        self._setup = {step.number: step for step in skip.setup if step not in skip.pending}

        skipped = {step.number for step in skip.skipped} - {step.number for step in optional}
        for step in skip.skipped:
            if step.number in skipped:
                self.matcher.mark_matched(step)
        # The agent does not see a skipped model reply, so no step is inferred for its tool calls.
        records = self.recording.records
        self._mark_optional(step for step in records if step.facts.get("asked_in") in skipped)
        self.diagnostics.started_from = skip.checkpoint.number

    # Returning results in the recorded order

    def hold(self, step: StepRecord, task: str, alone: bool) -> float | None:
        """Returns how many seconds to wait for the other tasks, or None to return the result now.

        `alone` says that the only running tasks are this task and those that started it.
        """
        event = self.order.blocker(step)
        if event is None:
            return None
        if not alone or event.step.task not in (task, step.task):
            return self.order.timeout_for(event)
        if task:
            # A task that started this task could still start another.
            return GRACE / 8
        self.give_up(step)
        return self.hold(step, task, alone)

    def give_up(self, step: StepRecord) -> None:
        """Accepts that the event which this step waits for is not going to happen."""
        event = self.order.blocker(step)
        if event:
            self._note_out_of_order(event, step)

    def release(self, step: StepRecord) -> None:
        """Notes that the step's result has been returned to the agent."""
        self.order.end(step)
        if step.number in self._retries:
            self._due_retries.append(self._retries[step.number])

    def is_retry_due(self, task: str, alone: bool) -> bool:
        """Whether this task's next recorded step is the retry of a step that has just failed."""
        self._due_retries = [
            step for step in self._due_retries if not self.matcher.is_matched(step)
        ]
        if not self._due_retries:
            return False
        own = (step for step in self.matcher.unmatched() if alone or step.task == task)
        return next(own, None) in self._due_retries

    def cancellation(self, step: StepRecord) -> float | None:
        """Returns how many seconds to wait for the agent to cancel a step, as it did before.

        Returns None if the step was cancelled by whatever interrupted the whole run.
        """
        ended = step.ended or step.started
        agent_continued = any(other.started > ended for other in self.recording.records)
        if agent_continued or self.recording.is_complete:
            return GRACE + 2 * (ended - step.started) / 1e6
        return None

    # Finding and explaining drift

    def check(self, step: StepRecord, got: dict[str, Tree]) -> None:
        """Compares what an entered step returned or raised with the recording."""
        if found_tools.has_finished(step):
            # A discovered tool saw the current files, so its call judges a difference itself.
            return
        refs = step.result_refs
        if step.status not in COMPLETED_STATUSES or not all(map(self.recording.has, refs.values())):
            return
        expected = {name: self.recording.tree(ref) for name, ref in refs.items()}
        difference = first_difference(expected, got)
        if difference:
            self.drift(self.matcher.changed(step, difference))

    def conclude(self) -> None:
        if self.diagnostics.stopped or self.diagnostics.mismatch:
            return
        step = self.next_expected()
        if step:
            self.diagnostics.mismatch = self.matcher.missing(step)

    def drift(self, mismatch: Mismatch) -> Decision:
        """Stops the run. Only the first mismatch is reported."""
        if not self.diagnostics.mismatch:
            self.diagnostics.mismatch = mismatch
        return self.halt(str(self.diagnostics.mismatch), StopReason.DRIFT)

    def reject(self, request: StepRequest) -> Decision:
        """Stops the run at a request that matches no recorded step."""
        if self._out_of_order and self._asks_again_for(request, *self._out_of_order):
            self.diagnostics.mismatch = self._changed_into(*self._out_of_order)
        mismatch = self.matcher.explain(request)
        is_past_the_end = mismatch.reason == "extra" and mismatch.expected is None
        if is_past_the_end and not self.recording.is_complete and not self.diagnostics.mismatch:
            return self.cannot_tell(Gap(mismatch.step, None, "the recording ends before this step"))
        return self.drift(mismatch)

    def _note_out_of_order(self, event: Event, early: StepRecord) -> None:
        """Notes that the step `early` came before an event that it should have followed.

        That is drift, but only later requests can show whether the other step is missing or late.
        Replaying steps is harmless, so the run continues, and no longer enforces any order.
        """
        late = event.step
        if event.is_end:
            mismatch = self._reordered(late, early)
        elif is_same_call(late, early) and not self._are_neighbours(late, early):
            mismatch = self._changed_into(late, early)
        else:
            mismatch = self.matcher.missing(late, self.matcher.summary(early))
        if not self.diagnostics.mismatch:
            self.diagnostics.mismatch = mismatch
            self._out_of_order = late, early
        self.order.skip_ordering(self.recording.records)

    def _are_neighbours(self, late: StepRecord, early: StepRecord) -> bool:
        """Whether only calls of the same function lie between the two steps."""
        return all(
            is_same_call(step, late)
            for step in self.matcher.unmatched()
            if step.parent == late.parent and step.number < early.number
        )

    def _asks_again_for(self, request: StepRequest, late: StepRecord, early: StepRecord) -> bool:
        """Whether the request repeats `early`. Then its first call was really a changed `late`."""
        return (
            not self.matcher.is_matched(late)
            and is_same_call(late, request)
            and early.request.digest == request.input.ref.digest
        )

    def _changed_into(self, step: StepRecord, other: StepRecord) -> Mismatch:
        return self.matcher.changed(step, self.matcher.between(step.request, other.request))

    def _reordered(self, late: StepRecord, early: StepRecord) -> Mismatch:
        missing = self.matcher.missing(late, self.matcher.summary(early))
        return replace(missing, reason="reordered")
