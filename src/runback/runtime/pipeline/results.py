"""Writes a step's result, and has the step wait until that is on disk.

On an event loop, other tasks continue during the commit, which they could not have done in an
unrecorded run. So a record is written again if the agent gets the result later than the record
says, gets it edited, or never gets it.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from runback.core.codec import Encoded, encode, encode_checked, parse
from runback.core.errors import Stop
from runback.core.log.vocabulary import COMPLETED_STATUSES, StepStatus
from runback.core.outcome import Outcome
from runback.core.replay.decision import Source
from runback.core.values.hashing import Value
from runback.core.values.rope import Rope
from runback.runtime.base.concurrency import SYNC, Concurrency
from runback.runtime.pipeline import in_flight
from runback.runtime.pipeline.intents import flush_intent
from runback.runtime.pipeline.records import facts_of, note_failure
from runback.runtime.state.call import QUESTIONS
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import Phase, StepState

_QUICK_READ = 5000
"""Microseconds. A read that was this quick last time gets no commit of its intent. That commit
would double its cost, and if the process dies, nothing is lost by not knowing of the read."""

_REFUSED = (Source.DENIED, Source.FALLBACK)
_IMMUTABLE = (str, bytes, int, type(None))


def write_result(
    run: RunContext,
    step: StepState,
    outcome: Outcome,
    io: Concurrency,
    *,
    ending: str | None = None,
    at: int | None = None,
) -> None:
    """Stages the record of a step whose function has returned or raised.

    `ending` says how a stream ended, and `at` is its time if that is not now.
    """
    if isinstance(outcome.error, SystemExit) and run.control.was_signalled:
        # A signal handler has ended the step, so this is not the function's own result.
        interrupt_step(run, step, outcome.error, outcome.value)
        return
    if io.has_loop and step.is_new:
        step.progress.has_waited = True
    has_raised = outcome.error is not None and ending != "returned"
    status: StepStatus
    if step.decision.source in _REFUSED:
        status = "denied"
    elif has_raised and isinstance(outcome.error, tuple(QUESTIONS)):
        status = "asked"
    elif has_raised or step.call.has_failed(outcome.value):
        status = "error"
    else:
        status = "ok"
    _write_outcome(run, step, status, outcome, ending, at)


async def commit_result(run: RunContext, step: StepState, io: Concurrency) -> None:
    """Returns once the result is on disk and the agent may see it."""
    progress = step.progress
    try:
        if progress.needs_commit and io.has_loop:
            await _commit_in_order(run, step, io)
        elif progress.needs_commit:
            run.recorder.commit()
        progress.needs_commit = False
    finally:
        progress.shared_output = None
        step.advance(Phase.CLOSED)
        in_flight.remove(run, step)


def end_step(
    run: RunContext,
    step: StepState,
    outcome: Outcome,
    *,
    ending: str | None = None,
    at: int | None = None,
) -> None:
    """Ends a step that gives the agent nothing new, and so need not wait for its commit."""
    write_result(run, step, outcome, SYNC, ending=ending, at=at)
    close_step(run, step)


def interrupt_step(
    run: RunContext, step: StepState, cause: BaseException, output: Any = None
) -> None:
    """Ends a step that was cancelled or stopped. `output` is as much of its result as there is."""
    status, ending = _status_after(cause, run, step)
    # What interrupted the step goes on, whether or not the record can be written.
    with suppress(Stop):
        _write_outcome(run, step, status, Outcome(output), ending, None)
        close_step(run, step)


def close_step(run: RunContext, step: StepState) -> None:
    step.advance(Phase.CLOSED)
    try:
        if step.progress.needs_commit:
            step.progress.needs_commit = False
            run.recorder.commit_soon()
    finally:
        in_flight.remove(run, step)


def revise_record(run: RunContext, step: StepState, *values: Value, **fields: Any) -> None:
    """Writes a finished step's record again, with other fields. The later record holds."""
    with run.control.lock:
        step.advance(step.phase, record=replace(step.record, **fields))
        run.recorder.write(step.record, values)


def _status_after(
    cause: BaseException, run: RunContext, step: StepState
) -> tuple[StepStatus, str | None]:
    """Returns the status and the ending of an interrupted step."""
    diagnostics = run.mode.diagnostics
    is_around_a_wait = step in run.control.in_flight.waiting_steps or step.call.kind == "agent"
    status: StepStatus
    if isinstance(cause, Stop) and diagnostics.withheld:
        status = "withheld"
    elif diagnostics.is_held and is_around_a_wait:
        status = "waiting"
    else:
        status = "cancelled"
    is_signal = isinstance(cause, KeyboardInterrupt) or run.control.was_signalled
    ending = "interrupted" if diagnostics.stopped or is_signal else None
    return status, ending


def _write_outcome(
    run: RunContext,
    step: StepState,
    status: StepStatus,
    outcome: Outcome,
    ending: str | None,
    at: int | None,
) -> None:
    if step.decision.wait or step.is_over:
        return
    for observe in run.extensions.before_result:
        observe(step)

    # Encoding can run the user's code, so it comes before the lock is taken.
    output, error = outcome
    parts: dict[str, Encoded] = {}
    if output is not None or status == "ok":
        parts["output"] = encode_checked(step.call.serialize(output))
        if step.call.may_edit_input and not isinstance(output, _IMMUTABLE):
            step.progress.shared_output = output, parts["output"]
    if error is not None:
        parts["error"] = encode_checked(error)
        run.control.recent_errors.append((step.number, error))
    edited = step.edits.finish(output) if step.edits else None
    facts = facts_of(step, output)
    if edited:
        parts["edits"] = encode_checked(edited)
    if step.edits and step.edits.before:
        facts["edited_from"] = step.edits.before
    if step.notes.printed:
        parts["printed"] = encode("".join(step.notes.printed))
    if ending:
        facts["ending"] = ending

    with run.control.lock:
        if step.progress.deferred_intent is not None:
            flush_intent(run, step)
        values: dict[str, Value] = {}
        fields: dict[str, Any] = {"facts": facts}
        for name, part in parts.items():
            values[name] = run.values.to_stored(Rope([part.data]), part.unserializable, name)
            fields[name] = values[name].ref
        if run.replayer and status in COMPLETED_STATUSES:
            _compare_with_recording(run, step, values)
        write_final_record(run, step, status, fields, tuple(values.values()), at)


def _compare_with_recording(run: RunContext, step: StepState, values: dict[str, Value]) -> None:
    """A recorded step whose function ran again has to end as it did."""
    assert run.replayer
    if step.recorded and not step.is_replayed:
        got = {name: parse(v.data) for name, v in values.items() if name in ("output", "error")}
        run.replayer.mode.check(step.recorded, got)


def write_final_record(
    run: RunContext,
    step: StepState,
    status: StepStatus,
    fields: dict[str, Any],
    values: tuple[Value, ...] = (),
    at: int | None = None,
) -> None:
    """Ends the step, and stages its record if the run needs one. The run's lock is held."""
    if step.is_over:
        return
    decision, record = step.decision, step.record
    if status != "ok":
        note_failure(run, step)
    if run.replayer and decision.recorded:
        run.replayer.note_step_ended(decision.recorded, step.caller.label)
    if not decision.is_new:
        step.advance(Phase.RECORDED)
        return

    ended = at or run.control.tick()
    elapsed = ended - record.started
    if ended - max(step.progress.function_started, record.started) < _QUICK_READ:
        run.recent.quick.add(record.name)
    else:
        run.recent.quick.discard(record.name)
    if run.settings.checkpoints.slower_than is not None:
        run.recent.schedule.ended(record.name, elapsed)
    for get_fields in run.extensions.result_fields:
        fields |= get_fields(step)
    if record.effect and "no_effect" in fields.get("facts", ()):
        facts = {name: value for name, value in fields["facts"].items() if name != "key"}
        fields |= {"effect": False, "facts": facts}
    has_waited = step.progress.has_waited
    record = replace(record, status=status, elapsed=elapsed, has_waited=has_waited, **fields)
    step.advance(Phase.RECORDED, record=record)
    run.recorder.write(record, values)
    # A recorded result is on disk already, in the run that it comes from.
    step.progress.needs_commit = decision.source is not Source.RECORDED


async def _commit_in_order(run: RunContext, step: StepState, io: Concurrency) -> None:
    """Returns results in the order in which they were written, each when the loop is idle."""
    control = run.control
    try:
        async with control.sequencer.queue("out"):
            await run.recorder.commit_async(io)
            if control.in_flight.tasks:
                await control.sequencer.wait()
    except Stop:
        raise
    except BaseException as cause:
        # The agent never gets the result, so the record must say that the step was cancelled.
        status, ending = _status_after(cause, run, step)
        facts = step.record.facts | {"ending": ending} if ending else step.record.facts
        note_failure(run, step)
        _end_record_now(run, step, status=status, facts=facts)
        with suppress(Stop):
            close_step(run, step)
        raise
    if edited := _edited_output(run, step):
        _end_record_now(run, step, edited, output=edited.ref)
        # This commit holds the loop, or the result could be edited yet again.
        run.recorder.commit()
    elif step.record.ended != control.latest:
        _end_record_now(run, step)


def _edited_output(run: RunContext, step: StepState) -> Value | None:
    """Returns the result as it now is, if another task has edited it since it was written."""
    if step.progress.shared_output is None:
        return None
    output, written = step.progress.shared_output
    current = encode_checked(step.call.serialize(output))
    if current.data == written.data:
        return None
    with run.control.lock:
        return run.values.to_stored(Rope([current.data]), current.unserializable, "output")


def _end_record_now(run: RunContext, step: StepState, *values: Value, **fields: Any) -> None:
    with run.control.lock:
        if not run.control.is_closed:
            elapsed = run.control.tick() - step.record.started
            revise_record(run, step, *values, elapsed=elapsed, **fields)
