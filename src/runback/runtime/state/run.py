"""One execution of an agent under one mode: the state that its steps share."""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from traceback import format_exception_only
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from runback.core.codec import ArgumentEncoder, Tree, UnserializableField
from runback.core.errors import Error, Stop
from runback.core.log.checkpoints import Schedule
from runback.core.log.diagnostics import Gap, RunDiagnostics
from runback.core.log.ending import Ending
from runback.core.log.entries import RunStarted
from runback.core.log.nondeterministic import Readings
from runback.core.log.recording import Recording
from runback.core.redaction import Redactor, describe_lost_secret
from runback.core.replay.checkpoint_skip import Since
from runback.core.replay.modes.base import Mode, ReplayMode
from runback.core.replay.outcomes import last_waits
from runback.core.settings import Settings
from runback.core.values.hashing import DeltaBases, Value
from runback.core.values.path_mapping import PathMapping
from runback.core.values.rope import Rope
from runback.runtime.base import call_sites, patching, signals
from runback.runtime.base.clock import now
from runback.runtime.base.concurrency import SYNC, Concurrency, run_sync
from runback.runtime.base.import_reference import load_function
from runback.runtime.base.loop_sequencer import LoopSequencer
from runback.runtime.base.redacting import redactor_for
from runback.runtime.state import stdout
from runback.runtime.state.recorder import Scribe
from runback.runtime.state.replayer import Turns
from runback.runtime.state.task import SCOPE, Scope, outside
from runback.store import Store
from runback.store.leases import Lease
from runback.store.reader import load
from runback.store.writer import Writer

if TYPE_CHECKING:
    from runback.runtime.extensions.rollback.gate import RollbackGate
    from runback.runtime.extensions.workspace.tracking import Files
    from runback.runtime.pipeline.begin import Crossing
    from runback.runtime.pipeline.executor import StepStream

_MAX_GAPS = 50
_MAX_ERRORS = 64


class Session:
    """`lock` guards the mode and the scribe. It is never held while the user's code runs."""

    def __init__(
        self,
        opening: RunStarted,
        mode: Mode,
        settings: Settings,
        writer: Writer | None = None,
        lease: Lease | None = None,
        past: Recording | None = None,
        redactor: Redactor | None = None,
    ) -> None:
        """`past` is the run so far, for a session that adds to it."""
        patching.install()
        self.settings = settings
        self.opening = opening
        self.mode = mode
        self.lock = threading.RLock()
        self.scope = Scope(self)
        self.turns = Turns(self, mode) if isinstance(mode, ReplayMode) else None
        self.is_live = mode.is_live
        self.is_closed = False
        self.directory = past.launch.directory if past else os.getcwd()
        """Where the agent stands, in the original if it works in a copy."""
        self.policy_file: str | None = None
        self.is_a_servers = False
        """Whether it is one of the runs of `record --each`."""
        self.is_member = False
        """Whether it is the run itself, and in a group."""
        self.announced = last_waits(past) if past else []
        """The requests of which people have been told."""
        self.files: Files | None = None
        self.path_mapping: PathMapping | None = None
        self.arrival: RollbackGate | None = None

        self.readings = Readings(mode.recording.readings if isinstance(mode, ReplayMode) else ())
        self.redactor = redactor or redactor_for(settings)
        if isinstance(mode, ReplayMode):
            mode.matcher.reveal = self.redactor.revealed
        self.encoder = ArgumentEncoder()
        self._strands = DeltaBases()
        self.tasks: dict[object, str] = {}
        self.settling = LoopSequencer()
        self.flows: set[StepStream] = set()
        self.failures: dict[tuple[Any, ...], tuple[int, str]] = {}
        """For each call whose last attempt failed: that attempt's number and key."""
        self.errors: deque[tuple[int, BaseException]] = deque(maxlen=_MAX_ERRORS)
        """What the latest steps that failed have raised."""
        self.restores: dict[tuple[int, str], Since] = {}
        """For each step and task, its latest call of `restore()`."""
        self.restored: tuple[str, bytes, int] | None = None
        """The name and state that `restore()` has handed over, and the latest step then."""
        self.running: set[Crossing] = set()
        self.parked: set[Crossing] = set()
        """The steps that wait for a person, and those around them."""
        self.acting: set[int] = set()
        """The effects in flight."""
        self.quick: set[str] = set()
        """The names of the reads that were over in a moment last time."""

        self.replacements: dict[str, Callable[..., Any] | tuple[str, str]] = {}
        """For a fork's `--tool`: the function, or its name and where to look for it."""
        self.pace = 0.0
        """The least seconds between two live model calls."""
        self.next_slot = 0
        self.awaited: str | None = None
        """The `@agent` whose next call this session is for, until that call comes."""
        self.too_early: str | None = None
        """The step that was asked for before then, and where."""
        self.stdout = stdout.tap()
        self.output: list[str] = []
        self.printed: Callable[[str], object] = self.output.append
        self.outcome: dict[str, Tree] | None = None
        self.on_stop: Callable[[], object] | None = None

        self.scribe = Scribe(self, writer, lease, is_tentative=bool(past and self.turns))
        self._time = past.timeline.latest if past else opening.started
        self.schedule = Schedule(settings.checkpoints, max(self._time, now()))
        self.began = signals.beginning()
        _sessions.add(self)
        for reason in _blind_spots:
            self.go_blind(reason)

    @property
    def id(self) -> str:
        return self.opening.run

    @property
    def is_written(self) -> bool:
        return self.scribe.writer is not None

    @property
    def store(self) -> Store:
        assert self.scribe.lease
        return self.scribe.lease.store

    @property
    def was_signalled(self) -> bool:
        return signals.came_since(self.began[1])

    def handling(self) -> str | None:
        return signals.handling(*self.began)

    def note_fatal(self, error: BaseException | None) -> None:
        """Notes the error that ends the run, and the steps whose errors led to it."""
        diagnostics = self.mode.diagnostics
        if isinstance(error, Exception | SystemExit) and not diagnostics.stopped:
            diagnostics.agent_error = self.redactor.redact_text(
                "".join(format_exception_only(error)).strip()
            )
        chain = [error]
        for link in chain:
            causes = (link.__cause__, link.__context__) if link else ()
            members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
            chain += [new for new in (*causes, *members) if all(new is not old for old in chain)]
        for number, raised in self.errors:
            if any(raised is link for link in chain):
                self.note("fatal", number)

    def reread(self) -> Recording:
        """The run as it stands."""
        with self.lock, outside():
            self.commit()
            return load(self.store, self.id)

    def admit(
        self, rope: Rope, unserializable: tuple[UnserializableField, ...], part: str
    ) -> Value:
        if self.path_mapping:
            rope = Rope([self.path_mapping.to_original(bytes(rope))])
        rope, state = self.redactor.redact_rope(rope, part)
        return self._strands.add(rope, unserializable, state)

    def refilled(self, data: bytes, step: int, part: str) -> bytes:
        """A recorded value for the agent. Only one that cannot act is left with a placeholder."""
        with self.lock:
            data, left = self.redactor.restore(data)
            if left and self.is_live:
                self.refuse(Gap(step or None, part, describe_lost_secret(left[0])))
            self.mode.diagnostics.placeholders += [step] * bool(left)
        return data

    def function(self, reference: str) -> Callable[..., Any]:
        """One that the settings name."""
        return load_function(reference, self.directory)

    def replacement(self, tool: str) -> Callable[..., Any]:
        try:
            if isinstance(given := self.replacements[tool], tuple):
                given = self.replacements[tool] = load_function(*given)
        except Error as error:
            self.fail(error)
        return given

    @property
    def is_to_pause(self) -> bool:
        return self.scribe.is_asked_to_pause or self.mode.diagnostics.is_paused

    @property
    def latest(self) -> int:
        """The moment of the latest event."""
        return self._time

    def tick(self) -> int:
        self._time = max(now(), self._time + 1)
        return self._time

    def end_task(self, token: object) -> None:
        task = self.tasks.pop(token, None)
        if self.turns:
            self.turns.moved_on(task)

    def note(self, topic: str, item: object) -> None:
        """Goes to disk with the next commit, and so before anything that depends on it is done."""
        with self.lock:
            self.scribe.note(topic, item)

    def commit(self) -> None:
        self.scribe.commit()

    def note_gap(self, gap: Gap) -> None:
        with self.lock:
            noted = self.mode.diagnostics.uncaptured
            if gap not in noted and sum(other.kind == gap.kind for other in noted) < _MAX_GAPS:
                noted.append(gap)
                self.note("gaps", msgspec.to_builtins(gap))

    def refuse(self, gap: Gap) -> NoReturn:
        """Stops the run for lack of evidence."""
        with self.lock:
            self.mode.cannot_tell(gap)
        self.stop()

    def go_blind(self, reason: str) -> None:
        gap = Gap(None, None, reason, "hook")
        self.note_gap(gap)
        if not self.is_live:
            # Calls that Runback cannot see would be made for real.
            self.mode.cannot_tell(gap)

    def fail(self, error: Error) -> NoReturn:
        with self.lock:
            diagnostics = self.mode.diagnostics
            diagnostics.failure = diagnostics.failure or (error.message, error.hint)
            self.mode.halt(error.message)
        self.stop()

    def require_going(self) -> None:
        if self.mode.diagnostics.stopped or self.is_closed or self.awaited:
            self.stop()

    def stop(self) -> NoReturn:
        if self.turns:
            self.turns.wake_all()
        if self.on_stop and self.mode.diagnostics.stopped:
            on_stop, self.on_stop = self.on_stop, None
            on_stop()
        raise Stop(self.mode.diagnostics.stopped or "the run is over")

    def finish(self) -> RunDiagnostics:
        """Takes no more steps, and puts what is still open on disk."""
        with self.lock:
            if not self.is_closed:
                self._wind_up()
                with suppress(Stop):
                    self.commit()
            return self.mode.diagnostics

    def close(self, outcome: dict[str, Any], status: str, sources: dict[str, Any]) -> None:
        run_sync(self.close_in(SYNC, outcome, status, sources))

    async def close_in(
        self, io: Concurrency, outcome: dict[str, Any], status: str, sources: dict[str, Any]
    ) -> None:
        with self.lock:
            if not self.is_closed:
                self._wind_up()
        sealing = self._seal(io, outcome, status, sources)
        await (io.shielded(sealing) if self.is_written else sealing)

    async def _seal(
        self, io: Concurrency, outcome: dict[str, Any], status: str, sources: dict[str, Any]
    ) -> None:
        if self.is_written and io.has_loop:
            # A body that only waits for its intent would have begun by now, were it not recorded.
            async with self.settling.queue("in"):
                pass
        with self.lock:
            ending = Ending(self.mode.diagnostics, outcome, status, sources, self.tick())
            self.scribe.write_last(*ending.entry(self.settings, self.redactor))
        if self.is_written:
            await self.scribe.save_and_let_go(io)

    def _wind_up(self) -> None:
        self.is_closed = True
        with suppress(Stop):
            for step in list(self.running):
                step.clerk.catch_up()
            for flow in list(self.flows):
                flow.abandon()
            for hook in patching.on_finish:
                hook(self)
        if self.arrival:
            self.arrival.at_the_end()
        for wait in self.mode.diagnostics.waits:
            self.mode.halt(str(wait))
        self.mode.conclude()
        with suppress(Stop):
            if self.files:
                self.files.end()
        if self.turns:
            self.turns.wake_all()

    def disown(self) -> None:
        """In the child of a `fork()`: the run belongs to the parent process."""
        self.lock, self.is_closed, self.scribe.writer = threading.RLock(), True, None


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


_blind_spots: list[str] = []


def report_blind_spot(reason: str) -> None:
    """A library is in use whose calls Runback cannot see. Every run in this process says so."""
    _blind_spots.append(reason)
    with suppress(Warning):
        warnings.warn(f"RUNBACK: {reason}. Its calls are missing from the run.", stacklevel=2)
    for session in list(_sessions):
        if not session.is_closed:
            session.go_blind(reason)
            if not session.is_live:
                session.stop()


def notice_stray(what: str) -> None:
    """Something is done in a thread that belongs to no run. It may be a worker that is older than
    a run and doing that run's work, so a replay cannot let it pass."""
    if SCOPE.get(False) is not False or threading.current_thread() is threading.main_thread():
        return
    reason = f"{what} came from a thread that was started before the run"
    for session in [session for session in _sessions if not session.is_closed]:
        gap = Gap(None, call_sites.location(), reason, "network")
        if not session.mode.allows_effects:
            session.refuse(gap)
        session.note_gap(gap)


def _disown_all() -> None:
    for session in list(_sessions):
        session.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
