"""A run's consequential actions: for each, what led to it, what it changed, and the way back."""

from __future__ import annotations

import shlex
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from runback.core.codec import Tree
from runback.core.log import ledger
from runback.core.log.entries import StepRecord
from runback.core.log.ledger import program_of
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.log.usage import model_calls
from runback.core.policy import approvals
from runback.core.policy.approvals import Approval
from runback.core.policy.rules import ANSWER, PolicyDecision, grants
from runback.core.settings import WORKSPACE
from runback.providers.conversation import Message
from runback.query.step_values import state_at
from runback.query.summaries import is_undoing
from runback.reports.contents import Contents, first_differences

FilesOfStep = Callable[[StepRecord], dict[str, Any] | None]


class Requested(msgspec.Struct, frozen=True):
    task: Tree
    """The user's last message before it, or else the agent's arguments or command."""
    model_step: int | None
    """The model's answer that called for it by name. None if the agent's code did."""
    said: str | None
    """The text of that answer."""


class Authority(msgspec.Struct, frozen=True):
    decision: str
    reason: str | None
    """Why the policy did not simply allow it."""
    allowed_by: str | None
    """The person or the part of the policy that let it run. None if nothing spoke of it."""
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
    """The nearest checkpoints with state, by step."""
    changed: tuple[StateChange, ...] | None
    """The first few fields that differ. None unless both states can be read."""


class Reversal(msgspec.Struct, frozen=True):
    means: str
    """`undo`, `workspace`, `by_hand`, `undone`, or `nothing` if it did not take place here."""
    how: str
    command: str | None = None
    also: tuple[int, ...] = ()
    """The other effects that the command takes back."""
    left: tuple[int, ...] = ()
    """The later effects that it cannot."""


class Action(msgspec.Struct, frozen=True):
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
    """Whether it was read from the conversation, as no function was seen to carry it out."""


def consequential(recording: Recording) -> list[StepRecord]:
    """Effects, and the calls that the policy held or refused. A request or a process inside an
    effect is part of it, and undoing is not the agent's doing."""

    def counts(step: StepRecord) -> bool:
        if is_undoing(recording, step):
            return False
        around = ancestors(recording.timeline.steps, step)
        is_part = "key" not in step.facts and any(above.effect for above in around)
        return step.facts.get("ruling", ANSWER) != ANSWER or (step.effect and not is_part)

    return list(filter(counts, recording.every_step))


def may_have_acted(recording: Recording, step: StepRecord) -> bool:
    """In this run: what a fork shares or simulates has not."""
    if step.origin == "imported":
        is_own = recording.owner_of(step.number) == recording.id
        return is_own and step.effect and step.status not in ("denied", "withheld")
    return ledger.may_have_acted(step) and recording.has_performed(step)


def is_in_doubt(recording: Recording, step: StepRecord) -> bool:
    return step.status in ("unknown", "cancelled") and may_have_acted(recording, step)


def key_of(step: StepRecord) -> object:
    """What the tries of one effect share. An effect whose key is not kept stands alone."""
    return step.facts.get("key") or step.number


def standing(recording: Recording) -> list[StepRecord]:
    """The effects that may have acted, and have not been undone."""
    undone = ledger.undone_by(recording.every_step)
    acted = (step for step in consequential(recording) if may_have_acted(recording, step))
    return [step for step in acted if step.number not in undone]


def allowed_by(contents: Contents, step: StepRecord) -> str | None:
    """A policy that is silent about a call lets it run, but has not approved of it."""
    # The approval may have been given while the model's answer was held.
    ruled = contents.recording.step(step.facts.get("approved_in")) or step
    if "ruling" in ruled.facts:
        return ruled.facts.get("approved_by")
    settings, scope = contents.settings_at(step.started), step.facts.get("scope")
    if settings is None or step.origin == "imported":
        return None
    if isinstance(condition := settings.tool(step.name).approval, str):
        return f"the policy, which asks for approval only when {condition}"
    scopes = settings.authority.scopes
    return f"the grant of {scope}" if scope and scopes and grants(scopes, scope) else None


class Actions:
    def __init__(self, contents: Contents, files: FilesOfStep) -> None:
        self._contents, self._recording, self._files = contents, contents.recording, files
        self._timeline = contents.recording.timeline
        self._models = model_calls(contents.steps)
        self._replies: dict[int, Message | None] = {}
        self._saved = [step for step in contents.steps if "has_state" in step.facts]
        self._undone = ledger.undone_by(contents.steps)
        self._undos = [step for step in self._recording.records if step.kind == "undo"]
        on_path = {step.number for step in self._recording.records}
        self._owed = {
            step.number: self._undo_of(step)
            for step in standing(self._recording)
            if step.number in on_path and step.origin != "imported"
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
                input=self._recording.glance(step.input),
                asked=self._recording.glance(step.asked),
                output=self._recording.glance(step.output),
                error=self._recording.glance(step.error),
                availability={
                    "input": contents.availability(step.input),
                    "output": contents.of_answer(step),
                },
                key=step.facts.get("key") or None,
                authority=self._authority(step),
                state=self._state(step),
                files=self._files(step),
                reversal=self._reversal(step),
                inferred=bool(step.facts.get("inferred")),
            )

    def _before(self, step: StepRecord, among: list[StepRecord]) -> Iterator[StepRecord]:
        """Latest first: those that the agent had behind it, outside other sub-agents."""
        timeline, places = self._timeline, self._places(step)
        for other in reversed(among[: _place_of(step, among)]):
            is_met = timeline.epoch(other.number) == timeline.epoch(step.number)
            is_met = is_met or not timeline.is_lapsed(other.number)
            if is_met and self._agent_of(other) in places:
                yield other

    def _places(self, step: StepRecord) -> set[int]:
        return {0, *(above.number for above in ancestors(self._timeline.steps, step))}

    def _agent_of(self, step: StepRecord) -> int:
        around = ancestors(self._timeline.steps, step)
        return next((above.number for above in around if above.kind != "model"), 0)

    def _requested(self, step: StepRecord) -> Requested:
        contents = self._contents
        answered = (each for each in self._before(step, self._models) if each.status == "ok")
        task = self._recording.glance(self._recording.opening.input) or None
        if task is None and (launch := contents.launch) and not launch.function:
            task = shlex.join(launch.command) or None
        if (model := next(answered, None)) is None:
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
        approval, settings = approvals.approval_of(step), self._contents.settings_at(step.started)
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
        epoch, before = self._timeline.epoch, next(self._before(step, self._saved), None)
        places = {before.parent} if before else self._places(step)
        later = (s for s in self._saved[_place_of(step, self._saved) :] if s.parent in places)
        after = next((each for each in later if epoch(each.number) == epoch(step.number)), None)
        if not (before and after):
            numbers = [each.number if each else None for each in (before, after)]
            return State(numbers[0], numbers[1], None) if any(numbers) else None
        refs = (ref for each in (before, after) for ref in (each.input, each.output) if ref)
        if not all(map(self._recording.has, refs)):
            return State(before.number, after.number, None)
        states = state_at(self._recording, before), state_at(self._recording, after)
        found = first_differences(*states, ("state",))
        changed = tuple(StateChange(each.path, each.expected, each.got) for each in found)
        return State(before.number, after.number, changed)

    def _undo_of(self, step: StepRecord) -> str | None:
        """Its own undo, or that of a finished effect around it."""
        settings = self._contents.settings
        around = (above for above in ancestors(self._timeline.steps, step) if above.status == "ok")
        for each in (step, *around):
            undo = (settings and settings.tool(each.name).undo) or each.facts.get("undo")
            if not undo and settings and settings.tool(program_of(each)).effect == WORKSPACE:
                undo = WORKSPACE
            if undo and (undo != WORKSPACE or self._recording.workspace):
                return str(undo)
        return None

    def _reversal(self, step: StepRecord) -> Reversal:
        recording, number = self._recording, step.number
        if number in self._undone:
            return Reversal("undone", f"step {self._undone[number]} has undone it")
        if (owner := recording.owner_of(number)) != recording.id:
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
        if number not in self._owed or ledger.attempt_around(self._undos, at) < at:
            return Reversal("by_hand", "by hand: the run has gone on without undoing it")
        if (undo := self._owed[number]) is None:
            return Reversal("by_hand", "by hand: it has no undo")
        if rewind := self._timeline.rewind:
            at = min(at, rewind.at)
        taken = {other: means for other, means in self._owed.items() if other >= at}
        left = tuple(other for other, means in taken.items() if means is None)
        partial = " --partial" * bool(left)
        return Reversal(
            WORKSPACE if undo == WORKSPACE else "undo",
            "a rollback restores the files" if undo == WORKSPACE else f"a rollback calls {undo}",
            f"runback rollback {shlex.quote(recording.id)} --to {self._target(at)}{partial}",
            tuple(other for other, means in taken.items() if means and other != number),
            left,
        )

    def _target(self, at: int) -> int:
        """An earlier rollback may have gone to the start, or to just after a checkpoint."""
        step = self._recording.step(at)
        return at if step and step.kind != "checkpoint" else at - 1


def _place_of(step: StepRecord, among: list[StepRecord]) -> int:
    return bisect_left(among, step.number, key=lambda other: other.number)


def _last_user_message(aspects: dict[str, Tree] | None) -> Tree:
    messages = aspects["messages"] if aspects else None
    if isinstance(messages, dict):
        messages = messages.get("messages")
    for message in reversed(messages if isinstance(messages, list) else []):
        is_users = isinstance(message, dict) and message.get("role") == "user"
        if is_users and (said := message.get("text") or message.get("content")):
            return said
    return None
