"""Calls an `@agent` that is defined in this process, for a rerun that has been started."""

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
    """Calls `agent`, which is the `@agent` itself or any function that calls it, and reports."""
    try:
        with entered(main_task(run)):
            _exhaust(agent())
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or not is_interruption(error):
            finish_run(run)
            raise
    return report_of(run)


def report_of(run: RunContext) -> RunReport:
    """Finishes the rerun of an `@agent`, and returns its report."""
    diagnostics = run.mode.diagnostics
    if run.control.awaited_agent and not diagnostics.stopped:
        error = _not_reached(run.control.awaited_agent, run.control.early_step)
        diagnostics.failure = (error.message, error.hint)
        diagnostics.stopped = error.message
    if run.output.outcome is None and diagnostics.stopped:
        with suppress(Stop):
            close_run(run, {"stdout": "".join(run.output.printed)}, "stopped", {})
    return RunReport(finish_run(run), run.output.outcome or {}, environment.sources())


def _not_reached(agent: str, early_step: str | None) -> Error:
    if early_step:
        return Error(
            f"The agent {agent} was not reached: {early_step} comes first, and is not part of the "
            "run.",
            "Make that call only when it is needed, or below `if __name__ == '__main__':`.",
        )
    return Error(
        f"The agent {agent} was not reached.",
        "Was it renamed? "
        "Give the command that calls it with `command=`, or in Python, pass `agent=`.",
    )


def _exhaust(result: Any) -> None:
    """Runs a generator or a coroutine to its end."""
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
