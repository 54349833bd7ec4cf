"""Skips the sleeps that the recorded run has finished, and the pause before a replayed retry.

A sleep is finished if the recording let that much time pass before its next event. It is only
skipped if nothing else could happen meanwhile, since a sleep may be one side of a race. A library's
sleeps are left alone, because the clock that it reads is not recorded and would disagree.
"""

from __future__ import annotations

import functools
import math
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from runback.capture.outside.tracker import CodeRegion, region_of
from runback.capture.stdlib.tasks import label_of
from runback.core.replay.modes.live_replay import LiveReplayMode
from runback.runtime.base import call_sites
from runback.runtime.base.concurrency import is_on_loop
from runback.runtime.base.patching import patch, replace, when_imported
from runback.runtime.state.task import TaskContext, current_task

_LONGEST_JUMP = 86_400
"""Seconds. A back-off that doubles without end would otherwise overflow the calendar."""


def install() -> None:
    replace(time, "sleep", _Sleep(time.sleep))
    when_imported("asyncio", lambda asyncio: patch(asyncio, "sleep", _sleep_async))
    when_imported("anyio", lambda anyio: patch(anyio, "sleep", _sleep_async))


def _can_skip(seconds: object) -> bool:
    task = current_task()
    if task is None or task.run.replayer is None:
        return False
    with task.run.control.lock:
        if task.run.replayer.mode.has_fault and _skip_around_fault(task, seconds):
            return True
        if task.run.replayer.mode.is_retry_due(task.label, task.is_alone):
            return True
        return isinstance(seconds, int | float) and seconds > 0 and _skip(task, seconds)


def _skip_around_fault(task: TaskContext, seconds: object) -> bool:
    """A fork with a fault waits for no service, so its agent's clocks can jump instead."""
    assert task.run.replayer
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        return False
    is_back_off = task.run.replayer.mode.is_backing_off(task.label)
    if not is_back_off and (call_sites.users_caller(()) is None or _may_race(task)):
        return False
    task.run.readings.lead += min(seconds, _LONGEST_JUMP)
    return True


def _skip(task: TaskContext, seconds: float) -> bool:
    run = task.run
    assert run.replayer
    mode = run.replayer.mode
    # A live replay and a live step call live services, which a sleep may be waiting for.
    if isinstance(mode, LiveReplayMode) or region_of(task) is CodeRegion.LIVE_STEP:
        return False
    if not mode.is_on_course:
        return False
    if call_sites.users_caller(()) is None or _may_race(task):
        return False
    # In a resume, a sleep after the last recorded step is new, however long ago the run stopped.
    closing = mode.recording.closing
    end = closing.ended if closing and not run.mode.is_live else None
    if not mode.order.skip(seconds, end):
        return False
    run.readings.advance(seconds)
    return True


def _may_race(task: TaskContext) -> bool:
    """Whether another task, a thread, a timer or an unrecorded process may act during the sleep."""
    run = task.run
    if not task.is_alone or _has_reached_outside(task):
        return True
    if hasattr(signal, "getitimer") and signal.getitimer(signal.ITIMER_REAL)[0]:
        return True
    if not is_on_loop():
        return bool(run.control.in_flight.tasks)
    # The tasks that started this one are harmless only while they wait with no timeout.
    asyncio = sys.modules["asyncio"]
    loop = asyncio.get_running_loop()
    if not set(run.control.in_flight.tasks.values()) <= set(map(label_of, asyncio.all_tasks(loop))):
        return True
    if getattr(loop, "_ready", True):
        return True
    return any(not timer.cancelled() for timer in loop._scheduled)


def _has_reached_outside(task: TaskContext) -> bool:
    gaps = task.run.mode.diagnostics.uncaptured
    return any(gap.kind in ("network", "process") for gap in gaps)


class _Sleep:
    """An object and not a function, so that like the built-in it does not bind to a class."""

    def __init__(self, sleep: Callable[[float], None]) -> None:
        self._sleep = sleep
        functools.update_wrapper(self, sleep)

    def __call__(self, seconds: float, /) -> None:
        self._sleep(0 if _can_skip(seconds) else seconds)

    def __reduce__(self) -> str:
        return "sleep"


def _sleep_async(sleep: Callable[..., Any], delay: float, *args: Any, **kwargs: Any) -> Any:
    return sleep(0 if _can_skip(delay) else delay, *args, **kwargs)
