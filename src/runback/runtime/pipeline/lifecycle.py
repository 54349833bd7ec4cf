"""Ends a run: its open steps, its observers, and the entry that closes its journal."""

from __future__ import annotations

from contextlib import suppress
from traceback import format_exception_only
from typing import Any

from runback.core.errors import Stop
from runback.core.log.diagnostics import RunDiagnostics
from runback.core.log.ending import Ending
from runback.core.log.vocabulary import RunStatus
from runback.runtime.base import log
from runback.runtime.base.concurrency import SYNC, Concurrency, run_sync
from runback.runtime.pipeline.intents import flush_intent
from runback.runtime.state.run import RunContext


def finish_run(run: RunContext) -> RunDiagnostics:
    """Takes no more steps, and commits what is still open. The launcher closes the journal."""
    with run.control.lock:
        if not run.control.is_closed:
            _end_steps(run)
            with suppress(Stop):
                run.recorder.commit()
        return run.mode.diagnostics


def close_run(
    run: RunContext, outcome: dict[str, Any], status: RunStatus, sources: dict[str, Any]
) -> None:
    """Takes no more steps, and closes the journal."""
    run_sync(close_run_async(run, outcome, status, sources, SYNC))


async def close_run_async(
    run: RunContext,
    outcome: dict[str, Any],
    status: RunStatus,
    sources: dict[str, Any],
    io: Concurrency,
) -> None:
    with run.control.lock:
        if not run.control.is_closed:
            _end_steps(run)
    closing = _write_end(run, outcome, status, sources, io)
    if run.recorder.is_writing:
        await io.shielded(closing)
    else:
        await closing


async def _write_end(
    run: RunContext,
    outcome: dict[str, Any],
    status: RunStatus,
    sources: dict[str, Any],
    io: Concurrency,
) -> None:
    if run.recorder.is_writing and io.has_loop:
        # A function that only waits for its intent would have begun by now in an unrecorded run.
        async with run.control.sequencer.queue("in"):
            pass
    with run.control.lock:
        ending = Ending(run.mode.diagnostics, outcome, status, sources, run.control.tick())
        run.recorder.write_last(*ending.entry(run.settings, run.values.redactor))
    if run.recorder.is_writing:
        await run.recorder.commit_and_release(io)


def _end_steps(run: RunContext) -> None:
    """The run's lock is held. A stop in one part must not keep the others from ending."""
    control = run.control
    control.is_closed = True
    log.debug("run %r ends", run.id)
    with suppress(Stop):
        for step in list(control.in_flight.steps):
            flush_intent(run, step)
        for abandon_stream in list(control.in_flight.streams):
            abandon_stream()
    for observe in (*run.extensions.on_agent_end, *run.extensions.on_run_end):
        with suppress(Stop):
            observe()
    for wait in run.mode.diagnostics.waits:
        run.mode.halt(str(wait))
    run.mode.conclude()
    if run.replayer:
        run.replayer.wake_all()


def note_fatal_error(run: RunContext, error: BaseException | None) -> None:
    """Notes the error that ends the run, and the steps whose errors led to it."""
    diagnostics = run.mode.diagnostics
    if isinstance(error, Exception | SystemExit) and not diagnostics.stopped:
        last_line = "".join(format_exception_only(error)).strip()
        diagnostics.agent_error = run.values.redactor.redact_text(last_line)
    related = _related_errors(error)
    for number, raised in run.control.recent_errors:
        if id(raised) in related:
            run.recorder.note("fatal", number)


def _related_errors(error: BaseException | None) -> set[int]:
    """Returns the ids of an error, its causes and contexts, and the members of its groups."""
    found: set[int] = set()
    queue = [error]
    for each in queue:
        if each is None or id(each) in found:
            continue
        found.add(id(each))
        queue += [each.__cause__, each.__context__]
        if isinstance(each, BaseExceptionGroup):
            queue += each.exceptions
    return found
