"""A tool step that is read from the conversation, where no function was seen to take the call.

The agent has carried the call out by the time that its result appears in a request. So the step has
no function: it cannot be held, withheld or skipped, and the tool's code runs again in every rerun.
That code's result goes to the model unchanged, and if it differs, the model's request no longer
matches. Only a fork's change, and a replay of that fork, puts another text in its place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from runback.capture.functions.open_call import OpenCall
from runback.capture.functions.pairing import TrackedCall
from runback.core.codec import Tree
from runback.core.log.facts import Facts
from runback.core.outcome import Outcome
from runback.core.replay.decision import Source
from runback.providers.conversation import ToolResult
from runback.providers.loose import parse, show
from runback.runtime.base.concurrency import SYNC, run_sync
from runback.runtime.base.context import entered
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.gates import pass_gates
from runback.runtime.pipeline.invocation import call_function
from runback.runtime.pipeline.live import prepare_to_run
from runback.runtime.pipeline.recorded_results import finish_replay, replayed_outcome
from runback.runtime.pipeline.results import end_step, interrupt_step
from runback.runtime.state.call import Call
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext, inside


def input_of(call: OpenCall) -> dict[str, Any]:
    return call.arguments if isinstance(call.arguments, dict) else {"input": call.arguments}


def _as_value(text: str) -> Any:
    """Parses a JSON object or array, so that it can be read and compared by field."""
    return parse(text, default=text) if text.lstrip().startswith(("{", "[")) else text


class InferredCall(Call):
    kind = "tool"
    is_inferred = is_unlabelled = can_be_replaced = True

    def __init__(
        self, tracked: TrackedCall, result: ToolResult, *, effect: bool, is_remote: bool
    ) -> None:
        call = tracked.call
        self.name = call.name
        self.input = input_of(call)
        self.schema = call.schema
        self.effect = effect
        self.is_remote = is_remote
        self.per_run_facts = tracked.links
        if tracked.approved_in:
            self.per_run_facts["approved_in"] = tracked.approved_in
        self.told = _as_value(result.text)
        self._is_error = result.is_error

    def invoke(self) -> Any:
        return self.told

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return _as_value(show(run_sync(SYNC.call_user_function(lambda: function(**self.input)))))

    def facts(self, output: Any) -> Facts:
        return {"inferred": True}

    def has_failed(self, output: Any) -> bool:
        return self._is_error and output is self.told

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        return _as_value(show(result))


def take_inferred(
    tracked: TrackedCall, result: ToolResult, task: TaskContext, *, is_proxied: bool
) -> str | None:
    """Records the step. Returns the text that the model is to be told instead, if there is one."""
    effect = task.run.settings.is_effect(tracked.call.name, True)
    call = InferredCall(tracked, result, effect=effect, is_remote=is_proxied)
    run = task.run
    step = begin_step(task, call)
    has_waited = step.decision.wait is not None
    run_sync(pass_gates(run, step, SYNC))
    outcome = Outcome(call.told)
    if step.is_replayed:
        assert step.recorded
        if step.decision.source is Source.OVERRIDE or step.recorded.is_replaced:
            outcome = replayed_outcome(run, step)
        finish_replay(run, step, outcome)
    else:
        if has_waited:
            run_sync(prepare_to_run(run, step, SYNC))
        if step.decision.source is Source.REPLACEMENT:
            outcome = Outcome(_from_replacement(run, step))
        end_step(run, step, outcome)
    if outcome.value is call.told:
        return None
    told = show(outcome.value)
    return None if told == show(call.told) else told


def _from_replacement(run: RunContext, step: StepState) -> Any:
    """Calls a fork's replacement for the tool.

    The agent's code is already past the call, so an error is returned as text for the model.
    """
    try:
        with entered(inside(run, step)):
            return call_function(run, step)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    except BaseException as cause:
        interrupt_step(run, step, cause)
        raise
