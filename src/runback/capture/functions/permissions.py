"""Applies the policy to a tool call that may never become a step of its own.

A rule is normally enforced when the tool's step begins. If no function is known to carry the call
out, the last chance to stop the call is before the agent sees the model's response. So the response
is held, and the call gets a `permission` step, which waits for a person or is denied like any other
step. If a step with that name and those arguments follows after all, it uses this approval.

A rerun takes the permission steps that its recording has, whatever is known about the tool now.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any, Final

from runback.capture.framework_api.ownership import belongs_to_a_framework
from runback.capture.functions.inferred import input_of
from runback.capture.functions.pairing import TrackedCall
from runback.core.codec import Tree, encode
from runback.core.errors import Error
from runback.core.log.entries import StepRecord
from runback.core.log.facts import ALLOWED
from runback.core.log.request import StepRequest
from runback.core.outcome import Outcome
from runback.core.policy.schemas import is_required, parameters_of
from runback.core.replay.decision import Source
from runback.core.replay.modes.fork import ForkMode
from runback.core.values.hashing import Value
from runback.providers.conversation import ToolResult
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.definitions import decorated_names
from runback.runtime.pipeline.executor import run_step
from runback.runtime.state.call import Call
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import TaskContext

HELD: Final = "held"
"""A fact of a model step: the agent saw nothing of the response until all of it had arrived."""

_REFUSAL = re.compile(
    r"error|exception|invalid|unknown|fail|denied|reject|refus|declin|cancel|\bnot\b", re.IGNORECASE
)
"""How agents and frameworks tell a model that they did not carry its call out."""
_REFUSAL_WITHIN = 200
"""How many characters at the start of a result are searched for a refusal."""


def is_decorated(tool: str) -> bool:
    """Whether any function in this process is decorated under the tool's name."""
    return any(tool == name or tool in aliases for name, aliases in decorated_names.copy().items())


def is_refusal(result: ToolResult) -> bool:
    """Whether the model is told that its call was not carried out."""
    return result.is_error or _REFUSAL.search(result.text[:_REFUSAL_WITHIN]) is not None


class PermissionCall(Call):
    """Asks whether a tool may be called. Its output is the arguments that are allowed."""

    kind = "permission"
    effect = False
    is_permission = True

    def __init__(self, tracked: TrackedCall) -> None:
        call = tracked.call
        self.name = call.name
        self.input = input_of(call)
        self.schema = call.schema
        self.per_run_facts = tracked.links
        self.can_be_amended = isinstance(call.arguments, dict)

    def invoke(self) -> Any:
        return self.input

    def with_arguments(self, arguments: dict[str, Any]) -> Call:
        self.input = self.input | arguments
        return self

    def optional_arguments(self) -> list[str]:
        """No function is known, so the tool's schema alone says what is optional."""
        described = parameters_of(self.schema)
        return [name for name in self.input if described and not is_required(name, described)]

    def without_arguments(self, names: Collection[str]) -> Call:
        self.input = {name: value for name, value in self.input.items() if name not in names}
        return self

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        raise Error(
            f"This step only asks whether {self.name} may be called. It has no result to change.",
            "Fork at the model step before it, or give another `policy=`.",
        )


class Permissions:
    """Decides which of a run's tool calls need a permission step, and takes those steps."""

    def __init__(self, run: RunContext, *, is_proxied: bool) -> None:
        self._run = run
        self._is_proxied = is_proxied
        self._in_frameworks: dict[str, bool] = {}

    @property
    def has_rules(self) -> bool:
        mode = self._run.mode
        return mode.policy.version is not None or bool(mode.unresolved_effects)

    @property
    def takes_new_steps(self) -> bool:
        mode = self._run.mode
        return mode.is_live or (isinstance(mode, ForkMode) and not mode.is_frozen)

    def is_in_history(self, task: TaskContext) -> bool:
        """Whether a resumed run has recorded steps of this task still to repeat."""
        replayer = self._run.replayer
        if not (replayer and self._run.mode.is_live):
            return False
        with self._run.control.lock:
            return any(step.task == task.label for step in replayer.mode.matcher.unmatched())

    def note_listed(self, tools: Iterable[str]) -> None:
        """Notes the tools of an MCP server behind the proxy, whose calls the shim makes into
        steps."""
        self._in_frameworks.update(dict.fromkeys(tools, True))
        self.note_offered(tools)

    def note_offered(self, tools: Iterable[str]) -> None:
        """Tells the policy that these tools exist, so that their rules are not taken for typos."""
        self._run.mode.policy.known_tools.update(tools)

    def will_be_a_step(self, tool: str) -> bool:
        """Whether a decorator, a setting or an adapter decides about the calls of this tool."""
        if self._is_proxied:
            return tool in self._in_frameworks
        if self._run.settings.tool(tool).function:
            return True
        if is_decorated(tool):
            return True
        if tool not in self._in_frameworks:
            self._in_frameworks[tool] = belongs_to_a_framework(tool)
        return self._in_frameworks[tool]

    def may_hold(self, tools: Iterable[str]) -> bool:
        """Whether a call of one of these tools could need a permission step."""
        settings = self._run.settings
        return any(
            (settings.tool(tool).has_policy or not self._allows(tool, {}))
            and not self.will_be_a_step(tool)
            for tool in tools
        )

    def recorded(self, tracked: TrackedCall, kind: str) -> list[StepRecord]:
        """Returns the call's recorded steps of this kind: its permission steps or its inferred
        step."""
        step = tracked.step
        if step.decision.source is not Source.RECORDED or not step.recorded:
            return []
        return [
            each
            for each in self._by_response.get(step.recorded.number, ())
            if (each.kind, each.name, each.facts["call"])
            == (kind, tracked.call.name, tracked.place)
        ]

    def was_held(self, response: StepRecord) -> bool:
        later = self._by_response.get(response.number, ())
        return HELD in response.facts or any(step.kind == PermissionCall.kind for step in later)

    def is_needed(self, tracked: TrackedCall) -> bool:
        """Whether the call needs a permission step before the agent may see it."""
        if self.recorded(tracked, PermissionCall.kind):
            return True
        call = tracked.call
        if not self.has_rules or call.is_function_certain or not self.takes_new_steps:
            return False
        if self._allows(call.name, input_of(call)) or self._was_carried_out(tracked):
            return False
        return not self.will_be_a_step(call.name)

    async def take(self, tracked: TrackedCall, io: Concurrency) -> Outcome:
        """Takes the call's permission steps. Returns the allowed arguments, or the refusal."""
        recorded = self.recorded(tracked, PermissionCall.kind)
        count = max(len(recorded), 1)
        if recorded and self._run.mode.is_live and recorded[-1].number in self._used_up:
            count += 1
        for _ in range(count):
            step = begin_step(tracked.call.task, PermissionCall(tracked))
            outcome = await run_step(self._run, step, io)
            if outcome.error:
                return outcome
            facts = step.recorded.facts if step.is_replayed and step.recorded else step.notes.facts
            tracked.approved_in = step.number if "approved_by" in facts else None
        tracked.has_permission = True
        return outcome

    def was_bypassed(self, tracked: TrackedCall, result: ToolResult) -> bool:
        """Whether a call for which no step has accounted was carried out against a rule."""
        call = tracked.call
        if tracked.has_permission or not self.has_rules or not self.takes_new_steps:
            return False
        request = self._request(call.name, input_of(call))
        if self._run.mode.policy.evaluate(request).decision == ALLOWED:
            return False
        return not is_refusal(result) and not self._was_carried_out(tracked)

    def _allows(self, tool: str, arguments: dict[str, Any]) -> bool:
        return self._run.mode.evaluate(self._request(tool, arguments)).decision == ALLOWED

    def _request(self, tool: str, arguments: dict[str, Any]) -> StepRequest:
        scope = self._run.settings.tool(tool).scope
        given = Value.of(encode(arguments))
        return StepRequest(
            PermissionCall.kind, tool, given, False, "", None, scope=scope, is_permission=True
        )

    def _was_carried_out(self, tracked: TrackedCall) -> bool:
        """Whether the call belongs to the recorded history that is being repeated.

        The current rules do not apply to that history, unless a fork tries another policy or may
        perform effects.
        """
        replayer = self._run.replayer
        asked = tracked.step.recorded
        if not (replayer and asked and tracked.step.decision.source is Source.RECORDED):
            return False
        mode = replayer.mode
        with self._run.control.lock:
            later = (step for step in mode.matcher.unmatched() if step.number > asked.number)
            step = next((step for step in later if step.name == tracked.call.name), None)
        if step and isinstance(mode, ForkMode) and step.number >= mode.change.at:
            return not (mode.change.policy or mode.change.allow_effects)
        return step is not None

    @cached_property
    def _by_response(self) -> dict[int, list[StepRecord]]:
        """The recorded permission steps and inferred steps, by the model step that asked for
        them."""
        replayer = self._run.replayer
        found: dict[int, list[StepRecord]] = {}
        for step in replayer.mode.recording.records if replayer else ():
            if "asked_in" in step.facts:
                found.setdefault(step.facts["asked_in"], []).append(step)
        return found

    @cached_property
    def _used_up(self) -> set[int]:
        """The permission steps whose approval was used by a step that has since been rolled
        back."""
        assert self._run.replayer
        recording = self._run.replayer.recording
        lapsed = (
            step for step in recording.every_step if recording.timeline.is_lapsed(step.number)
        )
        return {step.facts["approved_in"] for step in lapsed if "approved_in" in step.facts}
