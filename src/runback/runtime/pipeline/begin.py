"""The start of a step: its request, the decision about it, and its first record.

All of this is synchronous and happens under the run's lock, so step numbers follow the order of
the agent's calls.
"""

from __future__ import annotations

from runback.core.codec import encode
from runback.core.log.diagnostics import Gap
from runback.core.log.request import StepRequest
from runback.core.log.vocabulary import MARKER_KINDS, WORKSPACE
from runback.core.redaction import has_placeholder
from runback.core.replay.decision import Decision, Source, WaitFor
from runback.core.values.hashing import Value
from runback.runtime.base import call_sites
from runback.runtime.pipeline import intents
from runback.runtime.pipeline.recorded_results import call_as_approved
from runback.runtime.pipeline.records import follow_earlier_attempt, new_step_record
from runback.runtime.pipeline.results import close_step, write_final_record
from runback.runtime.state.call import Call
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import Phase, StepState
from runback.runtime.state.task import TaskContext

WAITS_BEFORE_RECORD = frozenset(
    {
        WaitFor.HISTORY,
        WaitFor.OPERATOR,
        WaitFor.PAUSE,
        WaitFor.GROUP_ROLLBACK,
        WaitFor.ROLLBACK_POINT,
    }
)
"""A step that waits for one of these gets no record until it has passed the gate."""


def begin_step(task: TaskContext, call: Call) -> StepState:
    """Starts a step. Follow it with `run_step` or `open_stream`."""
    run = task.run
    control, values = run.control, run.values
    step = StepState(call, task, task.step)
    for observe in run.extensions.on_call:
        observe(step)
    arguments = values.arguments.encode(call.name, call.input)

    with control.lock:
        if control.awaited_agent and not control.early_step:
            control.early_step = f"{call.name} at {call_sites.location()}"
        # An effect that is in flight may finish its own requests, even after a stop.
        if not (step.part_of and step.part_of.number in control.in_flight.effects):
            control.require_running()
        stored_input = values.to_stored(arguments.rope, arguments.unserializable, "input")
        step.request = _new_request(task, step, stored_input)
        for observe in run.extensions.before_decision:
            observe(step)
        apply_decision(run, step, run.mode.decide(step.request))

    follow_edits = step.notes.follow_memory or call.follow_edits
    step.edits = follow_edits(values.arguments, arguments)
    return step


def _new_request(task: TaskContext, step: StepState, stored_input: Value) -> StepRequest:
    """Combines what the call, the settings and the steps around it say."""
    call, tool, run = step.call, step.part_of, task.run
    rule = run.settings.tool(call.name)
    is_unlabelled = call.is_unlabelled and call.effect and not tool and not rule.is_label
    is_in_own_substitute = step.parent is not None and _is_substituting(step.parent, call.name)
    return StepRequest(
        kind=call.kind,
        name=call.name,
        input=stored_input,
        effect=tool.is_effect if tool else call.effect,
        task=task.label,
        parent=task.recorded_step if task.step else 0,
        can_simulate=call.simulate is not None,
        editable=call.editable,
        can_replace=call.can_be_replaced and not is_in_own_substitute,
        is_part=tool is not None,
        is_idempotent=call.is_idempotent or rule.idempotent,
        can_settle=call.can_be_replaced and bool(call.settle or rule.settle),
        scope=rule.scope or call.scope,
        version=call.version,
        source=call.source,
        is_question=call.is_question,
        is_inferred=call.is_inferred,
        is_permission=call.is_permission,
        is_approved="approved_in" in (call.per_run_facts or ()) and run.mode.is_live,
        time=run.control.tick(),
        is_unlabelled=is_unlabelled,
        changes_only_files=WORKSPACE in (rule.effect, call.undo),
        part_of=tool.number if tool else 0,
        pid=call.pid,
        is_remote=call.is_remote,
        memory=call.memory,
        object_data=step.notes.object_data,
        must_run=call.must_run,
        follows_live_write=call.follows_live_write,
        model_input=Value.of(encode(call.model_input)) if call.model_input else None,
    )


def _is_substituting(parent: StepState, tool: str) -> bool:
    """Whether the code is inside a tool's replacement or fallback, which may call the original."""
    for step in parent.lineage():
        if step.call.name == tool and step.decision.source in (Source.REPLACEMENT, Source.FALLBACK):
            return True
    return False


def apply_decision(run: RunContext, step: StepState, decision: Decision) -> None:
    """Acts on a decision as far as that needs no waiting. The run's lock is held."""
    step.advance(Phase.DECIDED, decision=decision)
    if decision.source is Source.NONE and decision.wait is None:
        run.control.stop()
    if run.replayer:
        run.replayer.note_step_began(step.request.task)
    for observe in run.extensions.after_decision:
        observe(step)

    # A run pauses only before a step of the agent's own that has never been begun.
    is_fresh = decision.source is Source.LIVE and not decision.wait and not decision.recorded
    is_real_call = step.call.kind not in MARKER_KINDS and not step.call.is_inferred
    can_pause = is_fresh and run.mode.is_live and step.is_at_top and is_real_call
    if can_pause and not step.request.effect:
        run.recorder.poll_now_and_then()
    if can_pause and (run.recorder.is_asked_to_pause or run.mode.diagnostics.is_paused):
        step.advance(Phase.DECIDED, decision=decision._replace(wait=WaitFor.PAUSE))
    elif decision.wait is None:
        for gate in run.extensions.optional_gates:
            if gate.applies(step):
                step.advance(Phase.DECIDED, decision=decision._replace(wait=gate.reason))
                break

    if step.decision.wait not in WAITS_BEFORE_RECORD:
        _write_first_record(run, step, must_poll=can_pause and step.request.effect)


def _write_first_record(run: RunContext, step: StepState, *, must_poll: bool) -> None:
    """An effect's intent is deferred if the step `must_poll` the store for a pause first."""
    decision, request = step.decision, step.request
    if decision.facts:
        step.notes.facts.update(decision.facts)
    if decision.source is Source.RECORDED and not decision.is_new:
        # Nothing is written, so the recorded step serves as the record.
        if run.mode.is_live or run.recent.failed:
            follow_earlier_attempt(run, step, None)
        step.advance(Phase.DECIDED, record=decision.recorded)
        if decision.wait is WaitFor.LIVE_COMPARE and request.input.ref.state:
            _require_no_placeholder(run, step)
        return

    sent = request.input
    was_amended = (
        "approved_by" in step.notes.facts and decision.recorded and decision.recorded.asked
    )
    if decision.edit or was_amended:
        sent = _change_call(run, step)
    schema = None
    if step.call.schema is not None:
        schema = run.values.redactor.redact_value(encode(step.call.schema))
    step.advance(Phase.DECIDED, record=new_step_record(run, step, sent, schema))
    if run.replayer and sent.ref.state and _sends_its_input(run, step):
        _require_no_placeholder(run, step)

    if decision.is_new and must_poll:
        intents.defer_intent(run, step, (request.input, sent, schema))
    elif decision.is_new:
        intents.write_intent(run, step, (request.input, sent, schema))
    if decision.source is Source.WITHHELD:
        write_final_record(run, step, "withheld", {})
        close_step(run, step)
        run.control.stop()


def _change_call(run: RunContext, step: StepState) -> Value:
    """Applies a fork's edit, or a person's, to the call. Returns the input that is really sent."""
    if step.decision.edit:
        step.call = step.call.with_model_edit(step.decision.edit)
    else:
        step.call = call_as_approved(run, step)
    arguments = run.values.arguments.encode(step.call.name, step.call.input)
    return run.values.to_stored(arguments.rope, arguments.unserializable, "input")


def _sends_its_input(run: RunContext, step: StepState) -> bool:
    """Whether the step is about to make its call for real."""
    decision = step.decision
    if step.call.kind in ("agent", *MARKER_KINDS):
        return False
    is_reentered = decision.recorded is not None and not (decision.is_new and run.mode.is_live)
    return decision.source is Source.LIVE and decision.wait is None and not is_reentered


def _require_no_placeholder(run: RunContext, step: StepState) -> None:
    """A placeholder is never sent. A live replay skips such a step, and any other run stops."""
    arguments = run.values.arguments.encode(step.call.name, step.call.input)
    if not has_placeholder(bytes(arguments.rope)):
        return
    gap = Gap(step.number, "input", "it would send a placeholder in place of a secret")
    if step.decision.wait is not WaitFor.LIVE_COMPARE:
        run.control.refuse(gap)
    run.mode.diagnostics.gaps.append(gap)
    step.advance(Phase.DECIDED, decision=step.decision._replace(wait=None))
