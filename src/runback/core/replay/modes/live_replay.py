"""The mode of a live replay: each recorded read is also asked of today's world.

The agent is still handed the recorded answer. So it stays on its course, and every read that has
drifted is found, not only the first.
"""

from __future__ import annotations

from runback.core.codec import Tree
from runback.core.compare.difference import first_difference
from runback.core.compare.volatile import Volatile
from runback.core.log import ledger
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.request import StepRequest
from runback.core.mismatch import Mismatch
from runback.core.policy import approvals
from runback.core.replay.decision import Decision, Source, WaitFor
from runback.core.replay.modes.replay import ReplayMode
from runback.core.settings import Settings


class LiveReplayMode(ReplayMode):
    is_frozen = False

    def __init__(self, recording: Recording, settings: Settings) -> None:
        super().__init__(recording, settings)
        self._volatile = settings.volatile

    def decide(self, request: StepRequest) -> Decision:
        if request.parent is None:
            if not (request.effect or self.policy.evaluate(request).reason):
                return Decision(Source.LIVE, is_new=False)
            reason = f"a read now calls {request.name}, which a live replay may not perform"
            return self.cannot_tell(Gap(None, None, reason))
        decision = super().decide(request)
        step = decision.recorded
        if decision.source is not Source.RECORDED or not step or not request.is_external_read:
            return decision
        if step.effect or step.origin in ("override", "simulated") or step.status == "denied":
            return decision
        is_whole = step.status != "cancelled" and step.facts.get("ending") != "abandoned"
        why = self.policy.evaluate(request).reason
        if approvals.is_edited(step):
            why = "was edited by a person"
        if not is_whole or any(map(ledger.may_have_acted, self.matcher.descendants(step))):
            why = "holds an effect" if is_whole else "has no whole answer to compare"
        if why:
            self.diagnostics.gaps.append(Gap(step.number, None, f"not asked again, as it {why}"))
            return decision
        return decision._replace(wait=WaitFor.LIVE_COMPARE)

    def compare(self, step: StepRecord, today: dict[str, Tree]) -> None:
        refs = {"output": step.output, "error": step.error}
        then = {name: self.recording.tree(ref) for name, ref in refs.items() if ref}
        if "http_status" in step.facts:
            then, today = _without_framing(then), _without_framing(today)
        self.diagnostics.probed.append(step.number)
        if ("error" in then) != ("error" in today):
            was, now = (side.get("error", side.get("output")) for side in (then, today))
            self.diagnostics.drifts.append(
                Mismatch(step.number, "world", "output", was, now, step.name)
            )
        elif found := first_difference(then, today, (), Volatile(step.name, self._volatile)):
            drift = Mismatch(step.number, "world", found.path, found.expected, found.got, step.name)
            self.diagnostics.drifts.append(drift)
        else:
            return
        self.diagnostics.today[step.number] = today


def _without_framing(answer: dict[str, Tree]) -> dict[str, Tree]:
    """Headers hold dates and request ids."""
    response = answer.get("output")
    kept = response and {key: response.get(key) for key in ("status", "body")}
    return {**answer, "output": kept}
