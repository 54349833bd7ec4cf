"""The little that differs between sync and async.

The drivers are written once, as coroutines. In the sync manner nothing that they await ever
suspends, so `run_sync` runs one to its end without an event loop.
"""

from __future__ import annotations

import contextvars
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from runback.core.errors import Stop
from runback.core.outcome import Outcome
from runback.runtime.base.workers import workers

T = TypeVar("T")

POLL_INTERVAL = 0.01
"""Seconds between two looks at what other tasks are doing, where that is rarely needed."""


def is_interruption(error: BaseException) -> bool:
    """Whether this was done to the body, rather than being its answer."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_interruption, error.exceptions))
    cancelled = getattr(sys.modules.get("asyncio"), "CancelledError", Stop)
    return isinstance(error, (Stop, KeyboardInterrupt, GeneratorExit, cancelled))


def is_on_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and asyncio._get_running_loop() is not None


class Waiter(Protocol):
    def wake(self) -> None:
        """May be called from any thread."""

    async def wait(self, seconds: float | None) -> bool:
        """Whether it rang in time."""


class _ThreadWaiter:
    def __init__(self) -> None:
        self._event = threading.Event()

    def wake(self) -> None:
        self._event.set()

    async def wait(self, seconds: float | None) -> bool:
        return self._event.wait(seconds)


class _LoopWaiter:
    def __init__(self) -> None:
        self._loop = sys.modules["asyncio"].get_running_loop()
        self._future = self._loop.create_future()

    def wake(self) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._settle, True)

    async def wait(self, seconds: float | None) -> bool:
        if seconds is None:
            return bool(await self._future)
        timer = self._loop.call_later(seconds, self._settle, False)
        try:
            return bool(await self._future)
        finally:
            timer.cancel()

    def _settle(self, rang: bool) -> None:
        if not self._future.done():
            self._future.set_result(rang)


class Concurrency:
    """How a step waits: by blocking its thread, or by awaiting."""

    is_async: bool
    waiter: Callable[[], Waiter]

    @property
    def blocks_loop(self) -> bool:
        """Whether waiting here would keep this thread's event loop from running."""
        return not self.is_async and is_on_loop()

    @property
    def has_loop(self) -> bool:
        """Whether other asyncio tasks can run while this waits."""
        return self.is_async and is_on_loop()

    async def in_thread(self, work: Callable[[], T]) -> T:
        """For what waits for the store. A cancellation ends the wait, and not the work."""
        if not self.has_loop:
            return work()
        waiter, answers = self.waiter(), []

        def job() -> None:
            try:
                answers.append(Outcome(work()))
            except BaseException as error:
                answers.append(Outcome(error=error))
            waiter.wake()

        workers.start(job)
        await waiter.wait(None)
        return answers[0].unwrap()  # type: ignore[no-any-return]

    async def call(self, body: Callable[[], Any]) -> Outcome:
        try:
            value = body()
            return Outcome(await value if self.is_async and inspect.isawaitable(value) else value)
        except BaseException as error:
            if is_interruption(error):
                raise
            return Outcome(error=error)

    async def call_user_function(self, function: Callable[[], Any]) -> Any:
        """Calls a function of the user's that may be async although its caller is not."""
        value = function()
        if not inspect.isawaitable(value):
            return value
        return await value if self.is_async else run_to_end(value)

    async def shielded(self, work: Coroutine[Any, Any, T]) -> T:
        """A cancellation takes effect only once the work is done."""
        return await work


class _SyncConcurrency(Concurrency):
    is_async = False
    has_loop = False
    waiter = _ThreadWaiter


class _AsyncConcurrency(Concurrency):
    is_async = True
    waiter = _LoopWaiter

    async def shielded(self, work: Coroutine[Any, Any, T]) -> T:
        if not self.has_loop:
            return await work
        asyncio = sys.modules["asyncio"]
        # `asyncio.shield` is not enough: a loop that is closing cancels every task.
        task = type("Shielded", (asyncio.Task,), {"cancel": lambda *_, **__: False})(work)
        cancellation = None
        while not task.done():
            try:
                await asyncio.shield(task)
            except asyncio.CancelledError as signal:
                cancellation = signal
        if cancellation:
            raise cancellation
        return task.result()  # type: ignore[no-any-return]


SYNC = _SyncConcurrency()
ASYNC = _AsyncConcurrency()


def run_to_end(work: Awaitable[T]) -> T:
    """On an event loop of its own, in another thread if this one has one."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def main() -> T:
        return await work

    if asyncio._get_running_loop() is None:
        return asyncio.run(main())
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, asyncio.run, main()).result()


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise RuntimeError("a sync step tried to suspend")
