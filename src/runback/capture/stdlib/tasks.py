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
        start(thread)
        return
    token = object()
    run = thread.run
    task = parent.spawn(token, getattr(thread, "_target", None))

    def run_in_task() -> None:
        try:
            with entered(task), suppress(Stop):
                run()
        finally:
            vars(thread).pop("run", None)
            end_task(task.run, token)

    thread.run = run_in_task
    start(thread)


def _submit(
    submit: Callable[..., Any], pool: object, job: Any, /, *args: Any, **kwargs: Any
) -> Any:
    parent = current_task()
    if parent is None:
        return submit(pool, job, *args, **kwargs)
    token = object()
    task = parent.spawn(token, _work_of(job))

    def job_in_task(*args: Any, **kwargs: Any) -> Any:
        with entered(task):
            return _with_task(job, task)(*args, **kwargs)

    # A worker thread works for many runs, so it must not inherit the run that starts it.
    _starting_workers.now = True
    try:
        return _track(task, token, lambda: submit(pool, job_in_task, *args, **kwargs))
    finally:
        _starting_workers.now = False


def _work_of(job: Any) -> Any:
    """Looks through the `partial(context.run, partial(function))` of `asyncio.to_thread`."""
    while isinstance(job, functools.partial):
        job = next(filter(callable, job.args), job.func)
    return job


def _with_task(job: Any, task: TaskContext) -> Any:
    """Sets the task in a job's own context, if it brings one as `asyncio.to_thread` does."""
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
        own = kwargs.get("context")
        if own is not None and CURRENT_TASK not in own:
            with suppress(RuntimeError):
                own.run(CURRENT_TASK.set, None)
        return create(*args, **kwargs)
    token = object()
    task = parent.spawn(token, args[-1])
    context = kwargs.get("context") or contextvars.copy_context()
    # This fails only for a context that is in use, and such a context has its task already.
    with suppress(RuntimeError):
        context.run(CURRENT_TASK.set, task)
    return _track(task, token, lambda: create(*args, **{**kwargs, "context": context}))


def label_of(future: object) -> str | None:
    """Returns the label of the task behind a future, if a run started it."""
    return getattr(future, "_runback_task", None)


def _track(task: TaskContext, token: object, start: Callable[[], Any]) -> Any:
    def done(future: Any) -> None:
        end_task(task.run, token)
        # Retrieving the exception keeps asyncio from logging the stop as an unhandled error.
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
