"""Parks the agent's process at a step, and makes each copy of it the fork that was asked for.

Until it parks, the process is a fork that stores nothing. It may only repeat the recording, so it
gives up and exits at any step that a change could affect, before that step's function runs.
"""

from __future__ import annotations

import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, Protocol

import msgspec

from runback.capture.guard.containment import overlays
from runback.capture.stdlib import time_and_random
from runback.core.errors import Error
from runback.core.replay.modes.fork import ForkMode
from runback.launch import fencing, forking, handoff
from runback.launch.parked.descriptors import Descriptors
from runback.launch.parked.entropy import Entropy
from runback.launch.parked.threads import Threads
from runback.runtime.base import environment
from runback.runtime.base.context import unrecorded
from runback.runtime.base.specs import ForkSpec
from runback.runtime.pipeline.results import revise_record
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState
from runback.sdk.bootstrap import add_replacements
from runback.sdk.held_journal import HeldWriter
from runback.store import open_store, use_relay

_LOOK_BACK = 16
"""How many steps before its destination a process begins to note where it could have parked."""
_MAX_WAITS = 3
_UNSAFE_LIBRARIES = ("gevent", "eventlet", "torch", "tensorflow", "jax")
"""These have a scheduler or a random state of their own, which a copy cannot renew."""
_exit = os._exit


class Reply(msgspec.Struct, frozen=True):
    """What a process tells the launcher when it parks or gives up."""

    step: int = 0
    """The step before which it has parked, or else the latest at which it could have."""
    obstacle: str | None = None
    is_movable: bool = False
    """Whether it also serves other positions. Just before its own, adapters stop replaying."""
    was_interrupted: bool = False


class Handoff(Protocol):
    """The process's use of its handoff folder."""

    @property
    def descriptor(self) -> int: ...
    def move_to(self, folder: str) -> None: ...
    def fail(self, error: Error) -> NoReturn: ...


class ParkingObserver(StepObserver):
    def __init__(
        self, run: RunContext, spec: ForkSpec, line: socket.socket, process: Handoff
    ) -> None:
        assert isinstance(run.mode, ForkMode) and isinstance(run.recorder.writer, HeldWriter)
        self._run = run
        self._mode = run.mode
        self._writer = run.recorder.writer
        self._spec = spec
        self._process = process
        self._line: socket.socket | None = line
        """The socket to the launcher. It is None once this process is an ordinary fork."""
        self._parks_early = True
        """The first process parks as soon as it can, so that no position needs another."""
        self._fallback = 0
        self._waits = 0
        self._open_agents: list[StepState] = []
        """The sub-agents around the position, of which each fork has its own record."""
        self._threads = Threads()
        self._descriptors = Descriptors()
        self._entropy = Entropy()
        self._on_stop: Callable[[], object] | None = run.control.on_stop
        run.control.on_stop = lambda: self._give_up("the agent has left the recording")
        forking.die_with_line(line)

    def on_call(self, step: StepState) -> None:
        if self._line is None:
            return
        reached = self._reached()
        is_last_chance = reached >= self._spec.park_before
        if not self._parks_early and reached < self._spec.park_before - _LOOK_BACK:
            return
        with unrecorded():
            obstacle = self._obstacle()
            if obstacle is None and (is_last_chance or self._parks_early):
                self._waits += 1
                obstacle = self._threads.wait_until_idle() or self._obstacle()
                if obstacle is None:
                    self._park()
                    return
            if obstacle is None:
                self._fallback = reached
            elif is_last_chance or self._waits >= _MAX_WAITS:
                self._give_up(obstacle)

    def after_decision(self, step: StepState) -> None:
        if self._line is None or not step.is_new:
            return
        recorded = step.recorded
        is_before_position = recorded is not None and recorded.number < self._spec.change.at
        if not is_before_position or step.call.kind != "agent" or step.request.effect:
            self._give_up("steps overlap the position")
        self._open_agents.append(step)

    def on_agent_end(self) -> None:
        if self._line is None:
            return
        errors = (sys.exception(), getattr(sys, "last_value", None))
        has_interrupt = any(isinstance(error, KeyboardInterrupt) for error in errors)
        was_interrupted = has_interrupt or self._run.control.was_signalled
        self._give_up("the agent has ended", was_interrupted=was_interrupted)

    def _reached(self) -> int:
        """Returns the first step that the agent has not repeated."""
        with self._run.control.lock:
            following = self._mode.next_expected()
        return following.number if following else self._spec.change.at

    def _obstacle(self) -> str | None:
        """Returns why a copy of this process would differ from a cold fork, if it would."""
        assert self._line
        obstacle = self._threads.obstacle()
        if obstacle:
            return obstacle
        if not (self._mode.can_retarget and self._writer.is_whole):
            return "the agent has done something that belongs to one fork"
        if self._mode.latest >= self._reached():
            return "steps have come in another order than in the recording"
        for library in _UNSAFE_LIBRARIES:
            if library in sys.modules:
                return f"{library} is loaded"
        open_store(self._spec.store).database.close()
        own = (self._line.fileno(), self._process.descriptor)
        return self._descriptors.save(overlays[self._run], own)

    def _give_up(self, obstacle: str, *, was_interrupted: bool = False) -> NoReturn:
        assert self._line
        reply = Reply(self._fallback, ascii(obstacle)[1:-1], was_interrupted=was_interrupted)
        with unrecorded():
            forking.send(self._line, msgspec.msgpack.encode(reply))
        _exit(0)

    def _park(self) -> None:
        """Returns only in a copy of this process."""
        assert self._line
        # What is hashed now need not be hashed in each copy.
        environment.sources()
        self._entropy.save()
        reply = Reply(self._reached(), is_movable=self._mode.is_frozen)
        parked_at = time.monotonic()
        job = forking.serve(self._line, msgspec.msgpack.encode(reply))
        try:
            self._become(job)
        except Error as error:
            self._process.fail(error)
        except BaseException as problem:
            message = f"The agent's parked process could not be copied: {problem!r}."
            self._process.fail(Error(message, "Try again."))
        time_and_random.leave_out(self._run, time.monotonic() - parked_at)

    def _become(self, job: forking.Job) -> None:
        run = self._run
        self._process.move_to(job.folder)
        spec = msgspec.msgpack.decode(Path(job.folder, handoff.SPEC).read_bytes(), type=ForkSpec)
        if spec.relay and not spec.park_before:
            use_relay(spec.store, spec.relay)
        old_private, new_private = _private_folder(self._spec), _private_folder(spec)
        overlays[run].move_to(new_private)
        fencing.move_fence(spec, job.folder)
        self._descriptors.renew(old_private, new_private)
        self._threads.renew()
        self._entropy.renew()

        # A run closes itself in the child of a `fork()`, taking that for the agent's own child.
        run.control.is_closed = False
        run.recorder.writer = self._writer
        self._mode.retarget(spec.run, spec.change)
        self._spec = spec
        self._line = job.line
        self._parks_early = False
        self._fallback = self._waits = 0
        if job.line is None:
            self._begin_fork(spec)

    def _begin_fork(self, spec: ForkSpec) -> None:
        run = self._run
        run.control.on_stop = self._on_stop
        self._writer.release(run, spec)
        add_replacements(run, spec, {})
        for step in self._open_agents:
            revise_record(run, step, started=run.control.tick())


def _private_folder(spec: ForkSpec) -> str:
    assert spec.private_folder
    return os.path.realpath(spec.private_folder)
