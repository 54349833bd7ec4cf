"""What all streams share: the streams of steps, and that of an `@agent` which is a generator."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from runback.core.errors import Error, Stop
from runback.core.outcome import End, Outcome
from runback.runtime.base import log
from runback.runtime.base.concurrency import Concurrency, run_sync
from runback.runtime.base.workers import is_collecting, workers
from runback.runtime.state.run import RunContext


class Stream:
    """A result that comes in chunks. The agent may take other steps while the stream is open.

    A stream ends exactly once: at its last chunk, by an interruption, or by being abandoned.
    """

    def __init__(self, run: RunContext, io: Concurrency) -> None:
        self.is_over = False
        self._run = run
        self._io = io

    async def next(self, sent: Outcome | None = None) -> Outcome:
        """Returns the next chunk, an error, or `End`. `sent` is what the agent sends or throws."""
        if self.is_over:
            return End()
        try:
            return await self._next(sent)
        except BaseException as cause:
            if self._set_over():
                self._interrupt(cause)
            raise

    async def close(self) -> None:
        """Closes the source of the chunks, and abandons the stream if it has not ended."""
        if self._io.is_async or not is_collecting():
            await self._close()
        else:
            # The collector may have broken into `ContextVar.set`, and Python 3.11 crashes if that
            # context is changed meanwhile.
            copy_context().run(run_sync, self._close())

    def abandon(self) -> None:
        if self.is_over:
            return
        if is_collecting() and not sys.is_finalizing():
            # This thread may be in the middle of a commit, with locks that ending a step needs.
            _collected.add(self)
            workers.start(self.abandon_collected)
        elif self._set_over():
            self._abandon()

    def abandon_collected(self) -> None:
        # The lock keeps the run and the process from ending halfway through.
        with self._run.control.lock:
            try:
                self.abandon()
            except (Stop, Error) as problem:
                # The run remembers why it stopped, and reports that itself.
                log.debug("a dropped stream ended with %s", type(problem).__name__)
            finally:
                _collected.discard(self)

    def _set_over(self) -> bool:
        """Returns whether the stream was still open."""
        was_open, self.is_over = not self.is_over, True
        self._run.control.in_flight.streams.discard(self.abandon)
        return was_open

    async def _close(self) -> None:
        self.abandon()

    async def _next(self, sent: Outcome | None) -> Outcome:
        raise NotImplementedError

    def _interrupt(self, cause: BaseException) -> None:
        raise NotImplementedError

    def _abandon(self) -> None:
        raise NotImplementedError


_collected: set[Stream] = set()


@atexit.register
def _abandon_collected() -> None:
    for stream in list(_collected):
        stream.abandon_collected()


class ChunkSource:
    """The iterator behind a live stream, sync or async. It is made when it is first advanced."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self._start = start
        self.iterator: Any = None

    def advance(self, sent: Outcome | None) -> Any:
        """Returns the next chunk, or for an async iterator an awaitable of it."""
        if self.iterator is None:
            iterable = self._start()
            self.iterator = aiter(iterable) if hasattr(iterable, "__aiter__") else iter(iterable)
        iterator = self.iterator
        is_async = hasattr(iterator, "__anext__")
        if sent is None:
            return anext(iterator) if is_async else next(iterator)
        if sent.error is not None:
            return iterator.athrow(sent.error) if is_async else iterator.throw(sent.error)
        return iterator.asend(sent.value) if is_async else iterator.send(sent.value)

    def detach(self) -> Callable[[], Any] | None:
        """Lets go of the iterator, and returns the function that closes it, if it has one."""
        iterator, self.iterator = self.iterator, None
        return getattr(iterator, "aclose", None) or getattr(iterator, "close", None)


def end_of(outcome: Outcome) -> End | None:
    """Returns `End` if the outcome of `advance` says that the iterator is exhausted."""
    if isinstance(outcome.error, StopIteration | StopAsyncIteration):
        return End(getattr(outcome.error, "value", None))
    return None
