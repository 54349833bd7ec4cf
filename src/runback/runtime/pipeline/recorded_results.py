"""Gives the agent a recorded result, or the result that a person gave in its place."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from runback.core.codec import Tree, Undecodable, decode, join_path, parse, serialise
from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.outcome import Outcome
from runback.core.replay.decision import Source
from runback.core.values.hashing import Ref
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.pipeline.results import close_step, end_step, write_final_record
from runback.runtime.state.call import Call
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState

_COPIED_FIELDS = ("output", "error", "printed", "edits", "facts", "asked", "input")
"""What a fork's own record of a replayed step takes from the recorded one."""
_OF_ONE_TRY = frozenset(
    (
        *("key", "request_key", "idempotent", "reads_key", "stands_for", "other_input", "fault"),
        *("place", "parts_at", "defined_at"),
    )
)
"""The facts that such a record does not take, in a fork with a fault."""


async def wait_for_turn(run: RunContext, step: StepState, io: Concurrency) -> None:
    """Waits until the step may end: by the recorded order, or else until the loop is idle."""
    decision, recorded = step.decision, step.recorded
    if run.replayer is None or recorded is None:
        if step.progress.has_waited and run.control.in_flight.tasks:
            await run.control.sequencer.wait()
        return
    if recorded.status == "cancelled":
        # A sub-agent may have been cancelled after its function, while its record was committed.
        is_reentered = io.has_loop and not decision.is_new and "ending" not in recorded.facts
        if decision.source is Source.RECORDED or is_reentered:
            await run.replayer.wait_to_be_cancelled(recorded, io)
    if decision.source in (Source.RECORDED, Source.OVERRIDE):
        step.progress.has_waited = recorded.has_waited
    await run.replayer.wait_for_turn(recorded, step.caller, io)


def replayed_outcome(run: RunContext, step: StepState) -> Outcome:
    decision = step.decision
    if decision.source is Source.RECORDED:
        return recorded_outcome(run, step)
    assert decision.recorded and decision.result is not None
    return outcome_from_json(run, step, parse(decision.result), decision.recorded.output)


def recorded_outcome(run: RunContext, step: StepState) -> Outcome:
    call, recorded = step.call, step.recorded
    assert recorded
    # A result that a person gave only for the sake of an undo was never the agent's.
    stored = None if recorded.facts.get("result_for_undo") else recorded.output
    if recorded.facts.get("settled") == "person" and recorded.status != "error":
        given = _read(run, step, "output", stored, parse) if stored else None
        return outcome_from_json(run, step, given, None)

    output = None
    if stored:
        mapping = run.values.path_mapping
        deserialize = partial(call.deserialize_relocated, mapping) if mapping else call.deserialize
        output = _read(run, step, "output", stored, deserialize)
        if stored.state and output is not None:
            output = call.with_corrected_length(output)
    if "returns" in recorded.facts:
        # The function returned one of its own arguments, and the agent may rely on the identity.
        output = call.input.get(recorded.facts["returns"], output)
    if step.edits:
        step.edits.replayed_result = output

    error = _read(run, step, "error", recorded.error, decode) if recorded.error else None
    if error is not None:
        run.control.recent_errors.append((step.number, error))
    return Outcome(output, error)


def outcome_from_json(run: RunContext, step: StepState, given: Tree, like: Ref | None) -> Outcome:
    """Converts a person's JSON to a result, with the types of the result that it is `like`."""
    assert run.replayer and step.recorded
    recording, number = run.replayer.recording, step.recorded.number
    try:
        return Outcome(step.call.from_override(given, recording.tree_or_none(like)))
    except Undecodable as problem:
        place = f" at {problem.path}" if problem.path else ""
        run.control.fail(
            Error(
                f"The result does not fit step {number}{place}: {problem.reason}.",
                f"See its shape with: runback show {recording.id} {number}",
            )
        )
    except Error as error:
        run.control.fail(error)


def call_as_approved(run: RunContext, step: StepState) -> Call:
    """Returns the call with the arguments that a person approved in place of the agent's."""
    recorded = step.recorded
    assert recorded and recorded.asked
    asked = _read(run, step, "input", recorded.asked, parse)
    approved = _read(run, step, "input", recorded.input, parse)
    edits = {
        name: value for name, value in approved.items() if first_difference(asked[name], value)
    }
    try:
        arguments = decode(serialise(edits))
    except Undecodable as problem:
        refuse(run, step, join_path("input", problem.path), problem.reason)
    removed = asked.keys() - approved.keys()
    if required := removed.difference(step.call.optional_arguments()):
        reason = "the approval leaves this argument out, but the tool now requires it"
        refuse(run, step, f"input.{min(required)}", reason)
    call = step.call.with_arguments(arguments)
    return call.without_arguments(removed) if removed else call


def finish_replay(run: RunContext, step: StepState, outcome: Outcome | None) -> None:
    """Ends a replayed step. `outcome` is what the agent got, if it got anything."""
    if step.is_over:
        return
    decision, recorded = step.decision, step.recorded
    if decision.source is Source.OVERRIDE and outcome is not None:
        end_step(run, step, outcome)
        return
    assert recorded
    if recorded.edits:
        _repeat_edits(run, step, recorded, recorded.edits)
    if recorded.printed:
        text = _read(run, step, "printed", recorded.printed, decode)
        if text and run.output.echo:
            run.output.echo(text)
    for observe in run.extensions.after_replay:
        observe(step)

    with run.control.lock:
        fields = _copy_into_fork(run, step, recorded) if decision.is_new else {}
        write_final_record(run, step, recorded.status, fields)
    close_step(run, step)


def _repeat_edits(run: RunContext, step: StepState, recorded: StepRecord, stored: Ref) -> None:
    """Does again what the step's function did to its arguments and to other memory."""
    edits = step.edits
    edited = _read(run, step, "edited", stored, edits.decode if edits else decode)
    if not (edits and edited):
        return
    if name := edits.repeat(edited, recorded.facts.get("edited_from")):
        refuse(run, step, f"edited.{name}", "the step's edit to it cannot be repeated")


def _copy_into_fork(run: RunContext, step: StepState, recorded: StepRecord) -> dict[str, Any]:
    """Writes the steps inside the recorded one, and returns fields for the step's own record."""
    assert run.replayer
    for copy in run.replayer.mode.copies(recorded, run.control.tick):
        run.recorder.write(copy)
    fields = {name: getattr(recorded, name) for name in _COPIED_FIELDS}
    if step.call.per_run_facts:
        fields["facts"] = recorded.facts | step.call.per_run_facts
    if "stands_for" in step.notes.facts:
        # A retry gets the recorded result, but may have its own input and idempotency key.
        kept = {name: value for name, value in fields["facts"].items() if name not in _OF_ONE_TRY}
        own = {name: value for name, value in step.record.facts.items() if name in _OF_ONE_TRY}
        fields["facts"] = kept | own
        if not recorded.asked:
            del fields["input"], fields["asked"]
    return fields


def refuse(run: RunContext, step: StepState, path: str | None, reason: str) -> NoReturn:
    """Stops the run, because the recording lacks what this step needs."""
    run.control.refuse(Gap(step.number, path, reason))


def _read(
    run: RunContext, step: StepState, part: str, ref: Ref, deserialize: Callable[[bytes], Any]
) -> Any:
    assert run.replayer
    try:
        with run.control.lock:
            data = run.replayer.recording.read(ref)
        if data and ref.state and part == "printed":
            # A placeholder does no harm in text that is only shown.
            data = run.values.redactor.restore(data)[0]
        elif data and ref.state:
            data = run.values.restore_secrets(data, step.number, part)
        return deserialize(data)
    except Undecodable as problem:
        refuse(run, step, join_path(part, problem.path), problem.reason)
    except Error as error:
        run.control.fail(error)
