"""Where the running code stands: in which run, inside which step, in which task."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import ContextDecorator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING
from weakref import WeakSet
from zlib import crc32

from runback.core.replay.modes.base import Action
from runback.core.stored_names import stored_as
from runback.core.values.hashing import digest_of

if TYPE_CHECKING:
    from runback.runtime.pipeline.begin import Crossing
    from runback.runtime.state.effect_tracker import EffectTracker
    from runback.runtime.state.run import Session

_MAX_LABEL = 64


@dataclass(eq=False, slots=True)
class Scope:
    session: Session
    step: Crossing | None = None
    task: str = ""
    """The path by which this task was started, with a dot for each generation."""
    lineage: frozenset[object] = frozenset()
    """Tokens for this task and for those that started it."""
    trackers: tuple[EffectTracker, ...] = ()
    _spawned: dict[int, Iterator[int]] = field(default_factory=dict)

    def inside(self, step: Crossing) -> Scope:
        return Scope(self.session, step, self.task, self.lineage, self.trackers)

    def spawn(self, token: object, work: object) -> Scope:
        """The scope of a new task, which counts as running until its token is discarded. Tasks
        are counted apart for each kind of `work`, so that one which a library starts only while
        its cache is cold does not shift the names of the others."""
        kind = crc32(str(getattr(work, "__qualname__", "")).encode()) % 4096
        count = next(self._spawned.setdefault(kind, itertools.count(1)))
        label = f"{self.task}.{kind:x}-{count}".removeprefix(".")
        if len(label) > _MAX_LABEL:
            label = digest_of(label.encode())[1:9].hex()
        running = self.session.tasks
        running[token] = label
        lineage = frozenset(task for task in (*self.lineage, token) if task in running)
        return Scope(self.session, self.step, label, lineage, self.trackers)

    @property
    def recorded_step(self) -> int | None:
        """The recorded step that this is inside of: 0 at the top, None inside a new one."""
        if self.step is None:
            return 0
        recorded = None if self.step.action is Action.PROBE else self.step.recorded
        return recorded.number if recorded else None

    @property
    def is_alone(self) -> bool:
        return self.session.tasks.keys() <= self.lineage


SCOPE: ContextVar[Scope | None] = ContextVar("runback")
"""None stands for outside any run, even where the process is one."""

ambient: Scope | None = None
"""Set when the whole process is one run, for threads that nothing of ours saw start."""

GRANT = "RUNBACK_GRANT"
inherited: Scope | None = None
"""In a process that an agent has started: stands for that agent's run, as one that is over."""
with_a_policy: WeakSet[Session] = WeakSet()
"""The runs in this process that have a policy."""


def current_scope() -> Scope | None:
    scope = SCOPE.get(ambient)
    # Work that outlives a recording is ordinary code again. Work that outlives a replay is not.
    if scope is not None and scope.session.is_closed and scope.session.is_live:
        return None
    return scope


def origin() -> Scope | None:
    """Like `current_scope`, but also for work that has outlived its run."""
    return SCOPE.get(ambient or inherited)


def governing() -> list[Scope]:
    """The runs whose policy holds here. A thread or task that no run has started may be a worker
    for any of those that are going."""
    if inherited is None and GRANT in os.environ:
        from runback.runtime.extensions.approvals import child_processes

        child_processes.adopt(os.environ[GRANT])
    own = [scope for scope in [origin()] if scope]
    if ambient is not None or SCOPE.get(False) is not False:
        return own
    return own + [session.scope for session in list(with_a_policy) if not session.is_closed]


class entered(ContextDecorator):
    def __init__(self, scope: Scope | None) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        self._outer = SCOPE.get(ambient)
        SCOPE.set(self._scope)

    def __exit__(self, *_: object) -> None:
        # Not `reset`: the garbage collector closes coroutines in whatever context is current.
        if SCOPE.get(ambient) is self._scope:
            SCOPE.set(self._outer)

    def _recreate_cm(self) -> entered:
        """As a decorator, it serves calls that overlap."""
        return entered(self._scope)


def outside() -> entered:
    """For Runback's own work, and for traffic that is deliberately no step."""
    return entered(None)


@stored_as("runback.runtime.scope:Current")
@dataclass(frozen=True)
class Current:
    id: str
    """The run's id. A replay sees the recorded run's, and so does a fork before its position."""
    step: int | None
    key: str
    """An idempotency key for this step: the same when it is retried or resumed, and new in a fork
    or after a rollback."""
    tags: Mapping[str, str]
    identity: str | None
    parent: str | None
    """The run that this one was forked from."""

    def give(self) -> str | None:
        """A token to send along with a message. It stands for the effect that is running, and is
        the same when that is resumed. None unless the run is in a group."""
        from runback.runtime.extensions.groups.membership import give

        return give()

    def take(self, token: str | None) -> None:
        """Records that the running step, or before any step the whole run, consumes the message
        that came with this token. Raises `Undone` if its sender has been rolled back."""
        from runback.runtime.extensions.groups.membership import take

        take(token)


def current() -> Current:
    """This run and step. Outside a run only `key` has a value, a new one each time, so that a
    decorated function still works as a plain call."""
    scope = current_scope()
    if scope is None:
        return Current("", None, os.urandom(16).hex(), MappingProxyType({}), None, None)
    opening, step = scope.session.opening, scope.step
    run, epoch = scope.session.mode.run_id(), scope.session.mode.epoch()
    return Current(
        id=run,
        step=step.number if step else None,
        key=step.key if step else digest_of(f"{run} {epoch}".encode())[1:17].hex(),
        tags=MappingProxyType(opening.tags),
        identity=opening.identity,
        parent=opening.branch.run if opening.branch and run == opening.run else None,
    )
