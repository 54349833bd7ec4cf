"""Describes the actions of a run: what led to each, what it changed, and how to reverse it.

An action is an effect, or a call that the policy held for approval or denied.
"""

from __future__ import annotations

import shlex
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from runback.core.codec import Tree
from runback.core.log import ledger
from runback.core.log.entries import StepRecord
from runback.core.log.facts import ANSWER
from runback.core.log.ledger import program_of
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.log.usage import model_calls
from runback.core.log.vocabulary import REFUSED_STATUSES, WORKSPACE
from runback.core.policy import approvals
from runback.core.policy.approvals import Approval
from runback.core.policy.rules import PolicyDecision, grants
from runback.providers.conversation import Message
from runback.query.step_values import first_differences, state_at
from runback.query.summaries import is_undoing
from runback.reports.contents import Contents

FilesOfStep = Callable[[StepRecord], dict[str, Any] | None]


class Requested(msgspec.Struct, frozen=True):
    """What led to an action."""

    task: Tree
    """The user's last message before the action, or else the agent's arguments or command."""
    model_step: int | None
    """The model call that requested the tool by name. None if the agent's code called the tool."""
    said: str | None
    """The text of that model reply."""


class Authority(msgspec.Struct, frozen=True):
    """Who or what permitted an action."""

    decision: str
    reason: str | None
    """Why the policy did not allow the action outright."""
    allowed_by: str | None
    """The person or rule that allowed the action. None if no rule covers the action."""
    identity: str | None
    scope: str | None
    policy: str | None
    approval: Approval | None


class StateChange(msgspec.Struct, frozen=True):
    path: str
    before: Tree
    after: Tree


class State(msgspec.Struct, frozen=True):
    before: int | None
    after: int | None
    """The step numbers of the nearest checkpoints that hold state."""
    changed: tuple[StateChange, ...] | None
    """The first few fields that differ. None unless both states can be read."""


class Reversal(msgspec.Struct, frozen=True):
    """How an action can be reversed."""

    means: str
    """`undo`, `workspace`, `by_hand`, `undone`, or `nothing` if this run did not perform it."""
    how: str
    command: str | None = None
    also: tuple[int, ...] = ()
    """The other effects that the command undoes."""
    left: tuple[int, ...] = ()
    """The later effects that the command cannot undo."""


class Action(msgspec.Struct, frozen=True):
    """One entry of a review. Its fields are the keys that `review --json` prints."""

    step: int
    kind: str
    name: str
    status: str
    origin: str
    requested: Requested
    input: Tree
    asked: Tree
    """The agent's own arguments, where a person edited them."""
    output: Tree
    error: Tree
    availability: dict[str, str]
    key: str | None
    authority: Authority
    state: State | None
    files: dict[str, Any] | None
    reversal: Reversal
    inferred: bool = False
    """Whether the action is known only from the conversation, and not from a function call."""


def consequential(recording: Recording) -> list[StepRecord]:
    """Returns the effects, and the calls that the policy held or denied.

    A request or a process inside an effect counts as part of that effect. Undo steps are left out,
    because the agent did not choose them.
    """

    def is_action(step: StepRecord) -> bool:
        if is_undoing(recording, step):
            return False
        if step.facts.get("ruling", ANSWER) != ANSWER:
            return True
        enclosing = ancestors(recording.timeline.steps, step)
        is_part = "key" not in step.facts and any(above.effect for above in enclosing)
        return step.effect and not is_part

    return [step for step in recording.every_step if is_action(step)]


def may_have_acted(recording: Recording, step: StepRecord) -> bool:
    """Whether this run may have performed the effect. A fork does not perform the effects that it
    simulates or shares with its parent."""
    if step.origin == "imported":
        is_own = recording.owner_of(step.number) == recording.id
        return is_own and step.effect and step.status not in REFUSED_STATUSES
    return ledger.may_have_acted(step) and recording.has_performed(step)


def has_unknown_outcome(recording: Recording, step: StepRecord) -> bool:
    return step.status in ("unknown", "cancelled") and may_have_acted(recording, step)


def key_of(step: StepRecord) -> object:
    """Returns what all tries of one effect share: its idempotency key, or else its step number."""
    return step.facts.get("key") or step.number


def standing(recording: Recording) -> list[StepRecord]:
    """Returns the effects that may have been performed and have not been undone."""
    undone = ledger.undone_by(recording.every_step)
    acted = (step for step in consequential(recording) if may_have_acted(recording, step))
    return [step for step in acted if step.number not in undone]


def allowed_by(contents: Contents, step: StepRecord) -> str | None:
    """Names the person or rule that allowed the step.

    A policy that does not mention a call lets the call run, but that is not an approval.
    """
    # The approval may have been given while the model's reply was held.
    decided = contents.recording.step(step.facts.get("approved_in")) or step
    if "ruling" in decided.facts:
        return decided.facts.get("approved_by")
    settings = contents.settings_at(step.started)
    if settings is None or step.origin == "imported":
        return None
    condition = settings.tool(step.name).approval
    if isinstance(condition, str):
        return f"the policy, which asks for approval only when {condition}"
    scope = step.facts.get("scope")
    scopes = settings.authority.scopes
    if scope and scopes and grants(scopes, scope):
        return f"the grant of {scope}"
    return None


class Actions:
    """Builds an `Action` for each consequential step of a run."""

    def __init__(self, contents: Contents, files: FilesOfStep) -> None:
        self._contents = contents
        self._recording = contents.recording
        self._files = files
        self._timeline = contents.recording.timeline
        self._models = model_calls(contents.steps)
        self._replies: dict[int, Message | None] = {}
        self._checkpoints = [step for step in contents.steps if "has_state" in step.facts]
        self._undone = ledger.undone_by(contents.steps)
        self._undos = [step for step in self._recording.records if step.kind == "undo"]
        current = {step.number for step in self._recording.records}
        self._undo_functions = {
            step.number: self._undo_of(step)
            for step in standing(self._recording)
            if step.number in current and step.origin != "imported"
        }

    def __iter__(self) -> Iterator[Action]:
        contents = self._contents
        for step in consequential(self._recording):
            yield Action(
                step=step.number,
                kind=step.kind,
                name=step.name,
                status=step.status,
                origin=step.origin,
                requested=self._requested(step),
                input=self._recording.tree_or_none(step.input),
                asked=self._recording.tree_or_none(step.asked),
                output=self._recording.tree_or_none(step.output),
                error=self._recording.tree_or_none(step.error),
                availability={
                    "input": contents.availability(step.input),
                    "output": contents.result_availability(step),
                },
                key=step.facts.get("key") or None,
                authority=self._authority(step),
                state=self._state(step),
                files=self._files(step),
                reversal=self._reversal(step),
                inferred=bool(step.facts.get("inferred")),
            )

    def _before(self, step: StepRecord, among: list[StepRecord]) -> Iterator[StepRecord]:
        """Yields the steps of `among` that the agent had seen before `step`, latest first. Steps of
        other sub-agents are skipped."""
        timeline = self._timeline
        enclosing = self._enclosing(step)
        for other in reversed(among[: _index_of(step, among)]):
            is_same_epoch = timeline.epoch(other.number) == timeline.epoch(step.number)
            was_seen = is_same_epoch or not timeline.is_lapsed(other.number)
            if was_seen and self._agent_of(other) in enclosing:
                yield other

    def _enclosing(self, step: StepRecord) -> set[int]:
        return {0, *(above.number for above in ancestors(self._timeline.steps, step))}

    def _agent_of(self, step: StepRecord) -> int:
        around = ancestors(self._timeline.steps, step)
        return next((above.number for above in around if above.kind != "model"), 0)

    def _requested(self, step: StepRecord) -> Requested:
        contents = self._contents
        answered = (each for each in self._before(step, self._models) if each.status == "ok")
        task = self._recording.tree_or_none(self._recording.opening.input) or None
        launch = contents.launch
        if task is None and launch and not launch.function:
            task = shlex.join(launch.command) or None
        model = next(answered, None)
        if model is None:
            return Requested(task, None, None)
        task = _last_user_message(contents.aspects(model)) or task
        if model.number not in self._replies:
            self._replies[model.number] = contents.reply(model)
        reply = self._replies[model.number]
        names = {each.name for each in (step, *ancestors(self._timeline.steps, step))}
        if reply and any(call.name in names for call in reply.tool_calls):
            return Requested(task, model.number, reply.text or None)
        return Requested(task, None, None)

    def _authority(self, step: StepRecord) -> Authority:
        approval = approvals.approval_of(step)
        settings = self._contents.settings_at(step.started)
        policy = settings.policy_version if settings else None
        is_refused = PolicyDecision(step.facts.get("ruling", "")).refuses
        return Authority(
            decision=approvals.decision_of(step),
            reason=step.facts.get("reason"),
            allowed_by=allowed_by(self._contents, step),
            identity=self._recording.opening.identity,
            scope=step.facts.get("scope"),
            policy=approval.policy if approval and not is_refused else policy,
            approval=approval,
        )

    def _state(self, step: StepRecord) -> State | None:
        epoch = self._timeline.epoch
        before = next(self._before(step, self._checkpoints), None)
        parents = {before.parent} if before else self._enclosing(step)
        later = (
            s
            for s in self._checkpoints[_index_of(step, self._checkpoints) :]
            if s.parent in parents
        )
        after = next((each for each in later if epoch(each.number) == epoch(step.number)), None)
        if before is None:
            return State(None, after.number, None) if after else None
        if after is None:
            return State(before.number, None, None)
        refs = (ref for each in (before, after) for ref in (each.input, each.output) if ref)
        if not all(map(self._recording.has, refs)):
            return State(before.number, after.number, None)
        states = state_at(self._recording, before), state_at(self._recording, after)
        found = first_differences(*states, ("state",))
        changed = tuple(StateChange(each.path, each.expected, each.got) for each in found)
        return State(before.number, after.number, changed)

    def _undo_of(self, step: StepRecord) -> str | None:
        """Names the step's undo function, or that of a finished effect around the step."""
        settings = self._contents.settings
        around = (above for above in ancestors(self._timeline.steps, step) if above.status == "ok")
        for each in (step, *around):
            configured = settings.tool(each.name).undo if settings else None
            undo = configured or each.facts.get("undo")
            if not undo and settings and settings.tool(program_of(each)).effect == WORKSPACE:
                undo = WORKSPACE
            if undo and (undo != WORKSPACE or self._recording.workspace):
                return str(undo)
        return None

    def _reversal(self, step: StepRecord) -> Reversal:
        recording = self._recording
        number = step.number
        if number in self._undone:
            return Reversal("undone", f"step {self._undone[number]} has undone it")
        owner = recording.owner_of(number)
        if owner != recording.id:
            return Reversal("nothing", f"this fork only shares it with run {owner}")
        if not may_have_acted(recording, step):
            why = "did not take place in this run" if step.effect else "only reads"
            return Reversal("nothing", f"nothing to reverse: it {why}")
        if step.origin == "imported":
            return Reversal("by_hand", "by hand: an imported run cannot be rolled back")
        if not recording.has(recording.opening.launch):
            return Reversal("by_hand", "by hand: the content that a rollback needs has expired")
        around = (above.number for above in ancestors(self._timeline.steps, step) if above.effect)
        at = min(around, default=number)
        if number not in self._undo_functions or ledger.attempt_around(self._undos, at) < at:
            return Reversal("by_hand", "by hand: the run continued without undoing it")
        undo = self._undo_functions[number]
        if undo is None:
            return Reversal("by_hand", "by hand: it has no undo function")
        if rewind := self._timeline.rollback:
            at = min(at, rewind.at)
        affected = {other: means for other, means in self._undo_functions.items() if other >= at}
        left = tuple(other for other, means in affected.items() if means is None)
        also = tuple(other for other, means in affected.items() if means and other != number)
        command = f"runback rollback {shlex.quote(recording.id)} --to {self._target(at)}"
        if left:
            command += " --partial"
        if undo == WORKSPACE:
            return Reversal(WORKSPACE, "a rollback restores the files", command, also, left)
        return Reversal("undo", f"a rollback calls {undo}", command, also, left)

    def _target(self, at: int) -> int:
        """Returns the step to name in the rollback command. An earlier rollback may have gone to
        the start of the run, or to just after a checkpoint."""
        step = self._recording.step(at)
        return at if step and step.kind != "checkpoint" else at - 1


def _index_of(step: StepRecord, among: list[StepRecord]) -> int:
    return bisect_left(among, step.number, key=lambda other: other.number)


def _last_user_message(aspects: dict[str, Tree] | None) -> Tree:
    messages = aspects["messages"] if aspects else None
    if isinstance(messages, dict):
        messages = messages.get("messages")
    if not isinstance(messages, list):
        return None
    for message in reversed(messages):
        if isinstance(message, dict) and message.get("role") == "user":
            text = message.get("text") or message.get("content")
            if text:
                return text
    return None
