"""Carries the run into the tasks, threads and pool jobs that the agent starts.

Without this, a step in a thread would be a plain call, and a replay would perform it.
"""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from runback.core.errors import Stop
from runback.runtime.base.context import CURRENT_TASK, entered
from runback.runtime.base.patching import patch, when_imported
from runback.runtime.state.task import TaskContext, current_task, end_task

_starting_workers = threading.local()


def install() -> None:
    patch(threading.Thread, "start", _start_thread)
    when_imported("concurrent.futures.thread", _hook_pools)
    when_imported("asyncio.base_events", _hook_asyncio)


def _hook_pools(module: ModuleType) -> None:
    patch(module.ThreadPoolExecutor, "submit", _submit)


def _hook_asyncio(module: ModuleType) -> None:
    patch(module.BaseEventLoop, "create_task", _create_task)


def _start_thread(start: Callable[..., None], thread: Any) -> None:
    parent = current_task()
    if parent is None or getattr(_starting_workers, "now", False) or thread.ident is not None:
        return start(thread)
    token, run = object(), thread.run
    task = parent.spawn(token, getattr(thread, "_target", None))

    def run_in_scope() -> None:
        try:
            with entered(task), suppress(Stop):
                run()
        finally:
            vars(thread).pop("run", None)
            end_task(task.run, token)

    thread.run = run_in_scope
    return start(thread)


def _submit(
    submit: Callable[..., Any], pool: object, job: Any, /, *args: Any, **kwargs: Any
) -> Any:
    parent = current_task()
    if parent is None:
        return submit(pool, job, *args, **kwargs)
    token = object()
    task = parent.spawn(token, _work_of(job))

    def job_in_scope(*args: Any, **kwargs: Any) -> Any:
        with entered(task):
            return _rescoped(job, task)(*args, **kwargs)

    # A worker serves many runs, so it must not take on the one that happened to start it.
    _starting_workers.now = True
    try:
        return _track(task, token, lambda: submit(pool, job_in_scope, *args, **kwargs))
    finally:
        _starting_workers.now = False


def _work_of(job: Any) -> Any:
    """Looks through the `partial(context.run, partial(function))` of `asyncio.to_thread`."""
    while isinstance(job, functools.partial):
        job = next(filter(callable, job.args), job.func)
    return job


def _rescoped(job: Any, task: TaskContext) -> Any:
    """A job that brings its own context, as `asyncio.to_thread`'s does, would hide its scope."""
    target = job.func if isinstance(job, functools.partial) else job
    context = getattr(target, "__self__", None)
    if isinstance(context, contextvars.Context):
        with suppress(RuntimeError):
            context.run(CURRENT_TASK.set, task)
    return job


def _create_task(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    parent = current_task()
    if parent is None:
        # In a context of its own, the task would otherwise fall back to the process's run.
        if (own := kwargs.get("context")) is not None and CURRENT_TASK not in own:
            with suppress(RuntimeError):
                own.run(CURRENT_TASK.set, None)
        return create(*args, **kwargs)
    token = object()
    task = parent.spawn(token, args[-1])
    context = kwargs.get("context") or contextvars.copy_context()
    # This fails only for a context that is in use, and that one has a scope already.
    with suppress(RuntimeError):
        context.run(CURRENT_TASK.set, task)
    return _track(task, token, lambda: create(*args, **{**kwargs, "context": context}))


def task_of(future: object) -> str | None:
    return getattr(future, "_runback_task", None)


def _track(task: TaskContext, token: object, start: Callable[[], Any]) -> Any:
    def done(future: Any) -> None:
        end_task(task.run, token)
        # Looking at the exception keeps asyncio from logging a stop as one that nobody saw.
        if task.run.mode.diagnostics.stopped and not future.cancelled():
            future.exception()

    try:
        future = start()
    except BaseException:
        end_task(task.run, token)
        raise
    future.add_done_callback(done)
    with suppress(AttributeError):
        future._runback_task = task.label
    return future
