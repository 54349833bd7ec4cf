"""The mode of a fork of an imported run, in which a stand-in takes the agent's place.

The stand-in starts at the position, so nothing before it is matched. It has the recording's
conversation in hand, and says which recorded step each of its requests stands for. It has no
tools: what the recording cannot answer is withheld, even a read.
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
        """What to say of the next request if it is withheld."""
        self.around = self._shared_around(self._position)
        self.order.skip_ordering(recording.records)
        for step in recording.records:
            if step.number < change.at:
                self.matcher.claim(step)

    def _find(self, request: StepRequest) -> StepRecord | None:
        step, self.offered = self.offered, None
        self.around = self._shared_around(step) if step else self.around
        return step

    def _shared_around(self, step: StepRecord) -> int:
        """The stand-in opens no steps of its own, so it stays inside those before the position."""
        around = ancestors(self.recording.timeline.steps, step)
        return next((each.number for each in around if each.number < self.change.at), 0)

    def _enters(self, step: StepRecord, request: StepRequest) -> bool:
        return False

    def _live(self, request: StepRequest, number: int) -> Decision:
        ruling = self.policy.evaluate(request)
        is_replaced = request.name in self.change.tools and request.can_replace
        if request.kind == "model" or ruling.refuses or is_replaced:
            return super()._live(request, number)
        if request.can_simulate and not ruling.needs_a_person:
            return Decision(Source.SIMULATION, number)
        return self._withhold(request, number)._replace(facts={"reason": self.why_not})
