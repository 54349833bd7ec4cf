"""Tells the run which of its steps are in flight, so that a stop or a rollback can wait."""

from __future__ import annotations

from runback.core.replay.sandbox import CONTAINED
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState


def add(run: RunContext, step: StepState) -> None:
    run.control.in_flight.steps.add(step)
    if step.request.effect and CONTAINED not in step.notes.facts:
        run.control.in_flight.effects.add(step.number)


def remove(run: RunContext, step: StepState) -> None:
    run.control.in_flight.steps.discard(step)
    run.control.in_flight.effects.discard(step.number)
