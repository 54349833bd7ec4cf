"""Reads a run as one exchange, in which each message appears once.

Every model request repeats the conversation so far, so a request contributes only what is new in
it. A run may hold several conversations, as with sub-agents, and a request need not continue the
previous one, as after a compaction. So each request is compared with the latest few.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Literal

from runback.core.codec import Tree
from runback.core.errors import Unavailable
from runback.core.log.timeline import ancestors
from runback.core.log.usage import model_calls
from runback.core.records import Run, Step
from runback.providers.content import chat_message, role_of
from runback.providers.conversation import Message, Prompt
from runback.providers.loose import as_dict
from runback.providers.recorded import prompt_of, reply_of
from runback.query import timeline
from runback.query.excerpts import MAX_PARSED, shared_length

_HISTORIES_KEPT = 16
_STORED_HISTORY_SETTINGS = ("previous_response_id", "previous_interaction_id", "conversation")
"""With one of these, the provider holds the earlier messages, and a request leaves them out."""


@dataclass(eq=False)
class Entry:
    """One item of the exchange.

    Attributes:
        kind: A message's role, `call` for a tool call that has no step of its own, `step` for any
            step that is not a message, or `gap` where a request drops earlier messages.
        step: The step that holds it.
        depth: How many sub-agents and tools it is inside.
        text: The message, or the name of the tool.
        is_output: Whether the text is the step's output, and not a part of its input.
        arguments, result: Those of a `call`. The result is None until a request reports it.
        asked_in: For a `step`, the number of the model call that asked for it.
        dropped: How many messages are missing after a `gap`.
    """

    kind: Literal["system", "user", "assistant", "tool", "call", "step", "gap"]
    step: Step
    depth: int
    text: str = ""
    is_output: bool = False
    arguments: Tree = None
    result: str | None = None
    asked_in: int | None = None
    dropped: int = 0


@dataclass(eq=False)
class _History:
    """The latest request of one conversation, without its instructions, and the reply."""

    agent: int | None
    messages: list[Message]
    reply: Message | None
    calls: list[Entry] = field(default_factory=list)

    def keys(self) -> set[object]:
        replies = [self.reply] if self.reply else []
        return {_key(message) for message in (*self.messages, *replies)}


def steps_to_read(run: Run) -> list[Step]:
    """Returns the steps of the exchange in reading order, without a tool's own inner calls."""
    records = run._recording.timeline.steps
    innermost = {record.number for record in model_calls(records.values())}
    found = []
    for row in timeline.rows_of(run):
        step = row.step
        if step.kind == "model":
            is_read = step.number in innermost
        elif step.kind in ("agent", "human", "tool"):
            is_read = True
        else:
            is_outer = all(each.kind == "agent" for each in ancestors(records, step._record))
            is_read = is_outer and step.kind not in ("checkpoint", "claim")
        if is_read:
            found.append(step)
    return found


def entries_of(steps: Sequence[Step], start: int, end: int) -> list[Entry]:
    """Returns the entries of `steps[start:end]`. A few earlier requests show what is new."""
    requests = [place for place in range(start) if steps[place].kind == "model"]
    first = min(requests[-_HISTORIES_KEPT:], default=start)
    reader = _Reader()
    for step in steps[first:end]:
        reader.read(step)
    wanted = {step.number for step in steps[start:end]}
    return [entry for entry in reader.entries() if entry.step.number in wanted]


def places_of(entries: Sequence[Entry]) -> dict[Entry, list[int]]:
    """Returns, for the entries that stand for steps, the numbers of those steps.

    A model call that only asks for a tool has no entry of its own, and shares that of the tool.
    """
    places: dict[int, Entry] = {}
    for entry in entries:
        if entry.is_output or entry.kind == "step":
            places.setdefault(entry.step.number, entry)
        if entry.asked_in:
            places.setdefault(entry.asked_in, entry)
    numbers = defaultdict(list)
    for number, entry in places.items():
        numbers[entry].append(number)
    return dict(numbers)


class _Reader:
    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._histories: list[_History] = []
        self._instructions: set[str] = set()
        self._answers: set[str] = set()
        """What people said in steps of their own, which the next request repeats."""
        self._carried_out: set[Entry] = set()
        """The calls that a step shows instead."""

    def entries(self) -> list[Entry]:
        return [entry for entry in self._entries if entry not in self._carried_out]

    def read(self, step: Step) -> None:
        around = ancestors(step._recording.timeline.steps, step._record)
        agents = [each.number for each in around if each.kind in ("agent", "tool")]
        depth = len(agents)
        if step.kind == "model":
            self._read_model(step, depth, max(agents, default=None))
        elif step.kind == "human":
            self._read_human(step, depth)
        else:
            self._entries.append(Entry("step", step, depth, asked_in=self._match_call(step)))

    def _match_call(self, step: Step) -> int | None:
        """Finds the call that this step carries out, and returns the step that made that call."""
        for history in reversed(self._histories):
            for call in history.calls:
                if call.text == step.name and call not in self._carried_out:
                    self._carried_out.add(call)
                    return call.step.number
        return None

    def _read_human(self, step: Step, depth: int) -> None:
        answer = _small(step, "output")
        if not isinstance(answer, str) or not answer.strip():
            self._entries.append(Entry("step", step, depth))
            return
        asked = _small(step, "input")
        question = as_dict(asked).get("question") or as_dict(asked).get("prompt")
        if isinstance(question, str):
            self._entries.append(Entry("assistant", step, depth, question))
        self._entries.append(Entry("user", step, depth, answer, is_output=True))
        self._answers.add(answer.strip())

    def _read_model(self, step: Step, depth: int, agent: int | None) -> None:
        prompt = _prompt(step)
        reply = _reply(step)
        messages = []
        if prompt:
            messages = [message for message in prompt.messages if message.role != "system"]
            self._add_request(step, depth, agent, prompt, messages)
        is_empty = reply is None or not (reply.text or reply.tool_calls)
        if prompt is None or is_empty or step.status != "ok":
            self._entries.append(Entry("step", step, depth))
        history = _History(agent, messages, reply)
        if reply:
            history.calls = self._add_message(step, depth, reply, is_output=True)
        self._histories = [*self._histories[1 - _HISTORIES_KEPT :], history]

    def _add_request(
        self, step: Step, depth: int, agent: int | None, prompt: Prompt, messages: list[Message]
    ) -> None:
        before = self._take_history(messages, agent)
        has_only_news = any(prompt.settings.get(name) for name in _STORED_HISTORY_SETTINGS)
        new, dropped = (messages, 0) if has_only_news else _news(before, messages)
        if dropped:
            self._entries.append(Entry("gap", step, depth, dropped=dropped))
        for message in prompt.messages:
            if message.role == "system" and message.text not in self._instructions:
                self._instructions.add(message.text)
                self._entries.append(Entry("system", step, depth, message.text))
        results = [message.text for message in new if message.role == "tool"]
        calls = before.calls if before else []
        has_placed_results = len(results) == len(calls)
        if has_placed_results:
            for call, result in zip(calls, results, strict=True):
                call.result = result
        for message in new:
            if message.role == "tool" and has_placed_results:
                continue
            if message.role == "user" and message.text.strip() in self._answers:
                self._answers.remove(message.text.strip())
            else:
                self._add_message(step, depth, message, is_output=False)
        self._answers.clear()

    def _add_message(
        self, step: Step, depth: int, message: Message, *, is_output: bool
    ) -> list[Entry]:
        """Adds a message and its tool calls, and returns the entries of the calls."""
        if message.text.strip():
            entry = Entry("user", step, depth, message.text, is_output)
            if message.role == "assistant":
                entry.kind = "assistant"
            elif message.role == "tool":
                entry.kind = "tool"
            self._entries.append(entry)
        calls = [
            Entry("call", step, depth, call.name, is_output, call.arguments)
            for call in message.tool_calls
        ]
        self._entries += calls
        return calls

    def _take_history(self, messages: list[Message], agent: int | None) -> _History | None:
        """Returns the conversation with the most of these messages, or else the agent's latest."""
        keys = {_key(message) for message in messages}
        candidates = []
        for place, history in enumerate(self._histories):
            shared = len(keys & history.keys())
            is_own = history.agent == agent
            # A sub-agent may be given the very words that its caller was given.
            if is_own or shared > 1:
                candidates.append((shared, is_own, place))
        if not candidates:
            return None
        shared, is_own, place = max(candidates)
        # A side question, or a sub-agent's copy, leaves the conversation open for a later request.
        history = self._histories[place]
        if is_own and 2 * shared >= len(history.keys()):
            self._histories.remove(history)
        return history


def _key(message: Message) -> object:
    return message.role, message.text.strip(), tuple(call.name for call in message.tool_calls)


def _news(before: _History | None, messages: list[Message]) -> tuple[list[Message], int]:
    """Returns the messages that a request adds, and how many earlier ones it leaves out."""
    if before is None:
        return messages, 0
    shared = shared_length(map(_key, before.messages), map(_key, messages))
    if before.messages and shared == len(before.messages):
        added = messages[shared:]
        if before.reply:
            # The agent may repeat the reply in another form than the model gave it.
            added = list(dropwhile(lambda message: message.role == "assistant", added))
        return added, 0
    seen = before.keys()
    # What follows the model's last reply is new, even if the user has said the same before.
    replies = [place for place, message in enumerate(messages) if message.role == "assistant"]
    last = max(replies, default=len(messages) - 2)
    new = [
        message
        for place, message in enumerate(messages)
        if place > last or _key(message) not in seen
    ]
    kept = {_key(message) for message in messages}
    return new, sum(_key(message) not in kept for message in before.messages)


def _small(step: Step, part: str) -> Tree:
    ref = getattr(step._record, part)
    return step._recording.tree_or_none(ref) if ref and ref.size <= MAX_PARSED else None


def _prompt(step: Step) -> Prompt | None:
    """Reads a provider's request, or the `messages` of a function that is decorated as a model."""
    if step._record.input.size > MAX_PARSED:
        return None
    if "endpoint" in step.facts:
        return prompt_of(step._recording, step._record)
    given = as_dict(_small(step, "input")).get("messages")
    if not isinstance(given, list) or not all(_has_role(each) for each in given):
        return None
    return Prompt(None, tuple(chat_message(each, role_of(each)) for each in given), (), {})


def _has_role(value: Tree) -> bool:
    return isinstance(value, dict) and "role" in value


def _reply(step: Step) -> Message | None:
    output = step._record.output
    if output and output.size <= MAX_PARSED:
        with suppress(Unavailable):
            return reply_of(step._recording, step._record)
    return None
