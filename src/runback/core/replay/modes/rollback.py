"""The mode that finds undo functions: frozen replay as far as the last effect to be undone.

The agent is then still alive, with its clients open and its event loop running.
"""

from __future__ import annotations

from collections.abc import Iterable

from runback.core.log.gaps import obstacle_to_replay
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest
from runback.core.replay.decision import Decision, Source, WaitFor
from runback.core.replay.modes.replay import ReplayMode
from runback.core.settings import Settings


class RollbackMode(ReplayMode):
    def __init__(self, recording: Recording, settings: Settings, wanted: Iterable[int]) -> None:
        super().__init__(recording, settings)
        self.wanted = set(wanted)

    def decide(self, request: StepRequest) -> Decision:
        step = self.matcher.find(request)
        if step is None:
            return Decision(Source.NONE, is_new=False, wait=WaitFor.ROLLBACK_POINT)
        enter = self._enters(step, request)
        inside = () if enter else self.matcher.descendants(step)
        self.wanted -= {met.number for met in (step, *inside)}
        is_dead_end = step.status == "cancelled" or obstacle_to_replay(step) is not None
        if not self.wanted or (is_dead_end and not enter):
            return Decision(
                Source.NONE, step.number, step, is_new=False, wait=WaitFor.ROLLBACK_POINT
            )
        return self._repeat(step, request)
