"""The mode of a new run: every step that the policy allows runs live."""

from __future__ import annotations

from runback.core.log.request import StepRequest
from runback.core.replay.decision import Decision, Source
from runback.core.replay.modes.base import Mode


class RecordMode(Mode):
    # Plain attributes, because the guard reads them whenever the agent opens a file or a socket.
    is_frozen = False
    allows_effects = True

    def decide(self, request: StepRequest) -> Decision:
        has_policy = self.policy.version is not None
        if has_policy or request.is_question or self.unresolved_effects:
            return self.decide_anew(request)
        self._count += 1
        return Decision(Source.LIVE, self._count)
