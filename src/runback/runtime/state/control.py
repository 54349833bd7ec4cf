"""Whether a run may continue, and what it has in flight."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from runback.core.errors import Error, Stop
from runback.core.log.diagnostics import Gap
from runback.core.replay.modes.base import Mode
from runback.runtime.base import signals
from runback.runtime.base.clock import now
from runback.runtime.base.loop_sequencer import LoopSequencer
from runback.runtime.state.step import StepState

_MAX_ERRORS = 64


class InFlight:
    """The tasks and steps of a run that have begun and not ended."""

    def __init__(self) -> None:
        self.tasks: dict[object, str] = {}
        """For each running task that the agent has started: its token and its label."""
        self.steps: set[StepState] = set()
        self.effects: set[int] = set()
        """The numbers of the steps that may be changing the outside world just now."""
        self.waiting_steps: set[StepState] = set()
        """The steps that wait for a person, and the steps around them."""
        self.streams: set[Callable[[], None]] = set()
        """For each open stream, the function that abandons it."""
        self.is_rolling_back = False


class RunControl:
    """Owns the run's lock and clock, and is the one place where a run is stopped.

    A stop is a `BaseException`, because frameworks swallow exceptions and SDKs retry on them. The
    mode remembers the reason, so every later step stops too.
    """

    def __init__(self, mode: Mode, latest: int) -> None:
        self._mode = mode
        self.lock = threading.RLock()
        """Guards the mode and the recorder. It is never held while the user's code runs."""
        self.latest = latest
        """The time of the run's latest event."""
        self.is_closed = False
        self.in_flight = InFlight()
        self.sequencer = LoopSequencer()
        self.began = signals.baseline()
        self.recent_errors: deque[tuple[int, BaseException]] = deque(maxlen=_MAX_ERRORS)
        """The numbers of the latest steps that failed, with what each raised."""
        self.awaited_agent: str | None = None
        """The `@agent` whose next call this run is for, until that call comes."""
        self.early_step: str | None = None
        """The first step that was asked for before that call, and where."""
        self.wake_waiters: Callable[[], None] | None = None
        """Wakes the replayed steps that wait for their turn, so that they notice a stop."""
        self.on_stop: Callable[[], object] | None = None
        """Called once, at the first stop."""

    def tick(self) -> int:
        """Returns the time for a new event. No two events of a run have the same time."""
        self.latest = max(now(), self.latest + 1)
        return self.latest

    @property
    def was_signalled(self) -> bool:
        return signals.received_since(self.began[1])

    def require_running(self) -> None:
        if self._mode.diagnostics.stopped or self.is_closed or self.awaited_agent:
            self.stop()

    def stop(self) -> NoReturn:
        """Unwinds the agent, for the reason that the mode has been given."""
        reason = self._mode.diagnostics.stopped
        if self.wake_waiters:
            self.wake_waiters()
        if self.on_stop and reason:
            on_stop, self.on_stop = self.on_stop, None
            on_stop()
        raise Stop(reason or "the run is over")

    def refuse(self, gap: Gap) -> NoReturn:
        """Stops the run for lack of evidence."""
        with self.lock:
            self._mode.cannot_tell(gap)
        self.stop()

    def fail(self, error: Error) -> NoReturn:
        """Stops the run for an error that is not the agent's, such as the store's."""
        with self.lock:
            diagnostics = self._mode.diagnostics
            if diagnostics.failure is None:
                diagnostics.failure = error.message, error.hint
            self._mode.halt(error.message)
        self.stop()
