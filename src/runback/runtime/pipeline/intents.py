"""Writes a step's intent: the record that says that the step is about to run.

An effect's intent is on disk before its function starts, so a crash never hides that the effect
may have taken place. A read's intent is only a help to whoever looks at a crashed run.

The functions here are called with the run's lock held.
"""

from __future__ import annotations

from msgspec.structs import replace

from runback.core.replay.decision import Source, WaitFor
from runback.core.values.hashing import Value
from runback.runtime.pipeline import in_flight
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState


def write_intent(run: RunContext, step: StepState, values: tuple[Value | None, ...] = ()) -> None:
    decision, request = step.decision, step.request
    was_deferred = step.progress.deferred_intent is not None
    step.progress.deferred_intent = None
    for get_fields in run.extensions.intent_fields:
        step.advance(step.phase, record=replace(step.record, **get_fields(step)))
    if step.parent and not request.is_part:
        # The effects around this step will run again in a replay, and read the clock again.
        for outer in step.parent.lineage():
            keep_readings(run, outer)
    run.recorder.write(step.record, values)
    if not step.does_new_work:
        return

    if decision.wait:
        run.recorder.commit()
    elif request.effect or "ruling" in step.notes.facts:
        step.progress.needs_commit = True
    elif decision.source is not Source.WITHHELD and request.name not in run.recent.quick:
        run.recorder.commit_soon()
    if decision.wait is not WaitFor.APPROVAL and not was_deferred:
        in_flight.add(run, step)


def defer_intent(run: RunContext, step: StepState, values: tuple[Value | None, ...]) -> None:
    """Keeps an effect's intent back until the store has said that the run need not pause."""
    step.progress.deferred_intent = values
    in_flight.add(run, step)


def flush_intent(run: RunContext, step: StepState) -> None:
    if step.progress.deferred_intent is not None:
        write_intent(run, step, step.progress.deferred_intent)


def keep_readings(run: RunContext, step: StepState) -> None:
    """Stores the clock and random values that were read inside a step that may run again."""
    while step.notes.readings:
        run.recorder.note("readings", step.notes.readings.pop(0))
