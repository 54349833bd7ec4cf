"""Wraps a function of any shape so that it keeps that shape: sync or async, plain or generator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, TypeAlias

from runback.runtime.base.concurrency import ASYNC, SYNC, Outcome, run_sync
from runback.runtime.pipeline.executor import End, Passage, StepStream, cross

Begin: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Passage | None]
"""Starts the step for a call with these arguments, or gives None outside a run."""
BeginAsync: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Awaitable[Passage | None]]
"""The same for an async function, where starting has to wait for the store."""

_MARK = "_runback_marked"


def wrap(function: Callable[..., Any], begin: Begin, begin_async: BeginAsync | None = None) -> Any:
    async def at_once(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Passage | None:
        return begin(args, kwargs)

    shape = function if inspect.isroutine(function) else _call_of(function)
    if inspect.isasyncgenfunction(shape):
        wrapper = _async_generator(function, begin_async or at_once)
    elif inspect.isgeneratorfunction(shape):
        wrapper = _generator(function, begin)
    elif inspect.iscoroutinefunction(shape):
        wrapper = _coroutine(function, begin_async or at_once)
    else:
        wrapper = _plain(function, begin)
    return mark(functools.update_wrapper(wrapper, function))


def mark(function: Any) -> Any:
    setattr(function, _MARK, True)
    return function


def is_marked(function: object) -> bool:
    """Whether this is one of our wrappers, or wraps one with `functools.wraps`."""
    return getattr(function, _MARK, False) is True


def _call_of(function: Any) -> Any:
    return function if isinstance(function, functools.partial) else type(function).__call__


def _plain(function: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        passage = begin(args, kwargs)
        if passage is None:
            return function(*args, **kwargs)
        return run_sync(cross(passage, SYNC)).unwrap()

    return wrapper


def _coroutine(function: Callable[..., Any], begin: BeginAsync) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        passage = await begin(args, kwargs)
        if passage is None:
            return await function(*args, **kwargs)
        return (await cross(passage, ASYNC)).unwrap()

    return wrapper


def _generator(function: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        passage = begin(args, kwargs)
        if passage is None:
            return (yield from function(*args, **kwargs))
        flow, sent = StepStream.of(passage, SYNC), None
        try:
            while not isinstance(answer := run_sync(flow.next(sent)), End):
                part = answer.unwrap()
                try:
                    sent = _sent((yield part))
                except Exception as error:
                    sent = Outcome(error=error)
            return answer.value
        finally:
            run_sync(flow.close())

    return wrapper


def _async_generator(function: Callable[..., Any], begin: BeginAsync) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        passage = await begin(args, kwargs)
        flow = StepStream.of(passage, ASYNC) if passage else _Unrecorded(function(*args, **kwargs))
        sent = None
        try:
            while not isinstance(answer := await flow.next(sent), End):
                part = answer.unwrap()
                try:
                    sent = _sent((yield part))
                except Exception as error:
                    sent = Outcome(error=error)
        finally:
            await flow.close()

    return wrapper


def _sent(value: Any) -> Outcome | None:
    return None if value is None else Outcome(value)


class _Unrecorded:
    """Stands in for the `yield from` that async generators lack."""

    def __init__(self, source: AsyncGenerator[Any, Any]) -> None:
        self._source = source
        self.close = source.aclose

    async def next(self, sent: Outcome | None) -> Outcome:
        value, error = sent or Outcome()
        try:
            return Outcome(
                await (self._source.athrow(error) if error else self._source.asend(value))
            )
        except StopAsyncIteration:
            return End()
