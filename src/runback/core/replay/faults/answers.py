"""Finds the recorded step that can answer a request, in a fork whose agent repeats its calls."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from runback.core.codec import Tree, parse
from runback.core.log.entries import StepRecord
from runback.core.log.gaps import can_replay
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest
from runback.core.log.timeline import ancestors
from runback.core.replay.faults.kinds import Fault
from runback.core.replay.faults.retries import is_same_request
from runback.core.replay.faults.staleness import may_show
from runback.core.replay.faults.words import request_title, stems, title_of
from runback.core.replay.matcher import StepMatcher

_UNDOING_WORDS = stems(
    "cancel cancellation undo revert reverse reversal rollback void release refund delete remove "
    "unbook unreserve restore restock compensate abort"
)


class RecordedAnswers:
    def __init__(self, recording: Recording, matcher: StepMatcher, fault: Fault) -> None:
        self._recording = recording
        self._matcher = matcher
        self._target = recording.step(fault.step)
        self._effects = {number: recording.timeline.steps[number] for number in fault.effects}
        self._taken_place: Counter[int] = Counter()
        self._calls: dict[tuple[object, ...], list[StepRecord]] = defaultdict(list)
        for step in recording.records:
            if can_replay(step) and recording.has(step.request):
                self._calls[step.parent, step.kind, step.name].append(step)

    def aim_at(self, number: int) -> None:
        """Makes another step the faulted one."""
        self._target = self._recording.step(number)

    def repeated_by(self, request: StepRequest) -> StepRecord | None:
        """Returns the step that the request repeats, if the matcher has found none for it."""
        calls = self._calls.get((request.parent, request.kind, request.name), [])
        used = [step for step in reversed(calls) if self._matcher.is_matched(step)]
        for step in used:
            if step.request.digest == request.input.ref.digest:
                return step
        asked = parse(request.input.data)
        unused = [step for step in calls if not self._matcher.is_matched(step)]
        for step in (*unused, *used):
            if is_same_request(self._input(step), asked):
                return step
        return None

    def similar_effect(self, request: StepRequest) -> StepRecord | None:
        """Returns an effect that is still to come, and differs only in its arguments."""
        for step in self._calls.get((request.parent, request.kind, request.name), []):
            if self._matcher.is_matched(step) or not self.acts(step):
                continue
            if step.kind == "tool":
                return step
            is_request = step.kind == "http"
            if is_request and self._input(step).get("url") == parse(request.input.data).get("url"):
                return step
        return None

    def is_undo(self, request: StepRequest) -> bool:
        """Whether a new effect is named for taking something back, as no recorded effect is."""
        if request.kind == "http":
            title = request_title(parse(request.input.data))
        elif request.kind == "tool" and request.can_replace and not request.is_unlabelled:
            title = request.name
        else:
            return False
        words = stems(title) & _UNDOING_WORDS
        for effect in self._effects.values():
            for step in (effect, *ancestors(self._recording.timeline.steps, effect)):
                words -= stems(title_of(self._recording, step))
        return request.effect and bool(words)

    def is_target(self, step: StepRecord) -> bool:
        """Whether the step is the faulted one, or the same call made at another time."""
        target = self._target
        if target is None or (step.kind, step.name) != (target.kind, target.name):
            return False
        return step.request.digest == target.request.digest

    def acts(self, step: StepRecord) -> bool:
        """Whether the step, or a step inside it, changed something outside the agent."""
        return any(self._effects_in(step))

    def note_taken_place(self, step: StepRecord, *, with_inner: bool) -> None:
        for effect in self._effects_in(step):
            if with_inner or effect is step:
                self._taken_place[effect.number] += 1

    def that_still_holds(self, read: StepRecord) -> StepRecord | None:
        """Returns the read, or the same read from a time when the effects were as they now are."""
        calls = self._calls.get((read.parent, read.kind, read.name), [])
        same = [step for step in reversed(calls) if step.request.digest == read.request.digest]
        return next((step for step in (read, *same) if not self._is_stale(step)), None)

    def _is_stale(self, read: StepRecord) -> bool:
        for effect in self._effects.values():
            count = self._taken_place[effect.number]
            if effect.started > read.started:
                differs = count > 0
            else:
                # An effect of another task may only be late.
                is_due = effect is self._target or effect.task == read.task
                differs = count > 1 or (count == 0 and is_due)
            is_own_part = effect.number == read.parent and count <= 1
            if differs and not is_own_part and may_show(self._recording, read, effect):
                return True
        return False

    def _effects_in(self, step: StepRecord) -> Iterator[StepRecord]:
        for each in (step, *self._matcher.descendants(step)):
            if each.number in self._effects:
                yield each

    def _input(self, step: StepRecord) -> Tree:
        return self._recording.tree(step.request)
