"""The body of a response on its way to the client, whether it is live or served."""

from __future__ import annotations

from collections import deque

from runback.capture.http import encodings, wire
from runback.capture.http.exchange import ResponseStream
from runback.capture.http.wire import Head
from runback.core.outcome import Outcome
from runback.runtime.pipeline.stream_base import End


class Body:
    """The parts of `flow` that follow `head`. `as_sent` is for a client that does its own decoding:
    a body that was stored decoded goes to it as the headers say it is."""

    def __init__(self, flow: ResponseStream, head: Head, *, as_sent: bool = True) -> None:
        self.flow = flow
        is_encoded_here = as_sent and head.is_decoded
        self.encoding = wire.header(head.headers, "content-encoding") if is_encoded_here else ""
        self._encode = encodings.Encoder(self.encoding)
        self._fetched: deque[Outcome] = deque()

    async def prefetch(self) -> None:
        """Ends the step now. An error waits until the client has read that far."""
        while not self.flow.is_over:
            self._fetched.append(await self.flow.next())

    async def chunk(self) -> bytes | None:
        """None at the end."""
        answer = self._fetched.popleft() if self._fetched else await self.flow.next()
        return self._encode.finish() if isinstance(answer, End) else self._encode(answer.unwrap())


def is_chunked(head: Head) -> bool:
    return "chunked" in wire.header(head.headers, "transfer-encoding").lower()


def is_empty(method: str, head: Head) -> bool:
    """Whether the head is all that there is, so that a client has no reason to read on."""
    is_bare = method == "HEAD" or head.status in (204, 304)
    return is_bare or wire.header(head.headers, "content-length") == "0"


def framed(chunk: bytes) -> bytes:
    """In the chunked transfer coding, where an empty chunk is the end."""
    return b"%x\r\n%s\r\n" % (len(chunk), chunk)
