"""Makes a task wait until its recorded answer is due."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, NoReturn

from runback.core.log.diagnostics import Gap, Mismatch
from runback.core.log.entries import StepRecord
from runback.core.replay.modes.base import ReplayMode
from runback.runtime.base.concurrency import Concurrency, Waiter
from runback.runtime.state.task import Scope

if TYPE_CHECKING:
    from runback.runtime.state.run import Session

_REACTION = 0.02


class Turns:
    def __init__(self, session: Session, mode: ReplayMode) -> None:
        self.mode = mode
        self._session = session
        self._waiters: dict[int, Waiter] = {}
        self._reacting: tuple[str | None, threading.Event] = None, threading.Event()
        self._reacting[1].set()

    async def wait(self, step: StepRecord, scope: Scope, io: Concurrency) -> None:
        while True:
            try:
                await self._until_due(step, scope, io)
                if not io.is_async:
                    self._give_way(scope.task)
                elif step.has_waited:
                    await self._session.settling.wait()
                return
            except BaseException as signal:
                # In the recording this answer arrived. A timeout that fires first does so only
                # because earlier answers came at once, and started its clock early.
                is_cancellation = type(signal).__name__ == "CancelledError"
                if not is_cancellation or not self.mode.is_on_course or self._session.is_closed:
                    raise

    async def _until_due(self, step: StepRecord, scope: Scope, io: Concurrency) -> None:
        session, order = self._session, self.mode.order
        while True:
            with session.lock:
                session.require_going()
                state = order.progress, scope.is_alone
                patience = self.mode.hold(step, scope.task, state[1])
                if patience is None:
                    return self.wake()
                waiter = self._waiters[step.number] = io.waiter()
            try:
                rang = await waiter.wait(patience)
            finally:
                self._waiters.pop(step.number, None)
            with session.lock:
                if not rang and state == (order.progress, scope.is_alone):
                    self.mode.give_up(step)

    def _give_way(self, task: str) -> None:
        """Gives the thread that got the last answer time to act on it."""
        other, has_moved_on = self._reacting
        if other != task and self._session.tasks:
            has_moved_on.wait(_REACTION)

    def moved_on(self, task: str | None) -> None:
        """The task has ended, or begun another step."""
        other, has_moved_on = self._reacting
        if other == task:
            has_moved_on.set()

    async def wait_to_be_cancelled(self, step: StepRecord, io: Concurrency) -> NoReturn:
        patience = self.mode.cancellation(step) if io.is_async else None
        if patience is not None:
            waiter = self._waiters[step.number] = io.waiter()
            try:
                while await waiter.wait(patience):
                    self._session.require_going()
                    waiter = self._waiters[step.number] = io.waiter()
            finally:
                self._waiters.pop(step.number, None)
        with self._session.lock:
            if patience is None:
                self.mode.cannot_tell(Gap(step.number, None, "the recording was interrupted here"))
            else:
                mismatch = Mismatch(step.number, "changed", "status", "cancelled", "ok", step.name)
                self.mode.drift(mismatch)
        self._session.stop()

    def release(self, step: StepRecord, task: str) -> None:
        if self._session.tasks:
            self._reacting = task, threading.Event()
        self.mode.release(step)
        self.wake()

    def wake(self) -> None:
        """Wakes those who need wait no longer. Called with the session's lock held."""
        for number, waiter in list(self._waiters.items()):
            if not self.mode.order.holds(number):
                waiter.ring()

    def wake_all(self) -> None:
        for waiter in list(self._waiters.values()):
            waiter.ring()
