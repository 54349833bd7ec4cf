"""A model's answer on its way to the agent. Its tool calls open before the agent sees them."""

from __future__ import annotations

from collections.abc import Callable

from runback.capture import encodings, wire
from runback.capture.dialects.calls import CallReader
from runback.capture.functions.conversation import Question
from runback.capture.wire import Head
from runback.runtime.crossing import Crossing
from runback.runtime.drivers import End, Flow
from runback.runtime.manner import Answer


class WatchedFlow:
    """Passes on the parts of a model step's response unchanged, as they come."""

    def __init__(self, flow: Flow, question: Question) -> None:
        self._flow, self._question = flow, question
        self._reader = CallReader(question.dialect)
        self._decode: Callable[[bytes], bytes] | None = None
        self.is_piecemeal = flow.is_piecemeal

    @property
    def served(self) -> Crossing | None:
        return self._flow.served

    @property
    def is_over(self) -> bool:
        return self._flow.is_over

    async def next(self) -> Answer:
        part = await self._flow.next()
        if isinstance(part, End):
            self._question.open_calls(self._reader.finish())
        elif isinstance(part.value, Head):
            self._begin(part.value)
        elif part.error is None and self._decode:
            self._question.open_calls(self._reader.feed(self._decode(part.value)))
        return part

    async def close(self) -> None:
        await self._flow.close()

    def abandon(self) -> None:
        self._flow.abandon()

    def _begin(self, head: Head) -> None:
        if head.status < 300:
            encoding = "" if head.is_decoded else wire.header(head.headers, "content-encoding")
            self._decode = encodings.Decoder(encoding)
