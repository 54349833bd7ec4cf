"""Replays or forks an `@agent` that is defined in this process."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from runback.core.errors import Error, Stop
from runback.runtime.base import environment
from runback.runtime.base.concurrency import is_interruption, run_to_end
from runback.runtime.base.specs import RunReport
from runback.runtime.state.run import Session
from runback.runtime.state.task import entered


def call_agent(session: Session, agent: Callable[[], Any]) -> RunReport:
    """`agent` is the `@agent` itself, or any function that calls it."""
    try:
        with entered(session.scope):
            _exhaust(agent())
    except BaseException as signal:
        is_ours = is_interruption(signal) and not isinstance(signal, KeyboardInterrupt)
        if not is_ours:
            session.finish()
            raise
    return report_of(session)


def report_of(session: Session) -> RunReport:
    diagnostics = session.mode.diagnostics
    if session.awaited and not diagnostics.stopped:
        error = Error(
            f"The agent {session.awaited} was not reached.",
            "Was it renamed? "
            "Give the command that calls it with `command=`, or in Python, pass `agent=`.",
        )
        if session.too_early:
            error = Error(
                f"The agent {session.awaited} was not reached: {session.too_early} comes first, "
                "and is no part of the run.",
                "Make that call only when it is needed, or below `if __name__ == '__main__':`.",
            )
        diagnostics.failure, diagnostics.stopped = (error.message, error.hint), error.message
    if session.outcome is None and diagnostics.stopped:
        with suppress(Stop):
            session.close({"stdout": "".join(session.output)}, "stopped", {})
    return RunReport(session.finish(), session.outcome or {}, environment.sources())


def _exhaust(result: Any) -> None:
    if inspect.isgenerator(result):
        for _ in result:
            pass
    elif inspect.isasyncgen(result) or inspect.isawaitable(result):
        run_to_end(_await(result))


async def _await(result: Any) -> None:
    if inspect.isasyncgen(result):
        async for _ in result:
            pass
    else:
        await result
