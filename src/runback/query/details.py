"""Reads one step in full: its conversation or values, what is new in it, and its metadata."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from runback.core.codec import parse
from runback.core.compare.difference import Difference
from runback.core.log.entries import StepRecord
from runback.core.records import Run, Step
from runback.core.replay.divergence import original_world
from runback.core.values.hashing import Ref
from runback.providers.conversation import Message, Prompt
from runback.providers.recorded import prompt_of, reply_of
from runback.query import excerpts, formatting
from runback.query.excerpts import MAX_PARSED, Shown
from runback.query.files import WorkspaceFiles
from runback.query.step_values import first_differences, state_at
from runback.query.summaries import fields_of
from runback.store import Store

PARTS = {
    "asked": "What the agent asked",
    "input": "Input",
    "output": "Output",
    "error": "Error",
    "edited": "Arguments after the call",
    "printed": "Printed",
    "schema": "Schema",
}
_MESSAGES_SHOWN = 60


def _ref_of(step: StepRecord, part: str) -> Ref | None:
    """`part` is a key of `PARTS`. These are also the keys that `Journal.describe` uses."""
    ref: Ref | None = getattr(step, "edits" if part == "edited" else part)
    return ref


def conversation_of(step: Step) -> tuple[Prompt | None, Message | None]:
    """Returns the request of a model call and the model's reply, as far as they can be read."""
    prompt = prompt_of(step._recording, step._record)
    reply = reply_of(step._recording, step._record) if prompt else None
    return prompt, reply


def read_part(step: Step, part: str) -> bytes | None:
    """Returns one of the step's `PARTS` whole, as JSON, or None if the step has no such part."""
    ref = _ref_of(step._record, part)
    return step._recording.read(ref) if ref else None


def values_of(step: Step) -> dict[str, Shown]:
    """Returns excerpts of the step's input, output and error, where it has them."""
    refs = {part: _ref_of(step._record, part) for part in ("input", "output", "error")}
    return {part: excerpts.stored(step._recording, ref) for part, ref in refs.items() if ref}


class Conversation(NamedTuple):
    prompt: Prompt
    earlier: tuple[Message, ...]
    """The messages on this page that the previous request also contained."""
    new: tuple[Message, ...]
    reply: Message | None
    skipped: int
    """How many messages come before this page."""
    following: int
    since: int | None
    """The step of the previous request."""
    also_changed: list[str]


class Detail(NamedTuple):
    step: Step
    conversation: Conversation | None
    parts: dict[str, Shown]
    partial_output: Shown | None
    state: tuple[int, list[Difference]] | None
    """The previous checkpoint with a state, and how this one's differs."""
    files: dict[str, Any] | None
    is_stale: bool
    fields: list[tuple[str, str]]


class Details:
    """Reads the steps of one run."""

    def __init__(self, run: Run, store: Store) -> None:
        self._recording = recording = run._recording
        self._files = WorkspaceFiles(recording, store)
        self._stale = set(original_world(recording))
        self._previous: dict[int, StepRecord] = {}
        self._prompts: dict[int, Prompt | None] = {}
        latest: dict[object, StepRecord] = {}
        for step in recording.every_step:
            if step.kind == "model" or "has_state" in step.facts:
                # A framework may give each call a parent or a task of its own.
                series = [(step.kind, step.parent, step.task), (step.kind, step.parent), step.kind]
                if before := next((latest[key] for key in series if key in latest), None):
                    self._previous[step.number] = before
                latest |= dict.fromkeys(series, step)

    def of(self, step: Step, last_message: int | None = None) -> Detail:
        recording = self._recording
        record = step._record
        refs = {part: ref for part in PARTS if (ref := _ref_of(record, part))}
        spooled = recording.spooled(step.number) if step.status == "unknown" else []
        files = self._files.of_step(record)
        return Detail(
            step=step,
            conversation=self._conversation(record, last_message),
            parts={part: excerpts.stored(recording, ref) for part, ref in refs.items()},
            partial_output=excerpts.shown(list(map(parse, spooled))) if spooled else None,
            state=self._state(record),
            files=files,
            is_stale=step.number in self._stale,
            fields=[(label.capitalize(), value) for label, value in fields_of(step, files)],
        )

    def _prompt(self, step: StepRecord) -> Prompt | None:
        """Caches the last few requests, because each is compared with the one after it."""
        if step.number not in self._prompts:
            self._prompts = dict(list(self._prompts.items())[-3:])
            is_small = step.input.size <= MAX_PARSED
            self._prompts[step.number] = prompt_of(self._recording, step) if is_small else None
        return self._prompts[step.number]

    def _conversation(self, step: StepRecord, last: int | None) -> Conversation | None:
        if (prompt := self._prompt(step)) is None:
            return None
        previous = self._previous.get(step.number)
        before = self._prompt(previous) if previous else None
        messages = prompt.messages
        shared = excerpts.shared_length(before.messages, messages) if before else 0
        end = min(last or len(messages), len(messages))
        start = max(end - _MESSAGES_SHOWN, 0)
        split = min(max(shared, start), end)
        has_reply = end == len(messages) and step.output and step.output.size <= MAX_PARSED
        return Conversation(
            prompt=prompt,
            earlier=messages[start:split],
            new=messages[split:end],
            reply=reply_of(self._recording, step) if has_reply else None,
            skipped=start,
            following=len(messages) - end,
            since=previous.number if previous and before else None,
            also_changed=list(_changed(before, prompt, shared)) if before else [],
        )

    def _state(self, step: StepRecord) -> tuple[int, list[Difference]] | None:
        before = self._previous.get(step.number)
        recording = self._recording
        if not before or "has_state" not in step.facts:
            return None
        refs = [ref for each in (before, step) for ref in (each.input, each.output) if ref]
        if not all(recording.has(ref) and ref.size <= MAX_PARSED for ref in refs):
            return None
        states = state_at(recording, before), state_at(recording, step)
        return before.number, first_differences(*states)


def _changed(before: Prompt, now: Prompt, shared: int) -> Iterator[str]:
    if before.model != now.model:
        yield f"the model, from {before.model}"
    if before.settings != now.settings:
        yield f"the settings, from {formatting.brief(before.settings)}"
    if before.tools != now.tools:
        yield "the available tools"
    if lost := len(before.messages) - shared:
        yield f"{formatting.count(lost, 'message')} of that request dropped or rewritten"
