"""Takes a call across the boundary: in one go, or as a stream. Sync and async share this code."""

from __future__ import annotations

import atexit
import inspect
import sys
import types
from collections.abc import Callable, Generator
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, Protocol

from runback.core.errors import Error, Stop
from runback.runtime.base.concurrency import ASYNC, SYNC, Concurrency, Outcome, run_sync
from runback.runtime.base.workers import is_collecting, workers
from runback.runtime.pipeline.begin import Crossing
from runback.runtime.state.call import Call
from runback.runtime.state.run import Session
from runback.runtime.state.task import Scope, entered


class Passage(Protocol):
    """Something with a body to run: a step, or the outermost call of an `@agent`."""

    session: Session
    call: Call
    scope: Scope
    has_waited: bool
    is_suspended: bool

    async def admit(self, io: Concurrency) -> None: ...
    def body(self) -> Any: ...
    def resume(self) -> None: ...
    def pause(self) -> None: ...
    async def turn(self, io: Concurrency) -> None: ...
    async def spool(self, index: int, part: Any, io: Concurrency) -> None: ...
    async def finish(
        self, answer: Outcome, io: Concurrency, *, ending: str | None = ...
    ) -> None: ...
    def end(self, answer: Outcome, *, ending: str | None = ..., at: int | None = ...) -> None: ...
    def interrupt(self, cause: BaseException, output: Any = ...) -> None: ...


async def cross(
    passage: Passage, io: Concurrency, body: Callable[[], Any] | None = None
) -> Outcome:
    answer = Outcome()
    if not io.is_async and isinstance(passage, Crossing) and passage.is_to_be_awaited:
        return Outcome(_later(passage))
    try:
        await passage.admit(io)
        if isinstance(passage, Crossing) and passage.is_served:
            await passage.turn(io)
            answer = passage.answer()
            passage.deliver()
            return answer
        answer = await _inside(passage, io, body or passage.body)
        if not io.is_async and inspect.iscoroutine(coroutine := answer.value):
            return Outcome(_later(passage, lambda: coroutine))
        await passage.turn(io)
    except BaseException as cause:
        # An effect may have been done by then, and its result is evidence.
        passage.interrupt(cause, answer.value)
        raise
    await passage.finish(answer, io)
    return answer


async def _later(passage: Passage, body: Callable[[], Any] | None = None) -> Any:
    """For a plain function that returns a coroutine, as a decorator's wrapper may."""
    passage.call.was_awaited = True
    return (await cross(passage, ASYNC, body)).unwrap()


def take(scope: Scope, call: Call) -> Any:
    return run_sync(cross(Crossing(scope, call), SYNC)).unwrap()


async def take_async(scope: Scope, call: Call) -> Any:
    return (await cross(Crossing(scope, call), ASYNC)).unwrap()


def mark(scope: Scope, call: Call) -> Any:
    """Takes a step that has no body. It need not wait for its turn, which would block an event
    loop. Gives None, unless a fork has given it a result."""
    crossing = Crossing(scope, call)
    if not crossing.is_served:
        run_sync(crossing.admit(SYNC))
        return crossing.end(Outcome())
    answer = crossing.answer()
    crossing.deliver()
    return answer.value


@types.coroutine
def _inside(
    passage: Passage, io: Concurrency, body: Callable[[], Any]
) -> Generator[Any, Any, Outcome]:
    """Runs a body in its step's scope, telling the step each time that control comes and goes."""
    running, sent = io.call(body), Outcome()
    with entered(passage.scope):
        while True:
            passage.resume()
            try:
                awaited = running.throw(sent.error) if sent.error else running.send(sent.value)
            except StopIteration as done:
                return done.value  # type: ignore[no-any-return]
            finally:
                passage.pause()
            passage.has_waited = True
            try:
                sent = Outcome((yield awaited))
            except BaseException as error:
                sent = Outcome(error=error)


class End(Outcome):
    """A stream has no more parts. `value` is what its generator returned."""


class StepStream:
    """A step whose answer comes in parts. The agent may take other steps while it is open."""

    def __init__(self, passage: Passage, io: Concurrency, piecemeal: bool) -> None:
        self.is_over = False
        self.served = passage if isinstance(passage, Crossing) and passage.is_served else None
        self._manner = io
        self._session = passage.session
        self.is_piecemeal = piecemeal
        """Whether parts go to the agent as they come, so that each must be on disk."""
        if isinstance(passage, Crossing):
            self._session.flows.add(self)

    @staticmethod
    def of(passage: Passage, io: Concurrency, *, piecemeal: bool = True) -> StepStream:
        if isinstance(passage, Crossing) and passage.is_served:
            return _ServedFlow(passage, io, piecemeal)
        return _LiveFlow(passage, io, piecemeal)

    async def next(self, sent: Outcome | None = None) -> Outcome:
        """The next part, an error, or `End`. `sent` is what the agent sends or throws in."""
        if self.is_over:
            return End()
        try:
            return await self._next(sent)
        except BaseException as cause:
            if self._set_over():
                self._interrupt(cause)
            raise

    async def close(self) -> None:
        self.abandon()

    def abandon(self) -> None:
        if is_collecting() and not (self.is_over or sys.is_finalizing()):
            # This thread may be in the middle of a commit, with locks that ending a step needs.
            _collected.add(self)
            workers.start(self.abandon_collected)
        elif self._set_over():
            self._abandon()

    def abandon_collected(self) -> None:
        """Under the lock, so that neither the run nor the process ends halfway through."""
        with self._session.lock, suppress(Stop, Error):
            try:
                self.abandon()
            finally:
                _collected.discard(self)

    def _set_over(self) -> bool:
        was_open, self.is_over = not self.is_over, True
        self._session.flows.discard(self)
        return was_open

    async def _next(self, sent: Outcome | None) -> Outcome:
        raise NotImplementedError

    def _interrupt(self, cause: BaseException) -> None:
        raise NotImplementedError

    def _abandon(self) -> None:
        raise NotImplementedError


_collected: set[StepStream] = set()


@atexit.register
def _abandon_collected() -> None:
    for flow in list(_collected):
        flow.abandon_collected()


class _LiveFlow(StepStream):
    def __init__(self, passage: Passage, io: Concurrency, piecemeal: bool) -> None:
        super().__init__(passage, io, piecemeal)
        self._passage = passage
        self._source: Any = None
        self._parts: list[Any] = []
        self._last: int | None = None

    async def close(self) -> None:
        if is_collecting() and not self._manner.is_async:
            # The collector may have broken into `ContextVar.set`, and Python 3.11 crashes if that
            # context is changed meanwhile.
            return copy_context().run(run_sync, self._close())
        return await self._close()

    async def _close(self) -> None:
        source, self._source = self._source, None
        close = getattr(source, "aclose", None) or getattr(source, "close", None)
        try:
            if close:
                (await _inside(self._passage, self._manner, close)).unwrap()
        finally:
            self.abandon()

    async def _next(self, sent: Outcome | None) -> Outcome:
        passage = self._passage
        if self._source is None:
            await passage.admit(self._manner)
        passage.is_suspended = False
        answer = await _inside(passage, self._manner, partial(self._advance, sent))
        passage.is_suspended = True
        if answer.error is None:
            part = passage.call.keep(answer.value)
            if self.is_piecemeal:
                await passage.spool(len(self._parts) + 1, part, self._manner)
            self._parts.append(part)
            with self._session.lock:
                self._last = self._session.tick()
            return answer
        await passage.turn(self._manner)
        self._set_over()
        if isinstance(answer.error, StopIteration | StopAsyncIteration):
            returned = getattr(answer.error, "value", None)
            # A generator's return value is kept the way it travels: in its StopIteration.
            stop = None if returned is None else StopIteration(returned)
            ending = "returned" if stop else None
            await passage.finish(Outcome(self._parts, stop), self._manner, ending=ending)
            return End(returned)
        await passage.finish(Outcome(self._parts or None, answer.error), self._manner)
        return answer

    def _advance(self, sent: Outcome | None) -> Any:
        if self._source is None:
            source = self._passage.body()
            self._source = aiter(source) if hasattr(source, "__aiter__") else iter(source)
        source, prefix = self._source, "a" if hasattr(self._source, "__anext__") else ""
        if sent is None:
            return anext(source) if prefix else next(source)
        if sent.error is not None:
            return getattr(source, f"{prefix}throw")(sent.error)
        return getattr(source, f"{prefix}send")(sent.value)

    def _interrupt(self, cause: BaseException) -> None:
        self._passage.interrupt(cause, self._parts or None)

    def _abandon(self) -> None:
        if not self._parts and isinstance(self._passage, Crossing) and self._passage.is_effect:
            # It was begun and never answered, so its status stays `unknown`.
            return
        # When a dropped stream is closed is up to the garbage collector, so its place in the
        # order of events is that of its last part.
        self._passage.end(Outcome(self._parts), ending="abandoned", at=self._last)


class _ServedFlow(StepStream):
    def __init__(self, crossing: Crossing, io: Concurrency, piecemeal: bool) -> None:
        super().__init__(crossing, io, piecemeal)
        self._crossing = crossing
        self._answer: Outcome | None = None
        self._served = 0

    async def _next(self, sent: Outcome | None) -> Outcome:
        crossing = self._crossing
        await crossing.admit(self._manner)
        if sent and sent.error is not None:
            self.abandon()
            return sent
        if sent:
            crossing.cannot_tell(None, "what is sent into a generator is not recorded")
        if crossing.recorded and "edited_from" in crossing.recorded.facts:
            crossing.cannot_tell(
                "edited", "a generator's edits to its arguments cannot be repeated"
            )
        answer = self._answer = self._answer or crossing.answer()
        parts = [] if answer.value is None else answer.value
        if not isinstance(parts, list):
            problem = f"Step {crossing.number} is a generator, so its result is a list of parts."
            self._session.fail(Error(problem, """For example: --result '["one", "two"]'"""))
        if self._served < len(parts):
            self._served += 1
            if self._served == len(parts) and crossing.was_abandoned:
                await crossing.turn(self._manner)
                crossing.deliver()
            return Outcome(parts[self._served - 1])
        if crossing.was_cut_off:
            crossing.cannot_tell(None, "the agent reads further than the recording of this stream")
        await crossing.turn(self._manner)
        self.abandon()
        if answer.error is None or isinstance(answer.error, StopIteration):
            return End(getattr(answer.error, "value", None))
        return Outcome(error=answer.error)

    def _interrupt(self, cause: BaseException) -> None:
        self._crossing.interrupt(cause)

    def _abandon(self) -> None:
        self._crossing.deliver()
