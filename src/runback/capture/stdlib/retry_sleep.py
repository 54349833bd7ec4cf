"""Skips the sleeps that the recorded run has finished, and the pause before a served retry.

A sleep is finished if the recording let that much time pass before its next event. It is only
skipped if nothing else could happen meanwhile, since a sleep may be one side of a race. A library's
sleeps are left alone, because the clock that it reads is not recorded and would disagree.
"""

from __future__ import annotations

import functools
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from runback.capture.outside.tracker import Place, place_of
from runback.capture.stdlib.tasks import task_of
from runback.core.replay.modes.live_replay import LiveReplayMode
from runback.runtime.base import call_sites
from runback.runtime.base.concurrency import is_on_loop
from runback.runtime.base.patching import patch, replace, when_imported
from runback.runtime.state.task import Scope, current_scope


def install() -> None:
    replace(time, "sleep", _Sleep(time.sleep))
    when_imported("asyncio", lambda asyncio: patch(asyncio, "sleep", _sleep_async))
    when_imported("anyio", lambda anyio: patch(anyio, "sleep", _sleep_async))


def _is_needless(seconds: object) -> bool:
    scope = current_scope()
    if scope is None or scope.session.turns is None:
        return False
    with scope.session.lock:
        if scope.session.turns.mode.is_retry_due(scope.task, scope.is_alone):
            return True
        return isinstance(seconds, int | float) and seconds > 0 and _skip(scope, seconds)


def _skip(scope: Scope, seconds: float) -> bool:
    session = scope.session
    assert session.turns
    mode = session.turns.mode
    # A live replay and a live step ask today's world, which a sleep may be waiting for.
    if (
        isinstance(mode, LiveReplayMode)
        or place_of(scope) is Place.LIVE_STEP
        or not mode.is_on_course
    ):
        return False
    if call_sites.users_caller(()) is None or _may_race(scope):
        return False
    # What a resumed run does after its history is new, however long ago it stopped.
    closing = mode.recording.closing
    end = closing.ended if closing and not session.is_live else None
    if not mode.order.skip(seconds, end):
        return False
    session.readings.advance(seconds)
    return True


def _may_race(scope: Scope) -> bool:
    """Whether another task, a thread, a timer or an unrecorded process may act during the sleep."""
    session = scope.session
    if not scope.is_alone or _has_reached_outside(scope):
        return True
    if hasattr(signal, "getitimer") and signal.getitimer(signal.ITIMER_REAL)[0]:
        return True
    if not is_on_loop():
        return bool(session.tasks)
    # The tasks that started this one are harmless only while they wait with no timeout.
    asyncio = sys.modules["asyncio"]
    loop = asyncio.get_running_loop()
    if not set(session.tasks.values()) <= set(map(task_of, asyncio.all_tasks(loop))):
        return True
    if getattr(loop, "_ready", True):
        return True
    return any(not timer.cancelled() for timer in loop._scheduled)


def _has_reached_outside(scope: Scope) -> bool:
    gaps = scope.session.mode.diagnostics.uncaptured
    return any(gap.kind in ("network", "process") for gap in gaps)


class _Sleep:
    def __init__(self, sleep: Callable[[float], None]) -> None:
        self._sleep = sleep
        functools.update_wrapper(self, sleep)

    def __call__(self, seconds: float, /) -> None:
        self._sleep(0 if _is_needless(seconds) else seconds)

    def __reduce__(self) -> str:
        return "sleep"


def _sleep_async(sleep: Callable[..., Any], delay: float, *args: Any, **kwargs: Any) -> Any:
    return sleep(0 if _is_needless(delay) else delay, *args, **kwargs)
