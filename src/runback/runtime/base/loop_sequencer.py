"""Lets an async agent finish reacting to one result before it gets the next.

Two results that arrive in the same iteration of an event loop race through the agent's own code, in
a way that no replay could repeat. So a result that had to be waited for is returned only when the
loop has nothing else to do, both while recording and in a replay. That takes microseconds, and to
the agent it looks like network latency.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Generator
from contextlib import AbstractAsyncContextManager
from typing import Any
from weakref import WeakKeyDictionary

_MAX_ITERATIONS = 32


class LoopSequencer:
    def __init__(self) -> None:
        self._queues: WeakKeyDictionary[Any, dict[str, AbstractAsyncContextManager[None]]] = (
            WeakKeyDictionary()
        )

    def queue(self, name: str) -> AbstractAsyncContextManager[None]:
        """Returns a lock that lets the tasks of the running loop through in order of arrival."""
        asyncio = sys.modules["asyncio"]
        queues = self._queues.setdefault(asyncio.get_running_loop(), {})
        if name not in queues:
            queues[name] = asyncio.Lock()
        return queues[name]

    async def wait(self) -> None:
        """Waits until the loop is idle, but only for a limited number of iterations."""
        loop = sys.modules["asyncio"].get_running_loop()
        async with self.queue("idle"):
            for _ in range(_MAX_ITERATIONS):
                # A loop that hides its ready callbacks, as uvloop does, gets every iteration.
                if not getattr(loop, "_ready", True):
                    break
                await _next_iteration()


@types.coroutine
def _next_iteration() -> Generator[None, None, None]:
    yield
