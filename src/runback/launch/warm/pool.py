"""Chooses how each job starts: as a copy of a parked process or of a warm one, or else cold."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import threading
import zipfile
from collections.abc import Hashable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import msgspec
from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.isolation.temporary_folder import swept_folder
from runback.launch import handoff, launcher
from runback.launch.forking import ForkClient
from runback.launch.launcher import AgentCommand
from runback.launch.parked.points import Point, Points, obstacle_to_parking
from runback.launch.supervision import Output, Process
from runback.launch.warm import program, scouting
from runback.launch.warm.process import WarmProcess
from runback.launch.warm.scouting import Plan
from runback.launch.warm.server import REQUEST, Setup
from runback.runtime.base import log
from runback.runtime.base.commands import PythonCommand, is_interpreter
from runback.runtime.base.specs import ForkSpec, RerunSpec, RunReport, RunSpec, is_offline_replay

_MAX_PROCESSES = 4
_MAX_KINDS = 64
_SECONDS_TO_FINISH = 3


@dataclass
class _Kind:
    """Runs that start alike, but for their arguments."""

    how: AgentCommand
    plan: Plan | None = None
    is_scouted: bool = False
    process: WarmProcess | None = None
    users: int = 0


@dataclass(eq=False)
class _Run:
    spec: RerunSpec
    root: Path
    kind: _Kind | None
    point: Point | None = None
    process: Process | None = None
    plan_file: Path | None = None
    timer: threading.Timer | None = None
    is_overdue: bool = False

    def kill(self) -> None:
        if self.process:
            self.process.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))

    def give_up(self) -> None:
        self.is_overdue = True
        self.kill()


class Warm:
    """Runs jobs as `launcher.run_again` does, from any thread. It starts them cold wherever a
    fork could differ, and if their output is wanted."""

    def __init__(self, seconds: float | None = None) -> None:
        """A job that takes more than `seconds` is killed."""
        self._seconds = seconds
        self._changed = threading.Condition()
        self._kinds: dict[Hashable, _Kind] = {}
        """The least recently used first."""
        self._runs: set[_Run] = set()
        self._points = Points(seconds)
        self._stack = ExitStack()
        self._root: Path | None = None
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack, self._changed:
            self._is_closed = True
            try:
                self._changed.wait_for(lambda: not self._runs, _SECONDS_TO_FINISH)
            finally:
                for run in self._runs:
                    run.kill()
                self._points.close()
                for kind in self._kinds.values():
                    if kind.process:
                        kind.process.close()
                self._changed.wait_for(lambda: not self._runs)

    def run_again(self, spec: RerunSpec, recording: Recording, stdout: Output) -> RunReport:
        how = launcher.invocation_of(spec, recording)
        key = _key(spec, recording, how) if stdout == subprocess.DEVNULL else None
        with self._changed:
            self._check_open()
            self._root = self._root or self._stack.enter_context(swept_folder())
            run = _Run(spec, self._root, self._kind(key, how) if key else None)
            self._runs.add(run)
        try:
            with self._nearest_point(run, recording, how, key) as run.point:
                # A copy of a parked process can write only inside the folder of its family.
                within = run.point.family.folder if run.point else run.root
                start = partial(self._begin, run, stdout)
                report = launcher.run(spec, how, start, within, recording)
            if not (run.is_overdue and report.died):
                return report
        except Error:
            if not run.is_overdue:
                raise
        finally:
            if run.timer:
                run.timer.cancel()
            with self._changed:
                self._runs.remove(run)
                self._changed.notify_all()
                if run.kind:
                    run.kind.users -= 1
                    _learn(run.kind, run.plan_file)
        raise Error(f"The agent took over {self._seconds:g} seconds.", "Raise `fork_timeout=`.")

    def _nearest_point(
        self, run: _Run, recording: Recording, how: AgentCommand, key: Hashable
    ) -> AbstractContextManager[Point | None]:
        spec, kind = run.spec, run.kind
        if not isinstance(spec, ForkSpec):
            return nullcontext()
        obstacle = obstacle_to_parking(spec, recording)
        if obstacle or kind is None:
            reason = obstacle or "its command has to start cold"
            log.debug("run %r cannot be parked: %s", spec.source, reason)
            return nullcontext()
        start = None
        client = self._client(run, kind)
        if client:

            def start(folder: Path) -> socket.socket:
                _write_request(folder, how, kind)
                return client.fork_detached(folder)

        spec = replace(spec, directory=os.getcwd())
        return self._points.nearest(spec, recording, key, run.root, start)

    def _check_open(self) -> None:
        if self._is_closed:
            raise Error("The experiment has ended, so the run was not started.")

    def _kind(self, key: Hashable, how: AgentCommand) -> _Kind:
        kind = self._kinds[key] = self._kinds.pop(key, _Kind(how))
        kind.users += 1
        idle = [key for key, old in self._kinds.items() if not (old.users or old.process)]
        if idle and len(self._kinds) > _MAX_KINDS:
            del self._kinds[idle[0]]
        return kind

    def _begin(
        self, run: _Run, stdout: Output, spec: RunSpec, how: AgentCommand, folder: Path
    ) -> Process:
        kind = run.kind
        process = self._fork(run, how, folder)
        with self._changed:
            if process is None:
                self._check_open()
                if kind and not kind.is_scouted:
                    kind.is_scouted, run.plan_file = True, run.root / f"{folder.name}.plan"
                    environment = os.environ | how.environment
                    # The agent may write only in its job's folder, and the plan outlives that.
                    run.plan_file.touch()
                    (plan := folder / "plan").hardlink_to(run.plan_file)
                    (folder / handoff.SCOUT).write_bytes(scouting.orders(plan, environment))
                log.debug("a rerun of %r starts cold", run.spec.source)
                process = launcher.start_cold(stdout, spec, how, folder)
            run.process = process
        if self._seconds:
            run.timer = threading.Timer(self._seconds, run.give_up)
            run.timer.daemon = True
            run.timer.start()
        return process

    def _fork(self, run: _Run, how: AgentCommand, folder: Path) -> Process | None:
        source = run.spec.source
        if run.point:
            process = run.point.client.fork(folder)
            if process:
                log.debug("a fork of %r starts parked at step %d", source, run.point.step)
                return process
            self._points.drop(run.point)
        client = self._client(run, run.kind) if run.kind else None
        if client is None or run.kind is None:
            return None
        _write_request(folder, how, run.kind)
        process = client.fork(folder)
        if process:
            log.debug("a rerun of %r starts warm", source)
        return process

    def _client(self, run: _Run, kind: _Kind) -> ForkClient | None:
        warm = self._warm(run, kind)
        return warm.client() if warm else None

    def _warm(self, run: _Run, kind: _Kind) -> WarmProcess | None:
        with self._changed:
            self._check_open()
            named = kind.plan and program.parse(kind.plan.words[1:])
            if kind.plan and named and not kind.process and self._make_room():
                setup = Setup(
                    kind.plan, is_offline_replay(run.spec), run.spec.path_mapping is not None
                )
                kind.process = WarmProcess(setup, named.options, kind.how, run.root)
            return kind.process

    def _make_room(self) -> bool:
        warm = [kind for kind in self._kinds.values() if kind.process]
        if len(warm) < _MAX_PROCESSES:
            return True
        for kind in warm:
            if kind.process and not kind.users:
                kind.process.close()
                kind.process = None
                return True
        return False


def _learn(kind: _Kind, file: Path | None) -> None:
    if file:
        with suppress(OSError, msgspec.MsgspecError):
            kind.plan = msgspec.msgpack.decode(file.read_bytes(), type=Plan)
        kind.is_scouted = kind.plan is not None
        file.unlink(missing_ok=True)


def _program(how: AgentCommand) -> PythonCommand | None:
    if is_interpreter(how.command[0]):
        return program.parse(how.command[1:])
    return PythonCommand(target=how.command[0], arguments=tuple(how.command[1:]))


def _write_request(folder: Path, how: AgentCommand, kind: _Kind) -> None:
    assert kind.plan
    words = (how.directory, *_words(how, kind.plan))
    (folder / REQUEST).write_bytes(b"\0".join(map(os.fsencode, words)))


def _words(how: AgentCommand, plan: Plan) -> list[str]:
    """What Python's own command line would be."""
    if is_interpreter(how.command[0]):
        return [plan.words[0], *how.command[1:]]
    named = program.parse(plan.words[1:])
    assert named
    return [*plan.words[: len(plan.words) - len(named.arguments)], *how.command[1:]]


def _key(spec: RerunSpec, recording: Recording, how: AgentCommand) -> Hashable:
    """What the runs of a kind have in common. None for a run that has to start cold."""
    named, launch = how.command and _program(how), recording.launch
    environment = os.environ | how.environment
    if sys.platform != "linux" or not named or how.is_wrapper:
        return None
    if not named.switch:
        script = os.path.join(how.directory, named.target)
        is_packed = os.path.isdir(script) or script.endswith(".pyc") or zipfile.is_zipfile(script)
        if is_packed:
            return None
    # Python settles these at its start, from the folder in which it starts.
    places = environment.get("PYTHONPATH", os.sep).split(os.pathsep)
    if spec.path_mapping and not all(map(os.path.isabs, places)):
        return None
    return (
        (how.command[0], *named[:-1], how.directory, frozenset(environment.items())),
        (launch.function, launch.file, launch.each, launch.policy),
        (is_offline_replay(spec), spec.path_mapping is not None),
    )
