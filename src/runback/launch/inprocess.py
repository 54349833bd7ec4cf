"""Replays or forks an `@agent` that is defined in this process."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from runback.core.errors import Error, Stop
from runback.runtime.base import environment
from runback.runtime.base.concurrency import is_interruption, run_to_end
from runback.runtime.base.context import entered
from runback.runtime.base.specs import RunReport
from runback.runtime.pipeline.lifecycle import close_run, finish_run
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import main_task


def call_agent(run: RunContext, agent: Callable[[], Any]) -> RunReport:
    """`agent` is the `@agent` itself, or any function that calls it."""
    try:
        with entered(main_task(run)):
            _exhaust(agent())
    except BaseException as signal:
        is_ours = is_interruption(signal) and not isinstance(signal, KeyboardInterrupt)
        if not is_ours:
            finish_run(run)
            raise
    return report_of(run)


def report_of(run: RunContext) -> RunReport:
    diagnostics = run.mode.diagnostics
    if run.control.awaited_agent and not diagnostics.stopped:
        error = Error(
            f"The agent {run.control.awaited_agent} was not reached.",
            "Was it renamed? "
            "Give the command that calls it with `command=`, or in Python, pass `agent=`.",
        )
        if run.control.early_step:
            error = Error(
                f"The agent {run.control.awaited_agent} was not reached: "
                f"{run.control.early_step} comes first, and is no part of the run.",
                "Make that call only when it is needed, or below `if __name__ == '__main__':`.",
            )
        diagnostics.failure, diagnostics.stopped = (error.message, error.hint), error.message
    if run.output.outcome is None and diagnostics.stopped:
        with suppress(Stop):
            close_run(run, {"stdout": "".join(run.output.printed)}, "stopped", {})
    return RunReport(finish_run(run), run.output.outcome or {}, environment.sources())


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
