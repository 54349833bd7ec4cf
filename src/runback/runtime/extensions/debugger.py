"""Opens the debugger in the user's own frame, just before a step of a replay.

What happens at the prompt is kept out of the run: its output, its input and the time that it takes.
"""

from __future__ import annotations

import ast
import bdb
import os
import pdb
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.replay.modes.replay import ReplayMode
from runback.runtime.base import call_sites, interception
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions import stoppable_clock
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState


class BreakpointObserver(StepObserver):
    """Breaks once: at the step, at a step around it that is not entered, or at earlier drift."""

    def __init__(self, run: RunContext, mode: ReplayMode, number: int) -> None:
        self._run = run
        self._mode = mode
        self._number = number
        self._has_opened = False
        stoppable_clock.install()

    def before_decision(self, step: StepState) -> None:
        if self._has_opened:
            return
        recorded = self._mode.matcher.find(step.request)
        if recorded is None:
            self._open(f"before a call of {step.call.name!r} that the recording lacks")
        elif recorded.number == self._number and step.call.is_inferred:
            self._open(f"after step {self._number}, which is inferred from its result")
        elif recorded.number == self._number:
            self._open(f"before step {self._number} ({recorded.name!r})")
        elif self._holds_the_step(recorded) and not self._mode.enters(recorded, step.request):
            self._open(
                f"before step {recorded.number} ({recorded.name!r}), because step {self._number} "
                "lies inside it and a replay does not run its function"
            )

    def on_agent_end(self) -> None:
        if not self._has_opened:
            _say(f"The debugger did not open, because the agent did not take step {self._number}.")

    def _holds_the_step(self, recorded: StepRecord) -> bool:
        inside = self._mode.matcher.descendants(recorded)
        return any(each.number == self._number for each in inside)

    def _open(self, where: str) -> None:
        """The run's lock is held, so no other task takes a step meanwhile."""
        self._has_opened = True
        _say(f"Stopped {where}.")
        frame = _users_frame()
        if os.environ.get("PYTHONBREAKPOINT", "") in ("", "pdb.set_trace"):
            _Pdb(self._run).open_in(frame)
            return
        try:
            with _outside_the_run():
                _call_hook_as(frame)
        except bdb.BdbQuit:
            _quit(self._run)


class _Pdb(pdb.Pdb):
    """Opens in a frame that is waiting for a call, and steps over Runback's own code."""

    def __init__(self, run: RunContext) -> None:
        with unrecorded():
            super().__init__()
        self._run = run
        self._first_frame: FrameType | None = None

    def open_in(self, frame: FrameType) -> None:
        self._first_frame = frame
        self.set_trace(frame)
        _start_tracing()

    def user_call(self, frame: FrameType, argument_list: None) -> None:
        if self._first_frame is None:
            super().user_call(frame, argument_list)
            return
        first, self._first_frame = self._first_frame, None
        self.interaction(first, None)

    def stop_here(self, frame: FrameType) -> bool:
        if self._first_frame is None and not _is_users(frame):
            return False
        return super().stop_here(frame)

    def message(self, *args: Any, **kwargs: Any) -> None:
        with unrecorded():
            super().message(*args, **kwargs)

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        with _outside_the_run():
            super().interaction(frame, traceback)
        if self.quitting:
            _quit(self._run)


def _start_tracing() -> None:
    """A debugger gets control at the next call, which is this one."""


@contextmanager
def _outside_the_run() -> Iterator[None]:
    with unrecorded(), stoppable_clock.stopped():
        yield


def _quit(run: RunContext) -> NoReturn:
    run.control.refuse(Gap(None, None, "the replay was ended in the debugger"))


def _say(text: str) -> None:
    sys.stderr.write(f"RUNBACK: {text}\n")


def _is_users(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_filename == "<string>":
        # This is generated code, such as a dataclass's constructor.
        return False
    return call_sites.is_users(code.co_filename) and not interception.is_forwarder(code)


def _users_frame() -> FrameType:
    """Returns the innermost frame of the user's code. A framework's worker thread may have none,
    and then the main thread is asked."""
    here = sys._getframe()
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    for frame in (here, main):
        while frame and not _is_users(frame):
            frame = frame.f_back
        if frame:
            return frame
    return next(call_sites.frames(), here)


def _call_hook_as(frame: FrameType) -> None:
    """Calls `breakpoint()` from a frame with the same file, line, name and variables.

    Other debuggers open in the frame that calls them, and share no way of naming another.
    """
    tree = ast.parse("__import__('sys').breakpointhook()", mode="eval")
    ast.increment_lineno(tree, frame.f_lineno - 1)
    code = compile(tree, frame.f_code.co_filename, "eval").replace(co_name=frame.f_code.co_name)
    earlier_trace = sys.gettrace()
    eval(code, frame.f_globals, dict(frame.f_locals))
    # A debugger that was told to step would otherwise stop in Runback's code.
    sys.settrace(earlier_trace)
