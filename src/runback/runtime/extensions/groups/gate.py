"""Keeps a run from taking its next step while its group is being rolled back."""

from __future__ import annotations

from typing import Literal

from runback.core.errors import Error
from runback.core.log.vocabulary import MARKER_KINDS
from runback.core.replay.decision import Decision, Source, WaitFor
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions.waiting import pause
from runback.runtime.state.extension_points import Gate
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState
from runback.store import groups

_POLL_SECONDS = 0.05
_SECONDS_UNATTENDED = 2.0
_SECONDS_BLOCKING = 10.0


class GroupRollbackGate(Gate):
    reason = WaitFor.GROUP_ROLLBACK

    def __init__(self, run: RunContext) -> None:
        self._run = run

    def applies(self, step: StepState) -> bool:
        # A step that is in flight may finish, and a marker cannot wait and reaches nobody.
        is_fresh = step.decision.source is Source.LIVE and step.recorded is None
        can_wait = is_fresh and step.is_at_top and step.call.kind not in MARKER_KINDS
        return can_wait and self._rollback() is not None

    async def resolve(self, step: StepState, io: Concurrency) -> Decision:
        """Pauses the run instead of waiting in two cases.

        A rollback that nobody is carrying out may stay so for long. And a rollback whose undos
        call this process needs the event loop that a sync wait would block.
        """
        seconds_unattended = seconds_blocking = 0.0
        while rollback := self._rollback():
            if rollback == "interrupted":
                seconds_unattended += _POLL_SECONDS
            else:
                seconds_unattended = 0.0
            if io.blocks_loop:
                seconds_blocking += _POLL_SECONDS
            if seconds_unattended > _SECONDS_UNATTENDED or seconds_blocking > _SECONDS_BLOCKING:
                await pause(self._run, step, io)
            self._run.control.require_running()
            await io.waiter().wait(_POLL_SECONDS)
        return step.decision._replace(wait=None)

    def _rollback(self) -> Literal["running", "interrupted"] | None:
        """The state of the group's rollback, if there is one."""
        store = self._run.recorder.store
        try:
            with unrecorded():
                group = groups.group_of(store, self._run.id)
                if group and groups.coordinator_of(store, group):
                    return "running"
        except Error as error:
            self._run.control.fail(error)
        return "interrupted" if group and group.decision else None
