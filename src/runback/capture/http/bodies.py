"""The body of a response on its way to the client, whether it is live or recorded."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Iterator

from runback.capture.http import encodings, wire
from runback.capture.http.exchange import ResponseStream
from runback.capture.http.wire import Head
from runback.core.outcome import End, Outcome
from runback.runtime.base.concurrency import run_sync


class Body:
    """The chunks of a response that follow its head.

    A sync client iterates over the body and calls `close`. An async client uses `async for` and
    `aclose`. The step ends with the last chunk, or when the body is closed.
    """

    def __init__(self, stream: ResponseStream, head: Head, *, as_sent: bool = True) -> None:
        """With `as_sent`, a body that was stored decoded is encoded again as its headers say."""
        self._stream = stream
        self._prefetched: deque[Outcome] = deque()
        self.encoding = ""
        """The content encoding that is applied here. The length may then differ from the head's."""
        if as_sent and head.is_decoded:
            self.encoding = wire.header(head.headers, "content-encoding")
        self._encoder = encodings.Encoder(self.encoding) if self.encoding else None

    async def prefetch(self) -> None:
        """Reads the rest now, which ends the step. Any error waits for the client to reach it."""
        while not self._stream.is_over:
            self._prefetched.append(await self._stream.next())

    async def chunk(self) -> bytes | None:
        """Returns the next chunk, or None at the end."""
        outcome = self._prefetched.popleft() if self._prefetched else await self._stream.next()
        if isinstance(outcome, End):
            return self._encoder.finish() if self._encoder else None
        chunk = outcome.unwrap()
        return self._encoder(chunk) if self._encoder else bytes(chunk)

    def __iter__(self) -> Iterator[bytes]:
        while (chunk := run_sync(self.chunk())) is not None:
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (chunk := await self.chunk()) is not None:
            yield chunk

    def close(self) -> None:
        run_sync(self._stream.close())

    async def aclose(self) -> None:
        await self._stream.close()

    def abandon(self) -> None:
        """Ends the step but leaves the connection alone, for an async client that cannot await."""
        self._stream.abandon()


def is_chunked(head: Head) -> bool:
    return "chunked" in wire.header(head.headers, "transfer-encoding").lower()


def is_empty(method: str, head: Head) -> bool:
    """Whether the response has no body, so that a client has no reason to read further."""
    if method == "HEAD" or head.status in (204, 304):
        return True
    return wire.header(head.headers, "content-length") == "0"


def framed(chunk: bytes) -> bytes:
    """Returns the chunk in the chunked transfer coding, where an empty chunk marks the end."""
    return b"%x\r\n%s\r\n" % (len(chunk), chunk)
