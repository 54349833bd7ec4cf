"""Discovers the Python function that carries out a tool call, and makes its call a step.

When a model's response asks for a tool, `search` lists the functions that may be that tool, and
they are intercepted. The first call of such a function with the model's arguments becomes the step.
When the model is told the result, the functions are released.

A function that only looks like the tool is a guess. The guess is confirmed if the model is then
told the function's result. Otherwise its step becomes an inferred step, and the function runs again
in every replay, so a wrong guess skips no code.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from runback.capture import guard
from runback.capture.adapters import ADAPTERS
from runback.capture.functions import matching
from runback.capture.functions.discovered_call import DiscoveredCall
from runback.capture.functions.listeners import LISTENERS, DiscoveredToolObserver
from runback.capture.functions.open_call import OpenCall
from runback.capture.functions.search import Candidate
from runback.capture.functions.watches import RunTools, Watch, runs
from runback.core.codec import encode
from runback.core.log import found_tools
from runback.core.log.found_tools import Rerun
from runback.core.log.request import StepRequest
from runback.core.values.hashing import Value
from runback.runtime.base.concurrency import ASYNC, SYNC, run_sync
from runback.runtime.base.interception import Invocation
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.denials import require_allowed
from runback.runtime.pipeline.executor import run_step
from runback.runtime.state.process_runs import tasks_under_policy
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import TaskContext, current_task

_MAX_MISSES = 100
"""A guess that is called this often with other arguments is a helper, and is released."""
_TRACEBACK = "Traceback (most recent call last)"
_ADAPTED = frozenset(library.partition(".")[0] for library, _ in ADAPTERS)


def expect(calls: list[OpenCall]) -> None:
    """Starts to watch for the functions behind these calls, which the agent is about to see."""
    guard.listen(LISTENERS)
    for call in calls:
        run = call.task.run
        with run.control.lock:
            if isinstance(call.arguments, dict):
                _tools_of(run).begin(Watch(call, _on_call))


def _tools_of(run: RunContext) -> RunTools:
    if run not in runs:
        runs[run] = RunTools(run)
        run.extensions.add_observer(DiscoveredToolObserver(run))
    return runs[run]


def conclude(call: OpenCall, told: str | None) -> None:
    """Stops watching for a call's function, and confirms or rejects a guess.

    `told` is the result that the model is about to be told, or None if the run ends first.
    """
    run = call.task.run
    with run.control.lock:
        run_tools = runs.get(run)
        watch = run_tools.end(call) if run_tools else None
        if run_tools is None or watch is None:
            return
        if run.control.is_closed and not run_tools.watches:
            del runs[run]
    for found in watch.steps:
        if not (found.outcome and found.step.is_new and found.step.is_over):
            continue
        if found.is_guess or call.replacement is not None:
            _judge_guess(run_tools, found, told)
        if told and _TRACEBACK in told and found.outcome.error and not found.rerun:
            found.require_rerun(Rerun.TRACEBACK)


def _judge_guess(run_tools: RunTools, found: DiscoveredCall, told: str | None) -> None:
    guess = found.name, found.candidate.name
    if found.asked.replacement is not None:
        found.become_inferred(found.asked.replacement)
    elif guess in run_tools.confirmed or (told is not None and _is_told(found, told)):
        run_tools.confirmed.add(guess)
        found.confirm()
    elif told is None:
        found.require_rerun(Rerun.UNCONFIRMED)
    else:
        run_tools.rejected.add(guess)
        found.become_inferred(told)


def _is_told(found: DiscoveredCall, told: str) -> bool:
    """Whether the text that the model is told came from this function's call."""
    assert found.outcome
    result, error = found.outcome
    if error is not None:
        return matching.is_quoted(told, str(error))
    if matching.is_rendering(told, result):
        return True
    is_quoted = matching.is_quoted(told, result)
    if found.candidate.is_named:
        # A table under the tool's name may also hold its check, or its label.
        return is_quoted or found.has_acted or bool(found.changes and found.changes.entries)
    # A look-up's result may be quoted too, by code that goes on to do the tool's real work.
    return is_quoted and found.has_acted


def _on_call(function: FunctionType, invocation: Invocation) -> Any:
    """Runs in place of every intercepted function."""
    task = current_task()
    if task is None:
        _check_policy_outside_run(function, invocation)
        return invocation.run()
    run_tools = runs.get(task.run)
    if run_tools is None:
        return invocation.run()
    with task.run.control.lock:
        found = _claim(run_tools, task, function, invocation)
    if found is None:
        return invocation.run()
    if inspect.iscoroutinefunction(invocation.function):
        return _take_async(run_tools, task, found)
    with _in_progress(run_tools, task, found):
        return run_sync(run_step(task.run, found.step, SYNC)).unwrap()


def _check_policy_outside_run(function: FunctionType, invocation: Invocation) -> None:
    """Denies a tool call from a thread outside the run, unless the policy allows it outright.

    The model's response was not held, because the approval was to wait for this function's call.
    """
    for task in tasks_under_policy():
        run_tools = runs.get(task.run)
        for watch in list(run_tools.watches.values()) if run_tools else ():
            called = (c for c in watch.candidates if c.is_called_by(function, invocation))
            if watch.call.is_function_certain and any(map(watch.is_surely_the_tool, called)):
                name = watch.call.name
                bound = matching.bound_arguments(invocation)
                given = Value.of(encode(bound))
                asked = Value.of(encode(watch.call.arguments))
                needed = task.run.settings.tool(name).scope
                request = StepRequest(
                    "tool", name, given, True, "", None, scope=needed, model_input=asked
                )
                require_allowed(task.run, request)


async def _take_async(run_tools: RunTools, task: TaskContext, found: DiscoveredCall) -> Any:
    with _in_progress(run_tools, task, found):
        return (await run_step(task.run, found.step, ASYNC)).unwrap()


def _claim(
    run_tools: RunTools, task: TaskContext, function: FunctionType, invocation: Invocation
) -> DiscoveredCall | None:
    """Begins and returns the step for this Python call, if it carries out an open tool call."""
    waiting = []
    for watch in run_tools.watches.values():
        called = [each for each in watch.candidates if each.is_called_by(function, invocation)]
        if called and watch.intercepted and watch.is_beside(task):
            waiting.append((watch, called[0]))
        elif called:
            watch.is_taken_inside_step = True
    # A call that has no step yet comes before a call that would be retried.
    waiting.sort(key=lambda pair: bool(pair[0].steps))
    bound = matching.bound_arguments(invocation) if waiting else {}
    for watch, candidate in waiting:
        call = watch.call
        match = matching.match(call.arguments, bound, by_position=candidate.is_named)
        is_guess = not (candidate.is_certain or (call.name, candidate.name) in run_tools.confirmed)
        if match and (not is_guess or _is_plausible(call, candidate, invocation, bound)):
            found = DiscoveredCall(task, call, candidate, invocation, match, is_guess=is_guess)
            watch.release()
            return _accepted(run_tools, watch, found)
    for watch, candidate in waiting:
        if watch.is_surely_the_tool(candidate):
            found = DiscoveredCall(task, watch.call, candidate, invocation, None, is_guess=False)
            if watch.steps:
                watch.release()
            return _accepted(run_tools, watch, found)
        watch.misses += 1
        if watch.misses > _MAX_MISSES:
            watch.release()
    return None


def _is_plausible(
    call: OpenCall, candidate: Candidate, invocation: Invocation, bound: dict[str, Any]
) -> bool:
    """Whether a function that was given the model's arguments is called as a tool would be."""
    caller = invocation.caller
    if caller and str(caller.f_globals.get("__name__")).partition(".")[0] in _ADAPTED:
        # This is a framework's hook. The tool itself will be called inside the adapter's step.
        return False
    may_dispatch = not candidate.is_named and call.name not in call.arguments.values()
    if may_dispatch and matching.mentions_tool(bound, call.name):
        return False
    return matching.is_result_used(caller)


def _accepted(run_tools: RunTools, watch: Watch, found: DiscoveredCall) -> DiscoveredCall | None:
    call = watch.call
    if found.snapshot.uses_runback and call.name not in call.task.run.settings.tools:
        # The function has steps of its own. A further step around them would hide their undos.
        watch.release()
        watch.is_taken_inside_step = True
        return None
    found.is_parallel = len(run_tools.watches) > 1 and bool(call.task.run.control.in_flight.tasks)
    found.step = begin_step(found.caller, found)
    call.has_step = True
    watch.steps.append(found)
    return found


@contextmanager
def _in_progress(run_tools: RunTools, task: TaskContext, found: DiscoveredCall) -> Iterator[None]:
    """Tracks a discovered tool while it runs, along with the tools that run at the same time."""
    run = task.run
    own = run_tools.watches.get(found.asked)
    with run.control.lock:
        _learn_from(run_tools, found)
        around = set(found.step.lineage())
        found.peers = [peer for peer in run_tools.in_progress if peer.step not in around]
        for peer in found.peers:
            peer.peers.append(found)
        run_tools.in_progress.append(found)
        # With no other task to start a tool, this tool's own calls can run at full speed.
        paused = []
        if not run.control.in_flight.tasks:
            paused = [watch for watch in run_tools.watches.values() if watch.intercepted]
        for watch in paused:
            watch.release()
    has_failed = True
    try:
        yield
        has_failed = False
        found.check_settled()
    finally:
        with run.control.lock:
            run_tools.in_progress.remove(found)
            found.leave()
            if own and (has_failed or own.is_governed):
                # A further call is a step too: it is a retry, or it needs approval again.
                paused.append(own)
            for watch in paused:
                if watch.call in run_tools.watches:
                    watch.intercept()


def _learn_from(run_tools: RunTools, found: DiscoveredCall) -> None:
    """Confirms or rejects a guess early, where the search or the recording already knows."""
    recorded, guess = found.step.recorded, (found.name, found.candidate.name)
    if recorded and found_tools.is_inferred(recorded):
        run_tools.rejected.add(guess)
    elif not found.is_guess or (recorded and "guessed" not in recorded.facts):
        run_tools.confirmed.add(guess)
