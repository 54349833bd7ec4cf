"""The mode of a fork whose only change is that the agent no longer does what was recorded.

Such an agent may ask for the same reads in another order, or more often. Of the recorded calls with
the same input, it gets the one that came after the same effects as the fork has made. A call that
has been used up answers again, unless an effect may have changed its result.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest
from runback.core.replay.acting import acting_tools, acts
from runback.core.replay.changes import Change
from runback.core.replay.decision import Decision, Source
from runback.core.replay.modes.fork import ForkMode
from runback.core.settings import Settings

_READ_KINDS = ("tool", "http", "retrieval")
_MAX_REPEATS = 3
"""An agent that polls would otherwise wait for ever on the recording's last answer."""


class DriftForkMode(ForkMode):
    def __init__(self, run: str, recording: Recording, settings: Settings, change: Change) -> None:
        super().__init__(run, recording, settings, change)
        tools = acting_tools(recording.records)
        self._recorded_effects = [step for step in recording.records if acts(step, tools)]
        self._reads: dict[tuple[object, ...], list[StepRecord]] = defaultdict(list)
        for step in recording.records:
            is_read = step.kind in _READ_KINDS and not acts(step, tools)
            if is_read and not self.matcher.has_model_call(step):
                self._reads[step.parent, step.kind, step.name].append(step)
        self._repeats: Counter[int] = Counter()
        self._has_new_effect = False

    def _decide_unchanged(
        self, request: StepRequest, step: StepRecord | None, number: int
    ) -> Decision:
        answer = self._best_answer(request, step)
        if answer is not step:
            self._diverge()
        decision = super()._decide_unchanged(request, answer, number)
        if decision.source is not Source.RECORDED:
            self._note_applied(["code"], number)
            is_known_read = (request.parent, request.kind, request.name) in self._reads
            if request.effect and not is_known_read:
                self._has_new_effect = True
        return decision

    def _best_answer(self, request: StepRequest, step: StepRecord | None) -> StepRecord | None:
        """`step` is the earliest recorded call that matches the request and is still unused."""
        if request.is_inferred:
            return step
        reads = self._reads.get((request.parent, request.kind, request.name), [])
        equal = [read for read in reads if self.matcher.agrees(read, request)]
        if step and len(equal) < 2:
            return step
        current = [read for read in equal if self._follows_same_effects(read)]
        unused = [read for read in current if not self.matcher.is_matched(read)]
        if unused:
            return step if step in unused else unused[0]
        if not current or self._has_new_effect:
            return step
        latest = current[-1]
        if latest.status != "ok" or self._repeats[latest.number] >= _MAX_REPEATS:
            return step
        self._repeats[latest.number] += 1
        return latest

    def _follows_same_effects(self, read: StepRecord) -> bool:
        """Whether the fork has made just those recorded effects that came before this read."""
        return all(
            self.matcher.is_matched(effect) == (effect.number < read.number)
            for effect in self._recorded_effects
        )
