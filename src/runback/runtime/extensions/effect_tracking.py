"""Collects the steps of an attempt, or of a run that may be rolled back, with their calls.

An undo function may need the objects that its effect was called with, which only the call holds.
"""

from __future__ import annotations

import sys

from runback.core.errors import Stop
from runback.runtime.base.concurrency import POLL_INTERVAL, Concurrency, is_on_loop
from runback.runtime.state.effect_tracker import EffectTracker
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.step import Phase, StepState


class _TrackingObserver(StepObserver):
    def __init__(self, run: RunContext) -> None:
        self._run = run

    def before_decision(self, step: StepState) -> None:
        """Ends a task that has outlived its attempt, before it can begin another effect."""
        has_outlived = any(tracker.is_closed for tracker in step.caller.trackers)
        if not (has_outlived and step.is_effect and step.is_at_top):
            return
        replayer = self._run.replayer
        if replayer and replayer.mode.matcher.find(step.request):
            return
        reason = f"the attempt that {step.call.name} belongs to is over"
        if is_on_loop():
            raise sys.modules["asyncio"].CancelledError(reason)
        raise Stop(reason)

    def after_decision(self, step: StepState) -> None:
        for tracker in step.caller.trackers:
            tracker.calls[step.number] = step.call if step.is_effect else None


_observers: RunLocal[_TrackingObserver] = RunLocal()


def new_tracker(run: RunContext) -> EffectTracker:
    """Returns a tracker, which collects the steps of each task whose context lists it."""
    with run.control.lock:
        if run not in _observers:
            _observers[run] = _TrackingObserver(run)
            run.extensions.add_observer(_observers[run])
    return EffectTracker()


async def close_tracker(run: RunContext, tracker: EffectTracker, io: Concurrency) -> None:
    """Waits for the tracked effects that are in flight, since an undo must not overtake its effect.

    A sync caller on an event loop cannot wait, as the effects would need that loop.
    """
    tracker.is_closed = True
    while not io.blocks_loop and _has_effect_in_flight(run, tracker):
        await io.waiter().wait(POLL_INTERVAL)


def _has_effect_in_flight(run: RunContext, tracker: EffectTracker) -> bool:
    with run.control.lock:
        return any(
            step.is_effect and step.number in tracker.calls and step.phase is not Phase.SUSPENDED
            for step in run.control.in_flight.steps
        )
