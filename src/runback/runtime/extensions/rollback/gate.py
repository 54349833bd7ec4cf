"""Undoes the effects from inside the replay that reaches their functions: at the last effect, or
failing that, wherever the replay ends."""

from __future__ import annotations

from contextlib import chdir, suppress

from runback.core.errors import Error, Stop
from runback.core.log.diagnostics import Mismatch
from runback.core.log.rollbacks import RollbackRequest
from runback.core.policy.guard_levels import refusal_in
from runback.core.replay.modes.rollback import RollbackMode
from runback.core.replay.outcomes import failed_early
from runback.runtime.base.concurrency import POLL_INTERVAL, SYNC, Concurrency, run_sync
from runback.runtime.extensions.rollback.protocol import undo_effects
from runback.runtime.state.effect_tracker import EffectTracker
from runback.runtime.state.run import Session
from runback.store.leases import Lease

_GLANCES_AT_OTHERS = 50


class RollbackGate:
    def __init__(
        self, session: Session, mode: RollbackMode, wish: RollbackRequest, lease: Lease
    ) -> None:
        self._session, self._mode, self._wish, self._lease = session, mode, wish, lease
        self._tracker = EffectTracker()
        self._has_begun = self._is_over = False
        session.scope.trackers = (self._tracker,)

    async def __call__(self, io: Concurrency) -> None:
        session = self._session
        # Effects that were in flight together are each a dead end of their own.
        for _ in range(_GLANCES_AT_OTHERS):
            if not (self._mode.wanted and session.tasks) or session.is_closed or io.blocks_loop:
                break
            await io.waiter().wait(POLL_INTERVAL)
        with session.lock:
            is_first, self._has_begun = not self._has_begun, True
        if is_first:
            await io.shielded(self._carry_out(io))
        # To stop now would tear down what the undo functions are using.
        while not (self._is_over or session.is_closed or io.blocks_loop):
            await io.waiter().wait(POLL_INTERVAL)

    def at_the_end(self) -> None:
        diagnostics = self._mode.diagnostics
        missing = None if self._has_begun else self._first_unreached()
        # What the kernel refused is no fault of the agent's, and is reported as such.
        if missing and diagnostics.agent_error and not refusal_in(diagnostics.agent_error):
            self._has_begun = self._is_over = True
            run = self._mode.recording.id
            error = failed_early(run, "rolled back", missing, diagnostics.agent_error)
            diagnostics.failure = diagnostics.failure or (error.message, error.hint)
            return
        has_left_by_itself = not diagnostics.stopped
        run_sync(self(SYNC))
        if has_left_by_itself:
            diagnostics.mismatch = diagnostics.mismatch or missing

    def _first_unreached(self) -> Mismatch | None:
        """The step that the agent did not get to, if it has yet to make a call whose undo only its
        own code can give."""
        mode, settings = self._mode, self._session.settings
        unmet = (step for step in mode.recording.records if step.number in mode.wanted)
        next_expected = mode.next_expected()
        if next_expected and any(not settings.tool(step.name).undo for step in unmet):
            return mode.matcher.missing(next_expected)
        return None

    async def _carry_out(self, io: Concurrency) -> None:
        session, diagnostics = self._session, self._mode.diagnostics
        session.acting.add(-1)
        try:
            if session.files:
                with suppress(Stop), session.lock:
                    session.files.go_on()
            is_blind = any(gap.kind == "file" for gap in diagnostics.gaps) and self._wish.dry_run
            given = self._wish, self._lease, session.settings, self._tracker.calls, io
            with chdir(session.directory):
                diagnostics.rollback = await undo_effects(*given, is_blind=is_blind)
        except Error as error:
            diagnostics.failure = error.message, error.hint
        finally:
            self._mode.halt("the rollback is over")
            session.acting.discard(-1)
            self._is_over = True
