"""Runs a step's function, or whatever the decision puts in its place."""

from __future__ import annotations

import types
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from inspect import isawaitable
from typing import Any

from runback.core.errors import Denied, Error
from runback.core.outcome import Outcome
from runback.core.replay.decision import Source, SuppliedText
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.base.context import entered
from runback.runtime.pipeline.recorded_results import recorded_outcome
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState
from runback.runtime.state.task import inside

_OWN_FUNCTION = (Source.LIVE, Source.REENTER)


@types.coroutine
def invoke(
    run: RunContext, step: StepState, io: Concurrency, function: Callable[[], Any] | None = None
) -> Generator[Any, Any, Outcome]:
    """Runs a function inside the step. By default that is the function which the decision names.

    An async function is driven by hand, so that the step's edits to its arguments are told apart
    from those that other tasks make while it is suspended.
    """
    running = io.call(function or partial(call_function, run, step))
    edits, sent = step.edits, Outcome()
    with entered(inside(run, step)):
        while True:
            if edits:
                edits.start_following()
            try:
                awaited = running.throw(sent.error) if sent.error else running.send(sent.value)
            except StopIteration as done:
                outcome: Outcome = done.value
                return outcome
            finally:
                if edits:
                    edits.stop_following()
            step.progress.has_waited = True
            try:
                sent = Outcome((yield awaited))
            except BaseException as error:
                sent = Outcome(error=error)


def call_function(run: RunContext, step: StepState) -> Any:
    call, source, known = step.call, step.decision.source, step.decision.known_outcome
    if source is Source.DENIED:
        if known and known.error:
            raise known.error
        raise Denied(f"{call.name} {step.notes.facts['reason']}.")
    if source is Source.FAULT:
        return _give_fault(run, step)
    if known and isinstance(known.value, SuppliedText):
        return call.invoke_replacement(lambda *_, **__: call.from_text(known.value.text))
    if known:
        return call.invoke_replacement(lambda *_, **__: known.value)
    if source in (Source.REPLACEMENT, Source.FALLBACK):
        return call.invoke_replacement(_substitute(run, call.name, source))
    if source is Source.SIMULATION and "assumed" in step.notes.facts:
        return call.invoke_as_success()
    if source is Source.SIMULATION and call.simulate:
        return call.invoke_replacement(call.simulate)
    return call.invoke()


def _give_fault(run: RunContext, step: StepState) -> Any:
    """A tool that is to run contained does so before it fails, and may remember that it has."""
    facts = step.notes.facts
    fail = partial(
        step.call.invoke_with_fault, facts["fault"], lambda: recorded_outcome(run, step).value
    )

    async def fail_after(running: Awaitable[Any]) -> Any:
        await running
        return fail()

    result = step.call.invoke() if "contained" in facts else None
    return fail_after(result) if isawaitable(result) else fail()


def _substitute(run: RunContext, tool: str, source: Source) -> Callable[..., Any]:
    try:
        if source is Source.REPLACEMENT:
            return run.substitutes.replacement_for(tool)
        assert run.substitutes.fallback_for
        return run.substitutes.fallback_for(tool)
    except Error as error:
        run.control.fail(error)


def expects_coroutine(step: StepState) -> bool:
    """Whether the agent expects a coroutine from a plain function that is not going to run now."""
    decision = step.decision
    if decision.source in _OWN_FUNCTION and decision.wait is None:
        return False
    is_like_recorded = step.is_replayed or decision.source is Source.FAULT
    if is_like_recorded and decision.recorded and "settled" not in decision.recorded.facts:
        return "awaited" in decision.recorded.facts
    return step.call.wraps_coroutine
