"""Lets the agent finish reacting to one answer before it is given the next.

Two answers that land in the same pass of an event loop race through the agent's own code, in a way
that no replay could repeat. So an answer that had to be waited for is handed over only when the
loop has nothing else to do, both while recording and in a replay. That takes microseconds, and to
the agent it is as if the network had taken them.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Generator
from contextlib import AbstractAsyncContextManager
from typing import Any
from weakref import WeakKeyDictionary

_MAX_PASSES = 32


class LoopSequencer:
    def __init__(self) -> None:
        self._queues: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def queue(self, name: str) -> AbstractAsyncContextManager[None]:
        """Lets the tasks of this event loop through one at a time, in the order of their coming."""
        asyncio = sys.modules["asyncio"]
        queues = self._queues.setdefault(asyncio.get_running_loop(), {})
        return queues.get(name) or queues.setdefault(name, asyncio.Lock())  # type: ignore[no-any-return]

    async def wait(self) -> None:
        loop = sys.modules["asyncio"].get_running_loop()
        async with self.queue("idle"):
            for _ in range(_MAX_PASSES):
                # A loop that does not show what it has ready, as uvloop, gets every pass.
                if not getattr(loop, "_ready", True):
                    break
                await _pass()


@types.coroutine
def _pass() -> Generator[None, None, None]:
    yield
