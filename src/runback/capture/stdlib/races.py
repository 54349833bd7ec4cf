"""Records which threads and futures the user's code found finished.

Threads finish when the system lets them, and sooner in a replay. So even with their steps in order,
`wait` and `as_completed` could see another winner, and a timeout might not fire.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from runback.capture.stdlib.tasks import label_of
from runback.capture.stdlib.time_and_random import record_value, recorded_value
from runback.runtime.base.patching import patch, when_imported
from runback.runtime.state.task import current_task


def install() -> None:
    when_imported("concurrent.futures", _hook)
    when_imported("asyncio", lambda asyncio: patch(asyncio, "wait", _wait_async))
    patch(threading.Thread, "is_alive", _is_alive)


class _InOrder(set[Any]):
    """Futures hash by their address, so a plain set of them has another order in every process."""

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=lambda future: label_of(future) or ""))

    def __repr__(self) -> str:
        return repr(set(self))

    def pop(self) -> Any:
        for future in self:
            self.remove(future)
            return future
        return super().pop()


async def _wait_async(wait: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    sets = await wait(*args, **kwargs)
    return tuple(map(_InOrder, sets)) if current_task() else sets


def _is_over(check: Callable[[], bool], wait: Callable[[], object]) -> bool:
    """Whether the work is over. If the recording says so, this first waits until it really is."""
    recorded = recorded_value("is over")
    is_over = check() if recorded is None else recorded
    if recorded:
        wait()
    record_value("is over", is_over, was_recorded=recorded is not None)
    return bool(is_over)


def _is_alive(is_alive: Callable[[Any], bool], thread: threading.Thread) -> bool:
    if thread.ident is None or thread is threading.current_thread():
        return is_alive(thread)
    return not _is_over(lambda: not is_alive(thread), thread.join)


def _hook(library: Any) -> None:
    wait = library.wait

    def recorded_wait(
        original: Callable[..., Any], fs: Iterable[Any], *args: Any, **kwargs: Any
    ) -> Any:
        futures = set(fs)
        done = _find(futures, recorded_value("finished"))
        if done is not None:
            result = wait(done)._replace(not_done=futures - done)
        else:
            result = original(futures, *args, **kwargs)
        record_value(
            "finished", [label_of(future) for future in result.done], was_recorded=done is not None
        )
        return result._make(map(_InOrder, result)) if current_task() else result

    def done(original: Callable[[Any], bool], future: Any) -> bool:
        if label_of(future) is None:
            return original(future)
        return _is_over(lambda: original(future), lambda: wait([future]))

    def outcome(original: Callable[..., Any], future: Any, timeout: float | None = None) -> Any:
        if timeout is None or label_of(future) is None:
            return original(future, timeout)
        if not _is_over(
            lambda: future.cancelled() or bool(wait([future], timeout).done), lambda: None
        ):
            raise TimeoutError
        return original(future)

    def as_completed(
        original: Callable[..., Any], fs: Iterable[Any], timeout: Any = None
    ) -> Iterator[Any]:
        futures = set(fs)
        while futures:
            done = _find(futures, recorded_value("finished"))
            if not done:
                break
            futures -= wait(done).done
            record_value("finished", [label_of(future) for future in done], was_recorded=True)
            yield from done
        for future in original(futures, timeout):
            record_value("finished", [label_of(future)], was_recorded=False)
            yield future

    patch(library.Future, "done", done)
    patch(library.Future, "result", outcome)
    patch(library.Future, "exception", outcome)
    patch(library, "wait", recorded_wait)
    patch(library, "as_completed", as_completed)


def _find(futures: set[Any], labels: list[str] | None) -> set[Any] | None:
    """Returns the futures with these labels, or None unless all of them are found."""
    if labels is None:
        return None
    found = {future for future in futures if label_of(future) in labels}
    return found if None not in labels and len(found) == len(labels) else None
