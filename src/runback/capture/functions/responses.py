"""A model's answer on its way to the agent. Its tool calls open before the agent sees them.

Normally each part is passed on as it comes. If a call may have to wait for a person or be denied,
the whole answer is read first. The agent then gets it as it came, or, if a call was refused or
edited, written anew with the calls that may go on and a line about each that may not.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from runback.capture.functions.conversation import ModelRequest
from runback.capture.functions.inferred import input_of
from runback.capture.functions.pairing import TrackedCall
from runback.capture.functions.permissions import HELD
from runback.capture.http import encodings, wire
from runback.capture.http.wire import Head
from runback.core.errors import Error
from runback.core.outcome import Outcome
from runback.providers.calls import CallReader
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.pipeline.stream_base import End
from runback.runtime.pipeline.streams import StepStream
from runback.runtime.state.step import StepState

Render = Callable[[dict[str, Any]], list[Any]]
"""Gives the parts of a response that says this, in the form in which the agent asked for it."""


class ToolCallStream:
    def __init__(
        self,
        flow: StepStream,
        question: ModelRequest,
        io: Concurrency,
        render: Render,
        *,
        is_streamed: bool,
    ) -> None:
        self._flow, self._question, self._io, self._render = flow, question, io, render
        self._permissions = question.conversations.permissions
        self._reader = CallReader(question.dialect)
        self._decode: Callable[[bytes], bytes] | None = None
        self._held: deque[Outcome] = deque()
        self._is_to_hold = self._has_to_hold(is_streamed)
        if self._is_to_hold:
            question.step.call.per_run_facts = {HELD: True}
        self.is_streaming = flow.is_streaming
        self.replayed: StepState | None = flow.replayed
        """Set if the response is not the provider's own, so that the client has to make one."""

    @property
    def is_over(self) -> bool:
        return self._flow.is_over and not self._held

    async def next(self) -> Outcome:
        if self._is_to_hold:
            self._is_to_hold = False
            self._held = await self._hold()
        if self._held:
            return self._held.popleft()
        part, entries = await self._read()
        for tracked in entries:
            if self._permissions.is_needed(tracked):
                self._question.conversations.run.control.fail(_not_offered(tracked.call.name))
        return part

    async def close(self) -> None:
        self._held.clear()
        await self._flow.close()

    def abandon(self) -> None:
        self._flow.abandon()

    def _has_to_hold(self, is_streamed: bool) -> bool:
        if self._permissions.has_rules:
            self._permissions.note_offered(self._question.offered)
        served = self._flow.replayed
        if served and served.was_cut_off:
            return False
        if served and served.recorded and self._permissions.was_held(served.recorded):
            return True
        if not self._permissions.has_rules or not self._permissions.takes_new_steps:
            return False
        question = self._question
        # Where the provider stores the prompt, it knows of tools that the request does not show.
        has_unseen_tools = question.dialect.can_write(question.request) and not question.offered
        return not is_streamed or has_unseen_tools or self._permissions.may_hold(question.offered)

    async def _read(self) -> tuple[Outcome, list[TrackedCall]]:
        """The next part, and the calls that it opens."""
        part, calls = await self._flow.next(), []
        if isinstance(part, End):
            calls = self._reader.finish()
        elif isinstance(head := part.value, Head):
            encoding = "" if head.is_decoded else wire.header(head.headers, "content-encoding")
            self._decode = encodings.Decoder(encoding) if head.status < 300 else None
        elif part.error is None and self._decode:
            calls = self._reader.feed(self._decode(part.value))
        return part, self._question.open_calls(calls)

    async def _hold(self) -> deque[Outcome]:
        parts: deque[Outcome] = deque()
        entries: list[TrackedCall] = []
        while not self._flow.is_over:
            part, opened = await self._read()
            parts.append(part)
            entries += opened
        needed = [tracked for tracked in entries if self._permissions.is_needed(tracked)]
        if parts[-1].error is not None:
            return self._cut_off(parts, entries) if needed else parts
        refusals, is_edited = {}, False
        for tracked in needed:
            arguments, refusal = await self._permissions.take(tracked, self._io)
            if refusal:
                refusals[tracked] = str(refusal)
                self._question.conversations.withdraw(tracked)
            elif arguments != input_of(tracked.call):
                tracked.call.arguments, is_edited = arguments, True
        if not refusals and not is_edited:
            return parts
        return self._rewritten(
            [tracked for tracked in entries if tracked not in refusals], refusals
        )

    def _cut_off(self, parts: deque[Outcome], entries: list[TrackedCall]) -> deque[Outcome]:
        """An answer that broke off is not worth a person's time. The agent gets only the error."""
        for tracked in entries:
            self._question.conversations.withdraw(tracked)
        return deque([parts[0], parts[-1]])

    def _rewritten(
        self, entries: list[TrackedCall], refusals: dict[TrackedCall, str]
    ) -> deque[Outcome]:
        message = self._question.dialect.reply(self._reader.text).message
        lines = [message.text if message else "", *refusals.values()]
        calls = [
            {"id": tracked.call.id, "name": tracked.call.name, "arguments": tracked.call.arguments}
            for tracked in entries
        ]
        self.replayed = self._question.step
        parts = self._render({"text": "\n".join(filter(None, lines)), "tool_calls": calls})
        return deque([*map(Outcome, parts), End()])


def _not_offered(tool: str) -> Error:
    return Error(
        f"The model called {tool}, whose rule in runback.toml cannot be enforced here: the answer "
        "was being streamed to the agent already. The run was stopped before the call was whole.",
        f"Offer {tool} among the request's tools, so that such an answer is held from its start.",
    )
