"""One execution of an agent under one mode.

`RunContext` only holds the run's services together. No service is given the `RunContext`: each gets
the few others that it uses, so that they can be read, and built, one at a time.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from runback.core.codec import Tree
from runback.core.log.checkpoints import Schedule
from runback.core.log.entries import RunStarted
from runback.core.log.nondeterministic import Readings
from runback.core.log.recording import Recording
from runback.core.redaction import Redactor
from runback.core.replay.modes.base import Mode
from runback.core.replay.modes.replay import ReplayMode
from runback.core.settings import Settings
from runback.runtime.base.clock import now
from runback.runtime.base.import_reference import load_function
from runback.runtime.base.redacting import redactor_for
from runback.runtime.state.control import RunControl
from runback.runtime.state.extension_points import Extensions
from runback.runtime.state.history import RecentSteps
from runback.runtime.state.recorder import Destination, Recorder
from runback.runtime.state.replayer import Replayer
from runback.runtime.state.substitutes import Substitutes
from runback.runtime.state.values import ValueEncoder

T = TypeVar("T")

_NOWHERE = Destination()


class RunOutput:
    """What the agent prints, and how it ends."""

    def __init__(self) -> None:
        self.printed: list[str] = []
        self.keep: Callable[[str], object] = self.printed.append
        """Is given each piece of text that the agent prints."""
        self.echo: Callable[[str], None] | None = None
        """Prints again what a replayed step printed. None if there is no standard output."""
        self.outcome: dict[str, Tree] | None = None
        """For an `@agent` that was run again: what it returned, raised and printed."""


class RunContext:
    def __init__(
        self,
        opening: RunStarted,
        mode: Mode,
        settings: Settings,
        destination: Destination = _NOWHERE,
        *,
        past: Recording | None = None,
        redactor: Redactor | None = None,
    ) -> None:
        """`past` is the run so far, for an execution that adds to it."""
        latest = past.timeline.latest if past else opening.started
        redactor = redactor or redactor_for(settings)
        self.opening = opening
        self.mode = mode
        self.settings = settings
        self.directory = past.launch.directory if past else os.getcwd()
        """The agent's working directory. If the agent works in a copy, this is the original."""
        self.control = RunControl(mode, latest)
        self.values = ValueEncoder(mode, self.control, redactor)
        self.recorder = Recorder(destination, mode, self.control, redactor, settings)
        self.replayer: Replayer | None = None
        """Set for every kind of run that has a recording to follow."""
        if isinstance(mode, ReplayMode):
            self.replayer = Replayer(mode, self.control)
            mode.matcher.reveal = redactor.revealed
            if type(mode) is ReplayMode:
                self.values.expect_inputs(mode.recording.records)
        self.readings = Readings(self.replayer.recording.readings if self.replayer else ())
        self.recent = RecentSteps(Schedule(settings.checkpoints, max(latest, now())))
        self.substitutes = Substitutes()
        self.output = RunOutput()
        self.extensions = Extensions()
        self.locals: dict[RunLocal[Any], Any] = {}

    @property
    def id(self) -> str:
        return self.opening.run

    def load_function(self, reference: str) -> Callable[..., Any]:
        """Finds a function that the settings name as `module:function`."""
        return load_function(reference, self.directory)

    def disown(self) -> None:
        """Closes the run without a write, as the child of a `fork()` has to."""
        self.control.lock = threading.RLock()
        self.control.is_closed = True
        self.recorder.writer = None


class RunLocal(Generic[T]):
    """A feature's own state for each run, as a `threading.local` is for each thread.

    The run holds the value, so the value may refer to the run and both are still freed together.
    """

    def get(self, run: RunContext) -> T | None:
        value: T | None = run.locals.get(self)
        return value

    def setdefault(self, run: RunContext, value: T) -> T:
        kept: T = run.locals.setdefault(self, value)
        return kept

    def __contains__(self, run: RunContext) -> bool:
        return self in run.locals

    def __getitem__(self, run: RunContext) -> T:
        value: T = run.locals[self]
        return value

    def __setitem__(self, run: RunContext, value: T) -> None:
        run.locals[self] = value
