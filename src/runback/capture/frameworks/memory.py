"""What the adapters share for the stores in which a framework keeps an agent's memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from runback.runtime.base.concurrency import ASYNC, SYNC, run_sync
from runback.runtime.pipeline.begin import Crossing
from runback.runtime.pipeline.executor import cross
from runback.runtime.state.call import Call
from runback.runtime.state.run import Session
from runback.runtime.state.task import Scope, current_scope, outside

_records_memory: weakref.WeakKeyDictionary[Session, bool] = weakref.WeakKeyDictionary()


def memory_scope() -> Scope | None:
    """The scope in which a use of a store is a step. There is none inside another such step, or
    in the rerun of a run that was recorded without these steps."""
    scope = current_scope()
    if scope is None or (scope.step and isinstance(scope.step.call, MemoryCall)):
        return None
    session = scope.session
    if session.turns is None:
        return scope
    if session not in _records_memory:
        with session.lock, outside():
            _records_memory[session] = session.turns.mode.recording.launch.records_memory
    return scope if _records_memory[session] else None


class MemoryCall(Call):
    """One call of a store's method. A write is an effect, which a fork simulates."""

    kind = "memory"
    can_stand_in = True
    crossing: Crossing

    def __init__(
        self, name: str, given: dict[str, Any], perform: Callable[[], Any], *, effect: bool
    ) -> None:
        self.name, self.input, self.effect, self._perform = name, given, effect, perform
        self.was_performed = False

    def perform(self) -> Any:
        self.was_performed = True
        return self._perform()

    def through(self, function: Callable[..., Any]) -> Any:
        return function(**self.input)

    def take(self, scope: Scope) -> Any:
        self.crossing = Crossing(scope, self)
        return run_sync(cross(self.crossing, SYNC)).unwrap()

    async def take_async(self, scope: Scope) -> Any:
        self.crossing = Crossing(scope, self)
        return (await cross(self.crossing, ASYNC)).unwrap()
