"""Keeps track of each run's open tool calls.

A call opens when a model's response asks for it, and closes when a later request tells the model
its result. In between, a step may carry the call out: a decorated function, a framework's tool, or
a discovered tool. If no step has done so when the call closes, one is inferred from the
conversation.
"""

from __future__ import annotations

from functools import cached_property

from runback.capture.functions import discovery
from runback.capture.functions.accounting import Accounting
from runback.capture.functions.inferred import InferredCall, input_of, take_inferred
from runback.capture.functions.open_call import OpenCall
from runback.capture.functions.pairing import ConversationPoint, Pairing, TrackedCall
from runback.capture.functions.permissions import Permissions, is_decorated, is_refusal
from runback.core.codec import encode, parse
from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.providers import Provider
from runback.providers.calls import offered_tools
from runback.providers.conversation import ToolCall, ToolResult
from runback.providers.loose import Object
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext, caller_of

_runs: RunLocal[Conversations | None] = RunLocal()


def conversations_of(run: RunContext, *, is_proxied: bool) -> Conversations | None:
    """Returns the run's open tool calls.

    Returns None if the run is over, or if its recording was made without tool discovery.
    """
    with run.control.lock:
        if run.control.is_closed:
            return None
        if run not in _runs:
            conversations = None
            if not run.replayer or run.replayer.recording.launch.finds_tools:
                conversations = Conversations(run, is_proxied=is_proxied)
                run.extensions.add_observer(conversations)
            _runs[run] = conversations
        return _runs[run]


class ModelRequest:
    """One request to a model, kept until its response has been read."""

    def __init__(
        self,
        conversations: Conversations,
        step: StepState,
        dialect: Provider,
        request: Object,
        opened: set[str] | None = None,
    ) -> None:
        """`opened` collects the ids of the calls, for a reply that the agent can fetch again."""
        self._opened = opened
        self.conversations = conversations
        self.step = step
        self.dialect = dialect
        self.request = request

    @cached_property
    def offered(self) -> dict[str, Object]:
        """The schemas of the tools that the request lists, by name."""
        return offered_tools(self.request)

    def open_calls(self, calls: list[tuple[int, ToolCall]]) -> list[TrackedCall]:
        """Opens the tool calls that were just read, each given with its index in the response."""
        if self._opened:
            calls = [(place, asked) for place, asked in calls if asked.id not in self._opened]
        if not calls:
            return []
        position = ConversationPoint(self.request)
        tracked_calls = []
        for place, asked in calls:
            schema = self.offered.get(asked.name)
            call = OpenCall(
                asked.name,
                asked.arguments,
                asked.id,
                schema,
                caller_of(self.conversations.run, self.step),
            )
            tracked_calls.append(TrackedCall(call, self.step, place, position))
        self.conversations.open(tracked_calls)
        if self._opened is not None:
            # A call that needs permission is checked each time that the agent is to see it.
            is_needed = self.conversations.permissions.is_needed
            self._opened.update(each.call.id for each in tracked_calls if not is_needed(each))
        return tracked_calls


class Conversations(StepObserver):
    """The tool calls of one run. The agent's code is never called with the lock held."""

    def __init__(self, run: RunContext, *, is_proxied: bool) -> None:
        self.permissions = Permissions(run, is_proxied=is_proxied)
        self.run = run
        self._is_proxied = is_proxied
        self._pairing = Pairing()
        self._accounting = Accounting()

    def open(self, tracked_calls: list[TrackedCall]) -> None:
        with self.run.control.lock:
            for tracked in tracked_calls:
                self._pairing.open(tracked)
                self._accounting.open(tracked)
        if not self._is_proxied:
            discovery.expect([tracked.call for tracked in tracked_calls])

    def withdraw(self, tracked: TrackedCall) -> None:
        """Closes a call that was refused, and that the agent will never see."""
        with self.run.control.lock:
            self._pairing.close(tracked)
            self._accounting.close(tracked, tracked.call.task)
        self._conclude(tracked, None)

    def on_call(self, step: StepState) -> None:
        with self.run.control.lock:
            tracked = self._accounting.note(step)
        if tracked and tracked.approved_in and step.call.name == tracked.call.name:
            approved = encode(input_of(tracked.call)).data
            given = encode(step.call.input).data
            if first_difference(parse(approved), parse(given)) is None:
                step.call.per_run_facts = {"approved_in": tracked.approved_in}

    def tell(self, task: TaskContext, request: Object) -> Object:
        """Closes the calls whose results are in this request. Returns the request to send, which
        is the same object unless a fork has changed a result."""
        lock = self.run.control.lock
        bypassed = []
        with lock:
            answered = [
                (tracked, result, self._accounting.close(tracked, task))
                for tracked, result in self._pairing.close_answered(request, task)
            ]
        for tracked, result, is_unsure in answered:
            self._conclude(tracked, result.text)
            has_step = tracked.call.has_step or tracked.is_accounted_for
            is_bypassed = not has_step and self.permissions.was_bypassed(tracked, result)
            if is_bypassed:
                bypassed.append(tracked.call.name)
            text = tracked.call.replacement
            if is_bypassed or (
                not has_step and self._is_inferred(tracked, result, task, is_unsure)
            ):
                text = take_inferred(tracked, result, task, is_proxied=self._is_proxied)
            if text is not None:
                with lock:
                    self._pairing.replace(request, result, text)
        if bypassed:
            self.run.recorder.commit()
            self.run.control.fail(_unguarded(bypassed[0], self.run.id))
        with lock:
            return self._pairing.with_replacements(request)

    def on_agent_end(self) -> None:
        for tracked in self._pairing.open_calls:
            self._conclude(tracked, None)

    def _conclude(self, tracked: TrackedCall, told: str | None) -> None:
        if not self._is_proxied:
            discovery.conclude(tracked.call, told)

    def _is_inferred(
        self, tracked: TrackedCall, result: ToolResult, task: TaskContext, is_unsure: bool
    ) -> bool:
        """Whether to record an inferred step for a call that no step has carried out.

        A rerun follows its recording, in which the tasks may have run in another order.
        """
        if self.permissions.recorded(tracked, InferredCall.kind):
            return True
        if (
            is_unsure
            or not self.permissions.takes_new_steps
            or self.permissions.is_in_history(task)
        ):
            return False
        # A replay skips the inside of an effect, and so would never see this call open.
        around = set(task.step.lineage()) if task.step else set()
        asked = tracked.step.parent
        if asked and any(step.is_effect and step not in around for step in asked.lineage()):
            return False
        if is_decorated(tracked.call.name) and not self._is_proxied:
            # The decorated function was not called, so any real result came from other code.
            return not is_refusal(result)
        return not self.permissions.will_be_a_step(tracked.call.name)


def _unguarded(tool: str, run_id: str) -> Error:
    return Error(
        f"The agent ran {tool} without the check that its rule requires, because the call did not "
        "go through the function that was expected to make it. The run was stopped.",
        f"See what it did with: runback show {run_id} {tool}\n"
        f'Then name the function that does the work, in [tools.{tool}]: function = "module:name"',
    )
