"""The mode of a rollback: a replay as far as the last effect that has to be undone.

Undo functions may need the agent's open clients and its event loop. So the rollback is carried out
at that step, while the agent is still running. If the replay cannot get that far, the rollback is
carried out at the step where it gets stuck.
"""

from __future__ import annotations

from collections.abc import Iterable

from runback.core.log.gaps import can_replay
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest
from runback.core.replay.decision import Decision, Source, WaitFor
from runback.core.replay.modes.replay import ReplayMode
from runback.core.settings import Settings

_ROLL_BACK = Decision(Source.NONE, is_new=False, wait=WaitFor.ROLLBACK_POINT)


class RollbackMode(ReplayMode):
    def __init__(self, recording: Recording, settings: Settings, wanted: Iterable[int]) -> None:
        super().__init__(recording, settings)
        self.wanted = set(wanted)
        """The effects to undo that the agent has not reached yet."""

    def decide(self, request: StepRequest) -> Decision:
        step = self.matcher.find(request)
        if step is None:
            return _ROLL_BACK
        enter = self.enters(step, request)
        self.wanted.discard(step.number)
        if not enter:
            self.wanted -= {inner.number for inner in self.matcher.descendants(step)}
        if self.wanted and (enter or can_replay(step)):
            return self._repeat(step, request)
        return _ROLL_BACK._replace(number=step.number, recorded=step)
