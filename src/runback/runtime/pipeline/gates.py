"""Takes a step through the gates that it has to wait at."""

from __future__ import annotations

from msgspec.structs import replace

from runback.core.replay.decision import Decision, Source, WaitFor
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.pipeline.begin import WAITS_BEFORE_RECORD, apply_decision
from runback.runtime.pipeline.intents import write_intent
from runback.runtime.pipeline.records import facts_of
from runback.runtime.pipeline.results import close_step
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import Phase, StepState


async def pass_gates(run: RunContext, step: StepState, io: Concurrency) -> None:
    """Returns once the step has a decision that waits for nothing."""
    while reason := step.decision.wait:
        step.advance(Phase.WAITING)
        try:
            decision = await run.extensions.gates[reason].resolve(step, io)
            with run.control.lock:
                _continue_after(reason, run, step, decision)
        except BaseException:
            # The journal already says all that is known of this step.
            close_step(run, step)
            raise


def _continue_after(
    reason: WaitFor, run: RunContext, step: StepState, decision: Decision | None
) -> None:
    if decision is None or reason in WAITS_BEFORE_RECORD:
        run.control.require_running()
        apply_decision(run, step, decision or run.mode.decide_anew(step.request))
    elif reason is WaitFor.APPROVAL and decision.source is Source.LIVE:
        # The step's intent replaces the record that asked for approval.
        run.control.require_running()
        intent = replace(step.record, status="unknown", facts=facts_of(step, None), files=None)
        step.advance(Phase.DECIDED, decision=decision, record=intent)
        write_intent(run, step)
    else:
        step.advance(Phase.DECIDED, decision=decision)
