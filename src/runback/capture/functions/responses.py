"""Passes a model's response to the agent, and opens its tool calls before the agent sees them.

Normally each chunk is passed on as it arrives. If a call may need approval or be denied, the whole
response is held and read first. The agent then gets the original chunks. If a call was refused or
edited, it gets a rewritten response instead, with the allowed calls and a line about each refusal.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from runback.capture.functions.conversation import ModelRequest
from runback.capture.functions.inferred import input_of
from runback.capture.functions.pairing import TrackedCall
from runback.capture.functions.permissions import HELD
from runback.capture.http import wire
from runback.capture.http.wire import Head
from runback.core.errors import Error
from runback.core.outcome import End, Outcome
from runback.providers.calls import CallReader
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.pipeline.streams import StepStream
from runback.runtime.state.step import StepState

Render = Callable[[dict[str, Any]], list[Any]]
"""Builds the chunks of a response from its text and tool calls, in the agent's format."""


class ToolCallStream:
    """Wraps the stream of a model's response, and reads the tool calls in it."""

    def __init__(
        self,
        stream: StepStream,
        model_request: ModelRequest,
        io: Concurrency,
        render: Render,
        *,
        is_streamed: bool,
    ) -> None:
        self._stream = stream
        self._model_request = model_request
        self._io = io
        self._render = render
        self._permissions = model_request.conversations.permissions
        self._reader = CallReader(model_request.dialect)
        self._decode: Callable[[bytes], bytes] | None = None
        self._held: deque[Outcome] = deque()
        self._is_to_hold = self._has_to_hold(is_streamed)
        if self._is_to_hold:
            model_request.step.call.per_run_facts = {HELD: True}
        self.is_streaming = stream.is_streaming
        self.replayed: StepState | None = stream.replayed
        """Set if the response does not come from the provider, so that the client has to build
        one."""
        self.is_rewritten = False

    @property
    def is_over(self) -> bool:
        return self._stream.is_over and not self._held

    async def next(self) -> Outcome:
        if self._is_to_hold:
            self._is_to_hold = False
            self._held = await self._hold()
        if self._held:
            return self._held.popleft()
        chunk, tracked_calls = await self._read()
        for tracked in tracked_calls:
            if self._permissions.is_needed(tracked):
                self._model_request.conversations.run.control.fail(_not_offered(tracked.call.name))
        return chunk

    async def close(self) -> None:
        self._held.clear()
        await self._stream.close()

    def abandon(self) -> None:
        self._stream.abandon()

    def _has_to_hold(self, is_streamed: bool) -> bool:
        if self._permissions.has_rules:
            self._permissions.note_offered(self._model_request.offered)
        replayed = self._stream.replayed
        if replayed and replayed.was_cut_off:
            return False
        if replayed and replayed.recorded and self._permissions.was_held(replayed.recorded):
            return True
        if not self._permissions.has_rules or not self._permissions.takes_new_steps:
            return False
        model_request = self._model_request
        # Where the provider stores the prompt, it knows of tools that the request does not show.
        has_unseen_tools = (
            model_request.dialect.can_write(model_request.request) and not model_request.offered
        )
        return (
            not is_streamed or has_unseen_tools or self._permissions.may_hold(model_request.offered)
        )

    async def _read(self) -> tuple[Outcome, list[TrackedCall]]:
        """Returns the next chunk, and the tool calls that the chunk completes."""
        chunk = await self._stream.next()
        calls = []
        if isinstance(chunk, End):
            calls = self._reader.finish()
        elif isinstance(head := chunk.value, Head):
            self._decode = wire.chunk_decoder(head) if head.status < 300 else None
        elif chunk.error is None and self._decode:
            calls = self._reader.feed(self._decode(chunk.value))
        return chunk, self._model_request.open_calls(calls)

    async def _hold(self) -> deque[Outcome]:
        """Reads the whole response and asks for permissions. Returns the chunks for the agent."""
        chunks: deque[Outcome] = deque()
        tracked_calls: list[TrackedCall] = []
        while not self._stream.is_over:
            chunk, opened = await self._read()
            chunks.append(chunk)
            tracked_calls += opened
        needed = [tracked for tracked in tracked_calls if self._permissions.is_needed(tracked)]
        if chunks[-1].error is not None:
            return self._interrupted(chunks, tracked_calls) if needed else chunks
        refusals = {}
        is_edited = False
        for tracked in needed:
            arguments, refusal = await self._permissions.take(tracked, self._io)
            if refusal:
                refusals[tracked] = str(refusal)
                self._model_request.conversations.withdraw(tracked)
            elif arguments != input_of(tracked.call):
                tracked.call.arguments = arguments
                is_edited = True
        if not refusals and not is_edited:
            return chunks
        return self._rewritten(
            [tracked for tracked in tracked_calls if tracked not in refusals], refusals
        )

    def _interrupted(
        self, chunks: deque[Outcome], tracked_calls: list[TrackedCall]
    ) -> deque[Outcome]:
        """Drops the calls of a response that broke off, so that nobody is asked to approve them.

        The agent gets only the headers and the error.
        """
        for tracked in tracked_calls:
            self._model_request.conversations.withdraw(tracked)
        return deque([chunks[0], chunks[-1]])

    def _rewritten(
        self, tracked_calls: list[TrackedCall], refusals: dict[TrackedCall, str]
    ) -> deque[Outcome]:
        message = self._model_request.dialect.reply(self._reader.text).message
        lines = list(refusals.values())
        if message and message.text:
            lines.insert(0, message.text)
        calls = [
            {"id": tracked.call.id, "name": tracked.call.name, "arguments": tracked.call.arguments}
            for tracked in tracked_calls
        ]
        self.replayed = self._model_request.step
        self.is_rewritten = True
        chunks = self._render({"text": "\n".join(lines), "tool_calls": calls})
        return deque([*map(Outcome, chunks), End()])


def _not_offered(tool: str) -> Error:
    return Error(
        f"The model called {tool}, whose rule in runback.toml cannot be enforced, because the "
        "response was already being streamed to the agent. The run was stopped before the agent "
        "received the whole call.",
        f"List {tool} in the request's tools, so that Runback holds the response from its start.",
    )
