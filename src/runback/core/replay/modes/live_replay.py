"""The mode of a live replay: each recorded read also runs live, and the results are compared.

The agent still gets the recorded result. So it keeps to its recorded course, and the replay finds
every read that has drifted, not only the first.
"""

from __future__ import annotations

from runback.core.codec import Tree
from runback.core.compare.difference import Difference, first_difference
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
            return self._decide_inside_live_read(request)
        decision = super().decide(request)
        step = decision.recorded
        if decision.source is not Source.RECORDED or not step or not request.is_external_read:
            return decision
        if step.effect or step.is_replaced or step.status == "denied":
            return decision
        obstacle = self._obstacle_to_comparing(step, request)
        if obstacle:
            reason = f"not run live, because it {obstacle}"
            self.diagnostics.gaps.append(Gap(step.number, None, reason))
            return decision
        return decision._replace(wait=WaitFor.LIVE_COMPARE)

    def _decide_inside_live_read(self, request: StepRequest) -> Decision:
        if request.effect or self.policy.evaluate(request).reason:
            reason = f"a read now calls {request.name}, which a live replay may not perform"
            return self.cannot_tell(Gap(None, None, reason))
        return Decision(Source.LIVE, is_new=False)

    def _obstacle_to_comparing(self, step: StepRecord, request: StepRequest) -> str:
        """Returns why the read must not run live, in words that follow "it", or an empty string."""
        if step.status == "cancelled" or step.facts.get("ending") == "abandoned":
            return "has no complete result to compare"
        if any(map(ledger.may_have_acted, self.matcher.descendants(step))):
            return "holds an effect"
        if approvals.is_edited(step):
            return "was edited by a person"
        return self.policy.evaluate(request).reason

    def compare(self, step: StepRecord, live: dict[str, Tree]) -> None:
        """Compares a read's live `output` or `error` with the recorded one."""
        recorded = {name: self.recording.tree(ref) for name, ref in step.result_refs.items()}
        if "http_status" in step.facts:
            recorded = _without_headers(recorded)
            live = _without_headers(live)
        self.diagnostics.probed.append(step.number)
        found: Difference | None
        if ("error" in recorded) != ("error" in live):
            found = Difference("output", _error_or_output(recorded), _error_or_output(live))
        else:
            found = first_difference(recorded, live, (), Volatile(step.name, self._volatile))
        if found:
            drift = Mismatch(step.number, "world", found.path, found.expected, found.got, step.name)
            self.diagnostics.drifts.append(drift)
            self.diagnostics.today[step.number] = live


def _error_or_output(result: dict[str, Tree]) -> Tree:
    return result.get("error", result.get("output"))


def _without_headers(result: dict[str, Tree]) -> dict[str, Tree]:
    """Headers hold dates and request ids, which differ every time."""
    response = result.get("output")
    if response:
        response = {key: response.get(key) for key in ("status", "body")}
    return {**result, "output": response}
