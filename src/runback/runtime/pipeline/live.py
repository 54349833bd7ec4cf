"""What has to happen between the decision to run a step's function and its start.

On an event loop, a worker thread commits the intent while other tasks continue. So that this does
not change a race, functions still start in the order of their calls.
"""

from __future__ import annotations

from runback.core.replay.decision import Source, WaitFor
from runback.runtime.base.clock import now
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.pipeline import in_flight
from runback.runtime.pipeline.denials import recheck_policy
from runback.runtime.pipeline.gates import pass_gates
from runback.runtime.pipeline.intents import write_intent
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import Phase, StepState


async def prepare_to_run(run: RunContext, step: StepState, io: Concurrency) -> None:
    """Returns once the intent is on disk, where one is needed, and the function may start."""
    progress = step.progress
    has_intent = progress.needs_commit or progress.deferred_intent is not None
    # A sub-agent is entered at once, as in a replay. The steps inside it keep their order.
    if io.has_loop and (has_intent or step.call.kind != "agent"):
        async with run.control.sequencer.queue("in"):
            await _commit_intent_async(run, step, io)
    elif has_intent:
        _commit_intent(run, step)
    if not step.request.effect:
        progress.function_started = now()
    if step.decision.wait:
        await pass_gates(run, step, io)

    for observe in run.extensions.before_function:
        observe(step)
    if run.recent.model_interval and step.call.kind == "model":
        await _keep_model_interval(run, step, io)
    if io.has_loop and step.edits:
        recheck_policy(run, step, step.edits.edited_before_start())


def _commit_intent(run: RunContext, step: StepState) -> None:
    if step.progress.deferred_intent is not None:
        run.recorder.poll()
        _write_intent_or_pause(run, step)
    if step.progress.needs_commit:
        step.progress.needs_commit = False
        run.recorder.commit()


async def _commit_intent_async(run: RunContext, step: StepState, io: Concurrency) -> None:
    if step.progress.deferred_intent is not None:
        await run.recorder.poll_async(io)
        _write_intent_or_pause(run, step)
    if step.progress.needs_commit:
        step.progress.needs_commit = False
        await run.recorder.commit_async(io)


def _write_intent_or_pause(run: RunContext, step: StepState) -> None:
    """An effect's last check for a pause. A paused effect leaves no trace in the journal."""
    with run.control.lock:
        values = step.progress.deferred_intent
        if values is None:
            # The run's end has written the intent meanwhile.
            return
        if run.recorder.is_asked_to_pause or run.mode.diagnostics.is_paused:
            step.progress.deferred_intent = None
            step.advance(Phase.DECIDED, decision=step.decision._replace(wait=WaitFor.PAUSE))
            in_flight.remove(run, step)
        else:
            write_intent(run, step, values)


async def _keep_model_interval(run: RunContext, step: StepState, io: Concurrency) -> None:
    """Spaces out an experiment's live model calls, to stay within the provider's rate limit."""
    if step.decision.source is not Source.LIVE:
        return
    recent = run.recent
    with run.control.lock:
        time = run.control.tick()
        slot = max(recent.next_model_call, time) + int(recent.model_interval * 1e6)
        recent.next_model_call = slot
    await io.waiter().wait((slot - time) / 1e6)
