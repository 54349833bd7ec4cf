"""Returns recorded results in their recorded order, so that a race has the same winner.

The mode knows the order. This module does the waiting: a task whose result is not due yet sleeps
until another task makes progress, or until the mode gives up on the event that it is waiting for.
"""

from __future__ import annotations

import threading
from typing import NoReturn

from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.mismatch import Mismatch
from runback.core.replay.modes.replay import ReplayMode
from runback.runtime.base.concurrency import Concurrency, Waiter
from runback.runtime.state.control import RunControl
from runback.runtime.state.step import CallingTask

_REACTION_SECONDS = 0.02
"""How long a thread gets to act on its result before another thread is given the next one."""


class Replayer:
    def __init__(self, mode: ReplayMode, control: RunControl) -> None:
        self.mode = mode
        self.recording = mode.recording
        self._control = control
        self._tasks = control.in_flight.tasks
        self._waiters: dict[int, Waiter] = {}
        self._reacting_task: str | None = None
        """The task that got the latest result."""
        self._has_reacted = threading.Event()
        self._has_reacted.set()
        control.wake_waiters = self.wake_all

    async def wait_for_turn(self, step: StepRecord, caller: CallingTask, io: Concurrency) -> None:
        """Returns once everything that preceded this step's end has happened again."""
        while True:
            try:
                await self._wait_until_due(step, caller, io)
                if io.is_async and step.has_waited:
                    await self._control.sequencer.wait()
                elif not io.is_async and self._tasks and self._reacting_task != caller.label:
                    self._has_reacted.wait(_REACTION_SECONDS)
                return
            except BaseException as signal:
                # The step finished in the recording, so a cancellation is ignored. Timeouts can
                # fire early in a replay, because earlier steps return at once.
                is_cancellation = type(signal).__name__ == "CancelledError"
                if not is_cancellation or not self.mode.is_on_course or self._control.is_closed:
                    raise

    async def _wait_until_due(self, step: StepRecord, caller: CallingTask, io: Concurrency) -> None:
        control, order = self._control, self.mode.order
        while True:
            with control.lock:
                control.require_running()
                progress, is_alone = order.progress, self._tasks.keys() <= caller.lineage
                timeout = self.mode.hold(step, caller.label, is_alone)
                if timeout is None:
                    if self._waiters:
                        self._wake_those_due()
                    return
                waiter = self._waiters[step.number] = io.waiter()
            try:
                was_woken = await waiter.wait(timeout)
            finally:
                self._waiters.pop(step.number, None)
            with control.lock:
                is_alone_now = self._tasks.keys() <= caller.lineage
                if not was_woken and order.progress == progress and is_alone_now == is_alone:
                    self.mode.give_up(step)

    async def wait_to_be_cancelled(self, step: StepRecord, io: Concurrency) -> NoReturn:
        """For a step that was cancelled in the recording. If it is not again, the run stops."""
        timeout = self.mode.cancellation(step) if io.is_async else None
        if timeout is None:
            self._control.refuse(Gap(step.number, None, "the recording was interrupted here"))
        waiter = self._waiters[step.number] = io.waiter()
        try:
            while await waiter.wait(timeout):
                self._control.require_running()
                waiter = self._waiters[step.number] = io.waiter()
        finally:
            self._waiters.pop(step.number, None)
        with self._control.lock:
            self.mode.drift(
                Mismatch(step.number, "changed", "status", "cancelled", "ok", step.name)
            )
        self._control.stop()

    def note_task_ended(self, task: str | None) -> None:
        if task == self._reacting_task:
            self._has_reacted.set()

    def note_step_began(self, task: str) -> None:
        """The run's lock is held."""
        if task == self._reacting_task:
            self._has_reacted.set()
        if self._waiters:
            self._wake_those_due()

    def note_step_ended(self, step: StepRecord, task: str) -> None:
        """The run's lock is held."""
        if self._tasks:
            self._has_reacted = threading.Event()
            self._reacting_task = task
        self.mode.release(step)
        if self._waiters:
            self._wake_those_due()

    def _wake_those_due(self) -> None:
        for number, waiter in self._waiters.copy().items():
            if not self.mode.order.holds(number):
                waiter.wake()

    def wake_all(self) -> None:
        for waiter in list(self._waiters.values()):
            waiter.wake()
