"""The mode of a fork of an imported run, in which a synthetic agent takes the agent's place.

The synthetic agent starts at the position, so nothing before the position is matched. It holds the
recorded conversation, and tells the mode which recorded step each of its requests stands for. It
has no tools: a call that the recording has no result for is withheld, even if it is a read.
"""

from __future__ import annotations

from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest
from runback.core.log.timeline import ancestors
from runback.core.replay.changes import Change
from runback.core.replay.decision import Decision, Source
from runback.core.replay.modes.fork import ForkMode
from runback.core.settings import Settings


class ImportedForkMode(ForkMode):
    def __init__(self, run: str, recording: Recording, settings: Settings, change: Change) -> None:
        super().__init__(run, recording, settings, change)
        self.offered: StepRecord | None = None
        """The recorded step that the next request stands for."""
        self.why_not = ""
        """The reason to record for the next request if it is withheld."""
        self.around = self._shared_parent(self._position)
        self.order.skip_ordering(recording.records)
        for step in recording.records:
            if step.number < change.at:
                self.matcher.mark_matched(step)

    def _find(self, request: StepRequest) -> StepRecord | None:
        step = self.offered
        self.offered = None
        if step:
            self.around = self._shared_parent(step)
        return step

    def _shared_parent(self, step: StepRecord) -> int:
        """Returns the innermost step around this step that began before the position, or 0.

        The synthetic agent opens no steps of its own, so all of its steps lie directly in those.
        """
        for ancestor in ancestors(self.recording.timeline.steps, step):
            if ancestor.number < self.change.at:
                return ancestor.number
        return 0

    def enters(self, step: StepRecord, request: StepRequest) -> bool:
        return False

    def _decide_live(self, request: StepRequest, number: int) -> Decision:
        ruling = self.policy.evaluate(request)
        is_replaced = request.name in self.change.tools and request.can_replace
        if request.kind == "model" or ruling.refuses or is_replaced:
            return super()._decide_live(request, number)
        if request.can_simulate and not ruling.needs_a_person:
            return Decision(Source.SIMULATION, number)
        return self._withhold(request, number)._replace(facts={"reason": self.why_not})
