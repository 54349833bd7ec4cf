"""Everything that the adapter for an HTTP client may use.

An adapter is one module in `clients/`, and one line in `capture/adapters.py`. Its `hook(library)`
patches the function with which the client sends a single request, below redirects and retries. The
patch makes an `Exchange` and runs it.

The adapter's subclass of `Exchange` only converts, in four methods: the client's request to an
`HttpRequest` and back, and the client's response to a `Head` with chunks and back. `Exchange`
decides whether the request is a step, and whether the response is live or comes from a recording.
"""

from __future__ import annotations

import errno
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from inspect import isawaitable
from typing import Any, NamedTuple, cast

from runback.capture import details
from runback.capture.http.bodies import Body, framed, is_chunked, is_empty
from runback.capture.http.exchange import open_response, task_for_request
from runback.capture.http.faults import failure_text
from runback.capture.http.low_level import (
    connect_ahead,
    notice_request_outside_runs,
    records_low_level_requests,
    refuse_raw_use,
)
from runback.capture.http.plain_requests import PlainRequest, header_text, origin_of, read_body
from runback.capture.http.tokens import TokenResponse
from runback.capture.http.wire import Head, Headers, HttpRequest, as_text, header, scrub_headers
from runback.capture.links import link_header
from runback.capture.versions import has_capture_version
from runback.core.codec import register
from runback.core.credentials import scrub_text, scrub_url
from runback.core.log.diagnostics import Gap
from runback.core.outcome import Outcome
from runback.core.replay.faults.kinds import Failure
from runback.runtime.base.concurrency import ASYNC, SYNC, Concurrency, run_sync
from runback.runtime.base.context import unrecorded
from runback.runtime.base.patching import for_each_subclass, patch
from runback.runtime.state.task import TaskContext, current_task

__all__ = [
    "Body",
    "Exchange",
    "Failure",
    "Head",
    "HttpRequest",
    "LiveResponse",
    "PlainRequest",
    "as_text",
    "connect_ahead",
    "decode_headers",
    "encode_headers",
    "failure_text",
    "for_each_subclass",
    "framed",
    "has_capture_version",
    "header",
    "header_text",
    "is_chunked",
    "is_in_run",
    "notice_request_outside_runs",
    "origin_of",
    "patch",
    "read_body",
    "records_low_level_requests",
    "refuse_raw_use",
    "register",
    "scrub_headers",
    "scrub_text",
    "scrub_url",
    "skips_in_process_requests",
]


class LiveResponse(NamedTuple):
    """A response from the server, whose body has not been read yet."""

    head: Head
    chunks: Any
    """An iterable of bytes. For an async client, an async iterable."""
    close: Callable[[], Any] | None = None
    """Releases the connection. For an async client, it returns an awaitable."""


class Exchange:
    """One request of a client, and its response.

    Under `run_async`, `read_request` and `build_request` may be coroutine functions.
    """

    can_be_step = True
    """If False, the request is sent as it is, and the network guard sees it."""
    can_read_ahead = False
    """Whether a model's unstreamed response may be read whole before the client asks for it."""
    decodes_body = True
    """Whether the client undoes the content encoding after it has read a `Body`."""
    body_class = Body

    original: HttpRequest
    """What `read_request` returned. It is set before any other method of the adapter is called."""
    _task: TaskContext
    _live_response: Any = None

    def __init__(self, request: Any, send: Callable[[Any], Any]) -> None:
        """`request` is the client's own object, with a `method`, a `url` and mutable `headers`.

        `send` sends such an object for real, and returns the client's own response.
        """
        self.request = request
        self._send = send

    # An adapter implements these four methods.

    def read_request(self) -> HttpRequest | Awaitable[HttpRequest]:
        """Converts `self.request`, and reads its whole body."""
        raise NotImplementedError

    def build_request(self, request: HttpRequest) -> Any:
        """Returns the client's request to send. `request` is `self.original`, or an edited copy."""
        raise NotImplementedError

    def read_response(self, response: Any) -> LiveResponse:
        """Converts the response that `send` returned."""
        raise NotImplementedError

    def build_response(self, head: Head, body: Body, live: Any) -> Any:
        """Returns the response for the agent, which must read its content from `body`.

        `live` is the response that `send` returned, or None if the agent gets a recorded one.
        """
        raise NotImplementedError

    # An adapter may override these.

    def is_streaming(self) -> bool:
        """Whether the agent reads the body itself. If not, the body is stored in one commit."""
        return True

    def is_complete(self, head: Head, live: Any) -> bool:
        """Whether the client may never read the body, so that the step has to end now."""
        return is_empty(self.original.method, head)

    def send_in_step(self, request: Any) -> Any:
        return self._send(request)

    def prepare_error(self, error: BaseException) -> None:
        """Adjusts an error, live or recorded, that is about to be raised in place of a response."""

    def error_for(self, failure: Failure) -> BaseException:
        """Returns what `send`, or a read of the body, raises if the connection fails in this way.

        A fork with a fault raises it. The default is what a bare socket raises.
        """
        if failure == "timeout":
            return TimeoutError(failure_text(failure))
        if failure == "refused":
            return ConnectionRefusedError(errno.ECONNREFUSED, failure_text(failure))
        return ConnectionResetError(errno.ECONNRESET, failure_text(failure))

    # An adapter calls these.

    def run(self) -> Any:
        """Returns the response for the agent, or raises the client's error."""
        request = self.request
        user_agent = str(request.headers.get("user-agent"))
        task = task_for_request(request.method, str(request.url), user_agent)
        if task is None:
            with unrecorded():
                return self._send(request)
        if not self.can_be_step:
            return self._send(request)
        is_streaming = self.is_streaming()
        self.original = cast(HttpRequest, self.read_request())
        return run_sync(self._run_step(task, SYNC, is_streaming)).unwrap()

    async def run_async(self) -> Any:
        request = self.request
        user_agent = str(request.headers.get("user-agent"))
        task = task_for_request(request.method, str(request.url), user_agent)
        if task is None:
            with unrecorded():
                return await self._send(request)
        if not self.can_be_step:
            return await self._send(request)
        is_streaming = self.is_streaming()
        self.original = await _awaited(self.read_request())
        outcome = await self._run_step(task, ASYNC, is_streaming)
        return outcome.unwrap()

    def report_gap(self, reason: str, *, can_continue: bool) -> None:
        """Notes that something about this request cannot be recorded, or else stops the run."""
        run, gap = self._task.run, Gap(None, None, reason)
        if not can_continue:
            run.control.refuse(gap)
        run.recorder.note_gap(gap)

    async def _run_step(self, task: TaskContext, io: Concurrency, is_streaming: bool) -> Outcome:
        self._task = task
        stream = open_response(
            task,
            self.original,
            self._live_chunks_async if io.is_async else self._live_chunks,
            io,
            is_streaming=is_streaming,
            can_read_ahead=self.can_read_ahead,
            client_errors=self.error_for,
        )
        head, error = await stream.next()
        if error is not None:
            self.prepare_error(error)
            return Outcome(error=error)
        # A live replay sends the request, but still gives the agent the recorded response.
        is_stand_in = isinstance(stream, TokenResponse) and stream.is_stand_in
        live = None if stream.replayed or is_stand_in else self._live_response
        body = self.body_class(stream, head, as_sent=self.decodes_body)
        if not stream.is_streaming or self.is_complete(head, live):
            await body.prefetch()
        return Outcome(self.build_response(head, body, live))

    def _live_chunks(self, request: HttpRequest) -> Iterator[Any]:
        outgoing = self.build_request(request)
        with link_header(outgoing.headers, request.url):
            self._live_response = self.send_in_step(outgoing)
        response = self.read_response(self._live_response)
        try:
            yield response.head
            yield from response.chunks
        finally:
            if response.close:
                response.close()

    async def _live_chunks_async(self, request: HttpRequest) -> AsyncIterator[Any]:
        outgoing = await _awaited(self.build_request(request))
        with link_header(outgoing.headers, request.url):
            self._live_response = await self.send_in_step(outgoing)
        response = self.read_response(self._live_response)
        try:
            yield response.head
            async for chunk in response.chunks:
                yield chunk
        finally:
            if response.close:
                await response.close()


async def _awaited(value: Any) -> Any:
    return await value if isawaitable(value) else value


def is_in_run() -> bool:
    return current_task() is not None


def skips_in_process_requests() -> bool:
    """Whether a request to an app in this process is no step. The app's own calls are then steps.

    This is false only in a rerun of an older recording, which has such requests as steps.
    """
    task = current_task()
    return task is None or details.are_recorded(task.run)


def decode_headers(raw: Iterable[tuple[bytes, bytes]]) -> list[tuple[str, str]]:
    headers = []
    for name, value in raw:
        headers.append((name.decode("latin-1"), value.decode("latin-1")))
    return headers


def encode_headers(headers: Headers) -> list[tuple[bytes, bytes]]:
    raw = []
    for name, value in headers:
        raw.append((name.encode("latin-1"), value.encode("latin-1")))
    return raw
