"""Runs a rollback's undo functions.

They may need the agent's open clients, so the agent is first replayed up to its last effect. If
the replay ends earlier, they run at that point.
"""

from __future__ import annotations

from contextlib import chdir, suppress
from typing import NoReturn

from runback.core.errors import Error, Stop
from runback.core.log.rollbacks import RollbackRequest
from runback.core.mismatch import Mismatch
from runback.core.policy.guard_levels import refusal_in
from runback.core.replay.decision import WaitFor
from runback.core.replay.modes.rollback import RollbackMode
from runback.core.replay.outcomes import failed_early
from runback.runtime.base.concurrency import POLL_INTERVAL, SYNC, Concurrency, run_sync
from runback.runtime.extensions.effect_tracking import new_tracker
from runback.runtime.extensions.rollback.protocol import undo_effects
from runback.runtime.extensions.workspace.observer import workspace_of
from runback.runtime.state.extension_points import Gate, StepObserver
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState
from runback.runtime.state.task import main_task
from runback.store.leases import Lease

_MAX_POLLS_FOR_OTHER_TASKS = 50


class RollbackGate(Gate, StepObserver):
    reason = WaitFor.ROLLBACK_POINT

    def __init__(
        self, run: RunContext, mode: RollbackMode, request: RollbackRequest, lease: Lease
    ) -> None:
        self._run = run
        self._mode = mode
        self._request = request
        self._lease = lease
        self._has_begun = False
        self._is_over = False
        self._tracker = new_tracker(run)
        main_task(run).trackers = (self._tracker,)

    async def resolve(self, step: StepState, io: Concurrency) -> NoReturn:
        await self._roll_back_once(io)
        self._run.control.stop()

    def on_run_end(self) -> None:
        diagnostics = self._mode.diagnostics
        missing = None if self._has_begun else self._first_unreached()
        # What the kernel refused is no fault of the agent's, and is reported as such.
        if missing and diagnostics.agent_error and not refusal_in(diagnostics.agent_error):
            self._has_begun = self._is_over = True
            run_id = self._mode.recording.id
            error = failed_early(run_id, "rolled back", missing, diagnostics.agent_error)
            diagnostics.failure = diagnostics.failure or (error.message, error.hint)
            return
        has_ended_by_itself = not diagnostics.stopped
        run_sync(self._roll_back_once(SYNC))
        if has_ended_by_itself:
            diagnostics.mismatch = diagnostics.mismatch or missing

    async def _roll_back_once(self, io: Concurrency) -> None:
        """Effects that were in flight together each arrive here, in their own tasks."""
        control = self._run.control
        for _ in range(_MAX_POLLS_FOR_OTHER_TASKS):
            others_may_come = self._mode.wanted and control.in_flight.tasks
            if not others_may_come or control.is_closed or io.blocks_loop:
                break
            await io.waiter().wait(POLL_INTERVAL)
        with control.lock:
            is_first, self._has_begun = not self._has_begun, True
        if is_first:
            await io.shielded(self._undo(io))
        # To stop now would tear down what the undo functions are using.
        while not (self._is_over or control.is_closed or io.blocks_loop):
            await io.waiter().wait(POLL_INTERVAL)

    def _first_unreached(self) -> Mismatch | None:
        """The step that the agent did not reach, if a later effect's undo is only in its code."""
        mode, settings = self._mode, self._run.settings
        unreached = (step for step in mode.recording.records if step.number in mode.wanted)
        expected = mode.next_expected()
        if expected and any(not settings.tool(step.name).undo for step in unreached):
            return mode.matcher.missing(expected)
        return None

    async def _undo(self, io: Concurrency) -> None:
        run, diagnostics = self._run, self._mode.diagnostics
        run.control.in_flight.is_rolling_back = True
        try:
            if workspace := workspace_of(run):
                with suppress(Stop), run.control.lock:
                    workspace.snapshot_before_live_step()
            was_refused_a_file = any(gap.kind == "file" for gap in diagnostics.gaps)
            with chdir(run.directory):
                diagnostics.rollback = await undo_effects(
                    self._request,
                    self._lease,
                    run.settings,
                    self._tracker.calls,
                    io,
                    trusts_recording=was_refused_a_file and self._request.dry_run,
                )
        except Error as error:
            diagnostics.failure = error.message, error.hint
        finally:
            self._mode.halt("the rollback is over")
            run.control.in_flight.is_rolling_back = False
            self._is_over = True
