"""Decides where an experiment parks its agents, and which parked process each fork is a copy of.

A *point* is one parked process. A run's first point is a new process, which parks at its first safe
step. Every other point is a copy of an earlier one that has run on. A position gets a point at its
own step if that is safe, and otherwise its forks repeat the steps since the latest earlier point.
"""

from __future__ import annotations

import socket
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.replay.fork_checks import steps_around
from runback.isolation.temporary_folder import remove_tree
from runback.launch import forking, handoff, launcher
from runback.launch.parked.parking import Reply
from runback.runtime.base import log
from runback.runtime.base.private_folder import with_private_folder_in
from runback.runtime.base.specs import ForkSpec
from runback.store import locate, owners

_MAX_POINTS = 12
_MAX_RUNS = 256
_FORKS_BEFORE_PARKING = 2
"""A cohort forks each run once or twice, which would not repay the cost of parking."""
_MAX_FAILED_STARTS = 2
_TRIES = 3
_STRIDE = 8
"""A point at a position cannot run on. So one that can is kept at most about this far behind."""

FirstStarter: TypeAlias = Callable[[Path], socket.socket]
"""Starts a detached process for the spec in a handoff folder, and returns the socket to it."""


class _Position(NamedTuple):
    at: int
    limit: int
    """The first step that a change at this position could affect."""
    open_agents: frozenset[int]
    """The sub-agents before that step which are still running at the position."""


@dataclass(eq=False)
class _Family:
    """A first point and its copies, which use its relay and can write only in its folder."""

    folder: Path
    resources: ExitStack = field(default_factory=ExitStack)
    size: int = 0


@dataclass(eq=False)
class Point:
    family: _Family
    folder: Path
    client: forking.ForkClient
    position: _Position
    step: int = 0
    """The step before which the process waits. It is 0 while the process is on its way."""
    is_movable: bool = False
    users: int = 1
    is_dropped: bool = False

    def serves(self, position: _Position) -> bool:
        """Whether a cold fork at this position would have got here in the same way."""
        if self.position.at == position.at:
            return True
        if not self.is_movable or self.step >= position.at or self.step > position.limit:
            return False
        differing = self.position.open_agents ^ position.open_agents
        return all(number >= self.step for number in differing)


@dataclass(eq=False)
class _Run:
    """The forks of one run that start alike."""

    forks: int = 0
    points: list[Point] = field(default_factory=list)
    positions: dict[int, _Position] = field(default_factory=dict)
    fallbacks: dict[tuple[int, bool], int] = field(default_factory=dict)
    """For each step at which parking failed, and whether that was the position: the next to try."""
    failed_starts: int = 0
    moving: threading.Lock = field(default_factory=threading.Lock)


def obstacle_to_parking(spec: ForkSpec, recording: Recording) -> str | None:
    if recording.launch.imported:
        return "the agent has an imported conversation from its beginning"
    if spec.path_mapping:
        return "the agent remembers the paths of its own copy of the workspace"
    if spec.change.allow_effects:
        return "the fork may change real files"
    if spec.from_checkpoint:
        return "the fork starts from a checkpoint"
    return None


class Points:
    def __init__(self, seconds: float | None) -> None:
        """A process that has not parked after `seconds` is killed."""
        self._seconds = seconds
        self._lock = threading.RLock()
        self._runs: dict[Hashable, _Run] = {}
        self._points: dict[Point, _Run] = {}
        """Both dictionaries have the least recently used first."""
        self._is_closed = False
        self._was_interrupted = False

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for point in list(self._points):
                self._drop(point)

    def drop(self, point: Point) -> None:
        """Forgets a point whose process has died."""
        with self._lock:
            self._drop(point)

    @contextmanager
    def nearest(
        self,
        spec: ForkSpec,
        recording: Recording,
        kind: Hashable,
        within: Path,
        start: FirstStarter | None,
    ) -> Iterator[Point | None]:
        """Yields the best point for a fork, and first parks a process there if that is worthwhile.

        Args:
            spec: The fork.
            recording: Its parent.
            kind: What the forks that can share a process have in common besides their specs.
            within: The folder in which to make the first point's folder.
            start: Starts the first point. It is None if that cannot be done yet.
        """
        run, position = self._count(spec, recording, kind)
        point = self._take(run, position)
        try:
            is_behind = point is None or point.step < position.limit
            if is_behind and run.forks > _FORKS_BEFORE_PARKING:
                self._give_back(point)
                point = None
                with run.moving:
                    self._park_near(run, position, spec, recording, within, start)
                    point = self._take(run, position)
            if self._was_interrupted:
                raise Error("The experiment was interrupted, so the fork was not started.")
            yield point
        finally:
            self._give_back(point)

    def _count(
        self, spec: ForkSpec, recording: Recording, kind: Hashable
    ) -> tuple[_Run, _Position]:
        shared = replace(spec, run="", change=replace(spec.change.before_position(), at=0))
        key = kind, recording.link, repr(shared)
        with self._lock:
            run = self._runs[key] = self._runs.pop(key, _Run())
            run.forks += 1
            if len(self._runs) > _MAX_RUNS:
                del self._runs[next(iter(self._runs))]
        at = spec.change.at
        if at not in run.positions:
            run.positions[at] = _position(recording, at)
        return run, run.positions[at]

    # Parking

    def _park_near(
        self,
        run: _Run,
        position: _Position,
        spec: ForkSpec,
        recording: Recording,
        within: Path,
        start: FirstStarter | None,
    ) -> None:
        spec = replace(
            spec,
            store=locate(spec.store),
            change=spec.change.before_position(),
            owner=owners.this_process(),
        )
        if self._latest_step(run, position) == 0:
            if start is None or run.failed_starts >= _MAX_FAILED_STARTS:
                return
            family = _Family(Path(tempfile.mkdtemp(prefix="parked-", dir=within)))
            spec_of_first = replace(spec, park_before=position.limit)
            if self._start(run, position, spec_of_first, family, start).obstacle:
                run.failed_starts += 1
                return
        if position.limit - self._latest_step(run, position) > _STRIDE:
            self._move(run, position, spec, _step_behind(recording, position.limit))
        self._move(run, position, spec, position.limit)

    def _move(self, run: _Run, position: _Position, spec: ForkSpec, step: int) -> None:
        """Parks a copy of the latest point at this step, or else at the last safe one before it."""
        for _ in range(_TRIES):
            key = step, step == position.at
            if key in run.fallbacks:
                step = run.fallbacks[key]
                continue
            base = self._take(run, position)
            try:
                if base is None or base.step >= step:
                    return
                moved = replace(spec, park_before=step)
                reply = self._start(run, position, moved, base.family, base.client.fork_detached)
            finally:
                self._give_back(base)
            if reply.obstacle is None:
                return
            step = run.fallbacks[key] = reply.step

    def _start(
        self, run: _Run, position: _Position, spec: ForkSpec, family: _Family, start: FirstStarter
    ) -> Reply:
        """Starts a process that is to park, and waits until it has parked or given up."""
        with self._lock:
            if self._is_closed or self._was_interrupted:
                return Reply(obstacle="the experiment has ended")
            is_first = family.size == 0
            folder = family.folder
            if not is_first:
                folder = Path(tempfile.mkdtemp(prefix="parked-", dir=folder))
            spec = with_private_folder_in(spec, folder)
            if is_first:
                launcher.write_handoff(folder, spec, family.resources)
            else:
                (folder / handoff.SPEC).write_bytes(msgspec.msgpack.encode(spec))
            line = start(folder)
            point = Point(family, folder, forking.ForkClient(line), position)
            family.size += 1
            self._points[point] = run
        reply = Reply(obstacle="the process has died, or took too long")
        try:
            with suppress(OSError, msgspec.MsgspecError):
                line.settimeout(self._seconds)
                reply = msgspec.msgpack.decode(forking.receive(line), type=Reply)
                line.settimeout(None)
        finally:
            self._settle(run, point, reply)
        if reply.obstacle:
            where = f"run {spec.source!r} cannot be parked at step {spec.park_before}"
            log.debug("%s: %s", where, reply.obstacle)
        else:
            log.debug("run %r is parked at step %d", spec.source, reply.step)
        return reply

    def _settle(self, run: _Run, point: Point, reply: Reply) -> None:
        with self._lock:
            if reply.was_interrupted:
                self._was_interrupted = True
            if reply.obstacle:
                self._drop(point)
            elif not point.is_dropped:
                point.step = reply.step
                point.is_movable = reply.is_movable
                run.points.append(point)
                self._make_room()
            self._give_back(point)

    # Keeping count

    def _latest(self, run: _Run, position: _Position) -> Point | None:
        with self._lock:
            serving = [point for point in run.points if point.serves(position)]
        return max(serving, key=lambda point: point.step, default=None)

    def _latest_step(self, run: _Run, position: _Position) -> int:
        point = self._latest(run, position)
        return point.step if point else 0

    def _take(self, run: _Run, position: _Position) -> Point | None:
        with self._lock:
            point = self._latest(run, position)
            if point:
                point.users += 1
                self._points[point] = self._points.pop(point)
            return point

    def _give_back(self, point: Point | None) -> None:
        if point is None:
            return
        with self._lock:
            point.users -= 1
            if point.is_dropped and not point.users:
                self._clean_up(point)

    def _make_room(self) -> None:
        """A run's earliest point can reach any position, so it stays while the run is in use."""
        idle = [point for point in self._points if not point.users]
        idle.sort(key=self._is_earliest_of_several)
        for point in idle[: max(len(self._points) - _MAX_POINTS, 0)]:
            self._drop(point)

    def _is_earliest_of_several(self, point: Point) -> bool:
        others = [other.step for other in self._points[point].points if other is not point]
        return point.is_movable and bool(others) and point.step < min(others)

    def _drop(self, point: Point) -> None:
        if point.is_dropped:
            return
        point.is_dropped = True
        point.client.close()
        run = self._points.pop(point)
        if point in run.points:
            run.points.remove(point)
        if not point.users:
            self._clean_up(point)

    def _clean_up(self, point: Point) -> None:
        family = point.family
        family.size -= 1
        if family.size == 0:
            family.resources.close()
            remove_tree(str(family.folder))
        elif point.folder != family.folder:
            remove_tree(str(point.folder))


def _position(recording: Recording, at: int) -> _Position:
    started = recording.timeline.steps[at].started
    around = steps_around(recording, at)
    agents = frozenset(step.number for step in around if step.kind == "agent" and not step.effect)
    for step in recording.records:
        if step.number >= at:
            break
        has_ended = step.ended is not None and step.ended < started
        if not has_ended and step.number not in agents:
            return _Position(at, step.number, agents)
    return _Position(at, at, agents)


def _step_behind(recording: Recording, limit: int) -> int:
    """Returns a step just before the limit, preferring one that was surely on the main thread."""
    for number in range(limit - 1, limit - _STRIDE, -1):
        step = recording.step(number)
        if step and not step.task:
            return number
    return limit - 1
