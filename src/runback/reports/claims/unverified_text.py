"""Finds facts in what the user, the instructions or the model said.

Such text is not evidence, but it explains where an unsupported fact came from.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import cached_property

from msgspec.structs import replace

from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.providers import content
from runback.providers.conversation import Message, ToolCall
from runback.providers.loose import as_dict
from runback.providers.recorded import prompt_of
from runback.reports.claims.facts import Fact
from runback.reports.claims.fields import Field, fields_of, lookup_keys
from runback.reports.claims.sources import Source, is_present, reply_fields

_SPEAKERS = {
    "user": "only the user said this",
    "system": "only the instructions say this",
    "assistant": "only the model said this, and its own words are not evidence",
}


class Relayed(Source):
    """A tool's result that is known only because the agent sent it to the model."""

    def __init__(self, model: Source, place: int, text: str, call: ToolCall | None) -> None:
        super().__init__(model.recording, replace(model.step, effect=False))
        self._tool = call.name if call else "a tool"
        self.fields = list(fields_of(text, ("input", "messages", place)))
        self.arguments = list(fields_of(call.arguments if call else None, ("input",)))

    def __str__(self) -> str:
        return f"the result of {self._tool} that step {self.step.number} sent to the model"


class UnverifiedText:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def origin_of(self, fact: Fact) -> str | None:
        """Says who stated the fact, in words for the report."""
        for role, reason in _SPEAKERS.items():
            may_hold = fact.kind == "quotation" or self._keys[role].intersection(lookup_keys(fact))
            if may_hold and any(each.shows(fact) for each in self._said[role]):
                return reason
        return None

    def relayed(self) -> Iterator[Relayed]:
        for step, messages in self._conversations:
            calls: list[ToolCall] = []
            for place, message in enumerate(messages):
                calls = list(message.tool_calls) or calls
                if message.role == "tool":
                    call = calls.pop(0) if calls else None
                    yield Relayed(Source(self._recording, step), place, message.text, call)

    @cached_property
    def _conversations(self) -> list[tuple[StepRecord, tuple[Message, ...]]]:
        """Each request repeats the earlier messages, so each task's last request is enough."""
        recording = self._recording
        last = {
            (step.parent, step.task): step
            for step in recording.records
            if step.kind == "model" and step.status == "ok" and is_present(recording, step.input)
        }
        return [(step, self._messages(step)) for step in last.values()]

    def _messages(self, step: StepRecord) -> tuple[Message, ...]:
        if prompt := prompt_of(self._recording, step):
            return prompt.messages
        turns = as_dict(self._recording.tree(step.input)).get("messages")
        if not content.is_conversation(turns):
            return ()
        return tuple(content.chat_message(turn, content.role_of(turn)) for turn in turns or ())

    @cached_property
    def _keys(self) -> dict[str, set[Hashable]]:
        return {
            role: {key for each in said for fact in each.facts for key in fact.keys}
            for role, said in self._said.items()
        }

    @cached_property
    def _said(self) -> dict[str, list[Field]]:
        recording = self._recording
        said: dict[str, list[Field]] = {role: [] for role in _SPEAKERS}
        answers = [step.output for step in recording.records if step.kind == "human"]
        for ref in (recording.opening.input, *answers):
            if is_present(recording, ref):
                said["user"] += fields_of(recording.tree(ref), ())
        for _, messages in self._conversations:
            for message in messages:
                if message.role in ("user", "system"):
                    said[message.role] += fields_of(message.text, ())
        replies = [step for step in recording.records if step.kind == "model"]
        # The last reply is the answer, or what the answer was made from.
        for step in replies[:-1]:
            said["assistant"] += reply_fields(recording, step)
        return said
