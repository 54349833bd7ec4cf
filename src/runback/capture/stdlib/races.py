"""Records which threads and jobs the user's code found finished.

Threads finish when the system lets them, and sooner in a replay. So even with their steps in order,
`wait` and `as_completed` could see another winner, and a timeout might not fire.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from runback.capture.stdlib.tasks import task_of
from runback.capture.stdlib.time_and_random import recalled, remember
from runback.runtime.base.patching import patch, when_imported
from runback.runtime.state.task import current_task


def install() -> None:
    when_imported("concurrent.futures", _hook)
    when_imported("asyncio", lambda asyncio: patch(asyncio, "wait", _wait_async))
    patch(threading.Thread, "is_alive", _is_alive)


class _InOrder(set[Any]):
    """Futures hash by their address, so a plain set of them has another order in every process."""

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=lambda job: task_of(job) or ""))

    def __repr__(self) -> str:
        return repr(set(self))

    def pop(self) -> Any:
        for job in self:
            self.remove(job)
            return job
        return super().pop()


async def _wait_async(wait: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    sets = await wait(*args, **kwargs)
    return tuple(map(_InOrder, sets)) if current_task() else sets


def _is_over(look: Callable[[], bool], wait: Callable[[], object]) -> bool:
    is_over = then = recalled("is over")
    if is_over is None:
        is_over = look()
    elif is_over:
        wait()
    remember("is over", is_over, was_recalled=then is not None)
    return bool(is_over)


def _is_alive(is_alive: Callable[[Any], bool], thread: threading.Thread) -> bool:
    if thread.ident is None or thread is threading.current_thread():
        return is_alive(thread)
    return not _is_over(lambda: not is_alive(thread), thread.join)


def _hook(futures: Any) -> None:
    wait = futures.wait

    def recorded_wait(
        original: Callable[..., Any], fs: Iterable[Any], *args: Any, **kwargs: Any
    ) -> Any:
        jobs = set(fs)
        if (done := _find(jobs, recalled("finished"))) is not None:
            result = wait(done)._replace(not_done=jobs - done)
        else:
            result = original(jobs, *args, **kwargs)
        remember("finished", [task_of(job) for job in result.done], was_recalled=done is not None)
        return result._make(map(_InOrder, result)) if current_task() else result

    def done(original: Callable[[Any], bool], job: Any) -> bool:
        if task_of(job) is None:
            return original(job)
        return _is_over(lambda: original(job), lambda: wait([job]))

    def outcome(original: Callable[..., Any], job: Any, timeout: float | None = None) -> Any:
        if timeout is None or task_of(job) is None:
            return original(job, timeout)
        if not _is_over(lambda: job.cancelled() or bool(wait([job], timeout).done), lambda: None):
            raise TimeoutError
        return original(job)

    def as_completed(
        original: Callable[..., Any], fs: Iterable[Any], timeout: Any = None
    ) -> Iterator[Any]:
        jobs = set(fs)
        while jobs and (done := _find(jobs, recalled("finished"))):
            jobs -= wait(done).done
            remember("finished", [task_of(job) for job in done], was_recalled=True)
            yield from done
        for job in original(jobs, timeout):
            remember("finished", [task_of(job)], was_recalled=False)
            yield job

    patch(futures.Future, "done", done)
    patch(futures.Future, "result", outcome)
    patch(futures.Future, "exception", outcome)
    patch(futures, "wait", recorded_wait)
    patch(futures, "as_completed", as_completed)


def _find(jobs: set[Any], tasks: list[str] | None) -> set[Any] | None:
    if tasks is None:
        return None
    found = {job for job in jobs if task_of(job) in tasks}
    return found if None not in tasks and len(found) == len(tasks) else None
