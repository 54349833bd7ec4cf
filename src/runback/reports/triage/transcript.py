"""Reads a run as the model's replies, the tool calls, and what the user said in between.

Each request of a conversation repeats the earlier ones, so reading them all would take quadratic
time. The last request is read instead, and cut at the replies that it repeats. Only a model call
that no later request repeats has its own request read.
"""

from __future__ import annotations

import json
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from runback.core.codec import Tree
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.log.usage import model_calls
from runback.core.log.vocabulary import EXTERNAL_KINDS
from runback.providers.conversation import Message
from runback.providers.recorded import prompt_of, reply_of
from runback.query import formatting
from runback.reports.triage import tool_names
from runback.reports.triage.error_results import error_in, message_of


@dataclass(eq=False)
class Turn:
    """A model call."""

    record: StepRecord
    reply: Message | None
    context: list[Message] = field(default_factory=list)
    """The messages that its request adds to the conversation."""
    tools: tuple[Any, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    """`tools` and `settings` may be those of a later request in the same conversation."""
    calls: list[Call] = field(default_factory=list)
    previous: Turn | None = field(default=None, repr=False)
    """The model call before it under the same parent step."""

    @property
    def step(self) -> int:
        return self.record.number

    @property
    def text(self) -> str:
        return self.reply.text if self.reply else ""

    def latest(self, role: str) -> list[str]:
        """Returns the messages with this role that came after the model's previous reply."""
        texts = []
        for message in reversed(self.context):
            if message.role == "assistant":
                break
            if message.role == role and message.text:
                texts.append(message.text)
        return texts[::-1]


@dataclass(eq=False)
class Call:
    """A tool call, or a request or command that the agent made outside any tool."""

    name: str
    arguments: Tree
    turn: Turn | None = field(repr=False)
    """The model call that asked for it. None if the agent's own code made the call."""
    record: StepRecord | None = None
    """None if only the conversation shows the call."""
    result: Tree = None
    error: str | None = None

    @property
    def step(self) -> int:
        return self.record.number if self.record else self.decided_in

    @property
    def decided_in(self) -> int:
        """The step at which the agent chose to make this call."""
        if self.turn:
            return self.turn.step
        assert self.record
        return self.record.number

    @property
    def is_write(self) -> bool:
        """Imported and unlabelled tools all count as effects, so their names decide."""
        record = self.record
        if record is None:
            return tool_names.writes(self.name)
        if not record.effect or tool_names.hands_off(self.name):
            return False
        is_guess = record.origin == "imported" or "unlabelled" in record.facts
        return not is_guess or "writes" in record.facts or tool_names.writes(self.name)

    @property
    def has_succeeded(self) -> bool:
        return self.error is None and (self.record is None or self.record.status == "ok")

    def __str__(self) -> str:
        return formatting.call(self.name, self.arguments)


class Transcript:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.turns = _turns(recording)
        self.calls = _calls(recording, self.turns)

    def first_text(self, role: str) -> str:
        """Returns the run's first message with this role, such as its instructions."""
        messages = (message for turn in self.turns for message in turn.context)
        return next((message.text for message in messages if message.role == role), "")

    def decisions(self) -> dict[int, int]:
        """Maps the step of each call to the step that chose it."""
        return {call.step: call.decided_in for call in self.calls}


def canonical(value: Tree) -> str:
    """Returns a text that is equal for equal values, whatever the order of their keys."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)


def _turns(recording: Recording) -> list[Turn]:
    turns = []
    latest: dict[int, Turn] = {}
    unread: dict[str, list[Turn]] = defaultdict(list)
    for record in model_calls(recording.records):
        reply = reply_of(recording, record) if record.status == "ok" else None
        turn = Turn(record, reply, previous=latest.get(record.parent))
        latest[record.parent] = turn
        turns.append(turn)
        if reply:
            unread[_identity(reply)].append(turn)
    covered: set[Turn] = set()
    texts: dict[Message, Message] = {}
    for turn in reversed(turns):
        prompt = None if turn in covered else prompt_of(recording, turn.record)
        if prompt is None:
            continue
        owner = turn
        for message in reversed(prompt.messages):
            owner.tools = prompt.tools
            owner.settings = prompt.settings
            earlier = _take_author(unread, message, owner.step)
            if earlier:
                owner = earlier
                covered.add(owner)
            else:
                # Requests that repeat a message share one copy of its text.
                plain = Message(message.role, message.text)
                owner.context.append(texts.setdefault(plain, plain))
    for turn in turns:
        turn.context.reverse()
    return turns


def _identity(reply: Message) -> str:
    if reply.tool_calls:
        return canonical([reply.tool_calls[0].name, reply.tool_calls[0].arguments])
    return reply.text.strip()


def _take_author(unread: dict[str, list[Turn]], message: Message, before: int) -> Turn | None:
    """Returns the latest model call before this step that gave the message as its reply."""
    if message.role != "assistant":
        return None
    authors = unread.get(_identity(message), [])
    while authors:
        author = authors.pop()
        if author.step < before:
            return author
    return None


def _calls(recording: Recording, turns: list[Turn]) -> list[Call]:
    by_step = {turn.step: turn for turn in turns}
    calls = []
    waiting: dict[str, deque[Call]] = defaultdict(deque)
    for record in recording.records:
        turn = by_step.get(record.number)
        if turn and turn.reply:
            turn.calls = [
                Call(asked.name, asked.arguments, turn) for asked in turn.reply.tool_calls
            ]
            calls += turn.calls
            for name in {call.name for call in turn.calls}:
                waiting[name] = deque(call for call in turn.calls if call.name == name)
        elif _is_call(recording, record):
            arguments = recording.tree_or_none(record.input)
            call = _take_call(waiting[record.name], arguments)
            if call is None:
                call = Call(record.name, arguments, None)
                calls.append(call)
            _add_result(recording, call, record)
    for turn in turns:
        _add_relayed_results(turn)
    return sorted(calls, key=lambda call: call.step)


def _is_call(recording: Recording, record: StepRecord) -> bool:
    if record.kind == "tool":
        return True
    around = ancestors(recording.timeline.steps, record)
    return record.kind in EXTERNAL_KINDS and all(step.kind == "agent" for step in around)


def _take_call(waiting: deque[Call], arguments: Tree) -> Call | None:
    if not waiting:
        return None
    call = next((call for call in waiting if call.arguments == arguments), waiting[0])
    waiting.remove(call)
    return call


def _add_result(recording: Recording, call: Call, record: StepRecord) -> None:
    call.record = record
    call.result = recording.tree_or_none(record.output)
    status = record.facts.get("http_status")
    if status is not None and isinstance(call.result, dict):
        call.result = call.result.get("body")
    if status is not None and status >= 400:
        call.error = f"HTTP {status}"
    elif record.status == "error":
        stated = recording.tree_or_none(record.error) or call.result
        call.error = error_in(call.result) or message_of(stated or "")
    elif record.status == "ok":
        call.error = error_in(call.result)


def _add_relayed_results(turn: Turn) -> None:
    """Takes the results of calls that have no step from the request that reports them."""
    asked = turn.previous.calls if turn.previous else []
    results = turn.latest("tool")
    if len(results) != len(asked):
        return
    for call, result in zip(asked, results, strict=True):
        if call.record is None:
            call.result = result
            call.error = error_in(result)
