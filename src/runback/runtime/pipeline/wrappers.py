"""Wraps a function of any shape so that it keeps that shape: sync or async, plain or generator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from runback.core.outcome import End, Outcome
from runback.runtime.base.concurrency import ASYNC, SYNC, Concurrency, run_sync

if TYPE_CHECKING:
    from runback.runtime.pipeline.stream_base import Stream


class BegunCall(Protocol):
    """A call that has begun: a step, or the outermost call of an `@agent`."""

    def execute(self, io: Concurrency) -> Coroutine[Any, Any, Outcome]: ...

    def stream(self, io: Concurrency) -> Stream: ...


Begin: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], BegunCall | None]
"""Begins the call with these arguments, or returns None outside a run."""
BeginAsync: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Awaitable[BegunCall | None]]
"""The same for an async function, where beginning has to wait for the store."""

_MARK = "_runback_marked"


def wrap(function: Callable[..., Any], begin: Begin, begin_async: BeginAsync | None = None) -> Any:
    async def begin_at_once(args: tuple[Any, ...], kwargs: dict[str, Any]) -> BegunCall | None:
        return begin(args, kwargs)

    shape = function if inspect.isroutine(function) else _call_method_of(function)
    if inspect.isasyncgenfunction(shape):
        wrapper = _async_generator(function, begin_async or begin_at_once)
    elif inspect.isgeneratorfunction(shape):
        wrapper = _generator(function, begin)
    elif inspect.iscoroutinefunction(shape):
        wrapper = _coroutine(function, begin_async or begin_at_once)
    else:
        wrapper = _plain(function, begin)
    return mark(functools.update_wrapper(wrapper, function))


def mark(function: Any) -> Any:
    setattr(function, _MARK, True)
    return function


def is_marked(function: object) -> bool:
    """Whether this is one of Runback's wrappers, or wraps one with `functools.wraps`."""
    return getattr(function, _MARK, False) is True


def _call_method_of(function: Any) -> Any:
    return function if isinstance(function, functools.partial) else type(function).__call__


def _plain(function: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        begun = begin(args, kwargs)
        if begun is None:
            return function(*args, **kwargs)
        return run_sync(begun.execute(SYNC)).unwrap()

    return wrapper


def _coroutine(function: Callable[..., Any], begin: BeginAsync) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        begun = await begin(args, kwargs)
        if begun is None:
            return await function(*args, **kwargs)
        outcome = await begun.execute(ASYNC)
        return outcome.unwrap()

    return wrapper


def _generator(function: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        begun = begin(args, kwargs)
        if begun is None:
            return (yield from function(*args, **kwargs))
        stream = begun.stream(SYNC)
        sent = None
        try:
            while True:
                outcome = run_sync(stream.next(sent))
                if isinstance(outcome, End):
                    return outcome.value
                chunk = outcome.unwrap()
                try:
                    sent = _as_sent((yield chunk))
                except Exception as error:
                    sent = Outcome(error=error)
        finally:
            run_sync(stream.close())

    return wrapper


def _async_generator(function: Callable[..., Any], begin: BeginAsync) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        begun = await begin(args, kwargs)
        stream = begun.stream(ASYNC) if begun else _UnrecordedStream(function(*args, **kwargs))
        sent = None
        try:
            while True:
                outcome = await stream.next(sent)
                if isinstance(outcome, End):
                    return
                chunk = outcome.unwrap()
                try:
                    sent = _as_sent((yield chunk))
                except Exception as error:
                    sent = Outcome(error=error)
        finally:
            await stream.close()

    return wrapper


def _as_sent(value: Any) -> Outcome | None:
    return None if value is None else Outcome(value)


class _UnrecordedStream:
    """Takes the place of the `yield from` that async generators lack."""

    def __init__(self, source: AsyncGenerator[Any, Any]) -> None:
        self._source = source
        self.close = source.aclose

    async def next(self, sent: Outcome | None) -> Outcome:
        value, error = sent or Outcome()
        try:
            if error:
                return Outcome(await self._source.athrow(error))
            return Outcome(await self._source.asend(value))
        except StopAsyncIteration:
            return End()
