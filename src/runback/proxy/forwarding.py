"""Handles one HTTP request from the agent as a step: forwards it, or replays the response."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import httpx

from runback.capture.functions.permissions import HELD
from runback.capture.http.bodies import Body, is_empty
from runback.capture.http.exchange import (
    LocalResponse,
    ResponseStream,
    open_response,
    task_for_request,
)
from runback.capture.http.wire import Head, HttpRequest
from runback.capture.links import link_header
from runback.core.credentials import scrub_text
from runback.core.errors import Stop
from runback.core.log.diagnostics import Gap
from runback.core.replay.order import GRACE
from runback.core.stored_names import stored_as
from runback.proxy.connection import AgentConnection, decoded, encoded, end_to_end
from runback.runtime.base.concurrency import SYNC, run_sync
from runback.runtime.base.context import entered, unrecorded
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext


@stored_as("runback.capture.proxy.relay:HungUp")
class HungUp(Exception):
    """The agent stopped waiting for the response."""


class ProxiedRequest:
    """Produces a response as a `Head` and then chunks, and sends each to the agent at once."""

    def __init__(
        self, task: TaskContext, connection: AgentConnection, client: Callable[[], httpx.Client]
    ) -> None:
        self._task = task
        self._connection = connection
        self._client = client
        self._stream: ResponseStream | None = None
        """The step's response. It stays None for a request that the settings ignore."""

    def respond(self, request: HttpRequest) -> Callable[[], None]:
        """Sends all of the response except its end, and returns the function that ends it."""
        connection = self._connection
        with entered(self._task):
            is_step = task_for_request(request.method, request.url, request.user_agent) is not None
        parts = self._as_step(request) if is_step else self._forward(request)
        has_begun = False
        try:
            head = next(parts)
            has_begun = True
            connection.send_head(head)
            for chunk in parts:
                connection.send_chunk(chunk)
            return connection.end_response
        except Stop as stop:
            refusal = 400, f"The run has stopped: {stop}."
        except Exception as problem:
            refusal = 502, f"The provider did not answer: {scrub_text(repr(problem))}."
        finally:
            with suppress(Stop):
                self._close_step(parts)
        if has_begun:
            # Once the head is sent, only a dropped connection can tell the agent of a failure.
            return connection.hang_up
        return partial(connection.refuse, *refusal)

    def _close_step(self, parts: Iterator[Any]) -> None:
        if self._replayed_step:
            # The proxy cannot see how much the agent read, so all of the response counts as read.
            with suppress(Exception):
                for _ in parts:
                    pass
        if self._stream:
            run_sync(self._stream.close())

    def _as_step(self, request: HttpRequest) -> Iterator[Any]:
        stream = open_response(
            self._task, request, self._forward, SYNC, is_streaming=True, is_proxied=True
        )
        self._stream = stream
        if self._was_never_answered():
            self._wait_for_hang_up()
            raise HungUp
        head, error = run_sync(stream.next())
        if isinstance(error, HungUp):
            self._wait_for_hang_up()
        if error:
            raise error
        body = Body(stream, head)
        if is_empty(request.method, head):
            run_sync(body.prefetch())
        yield head
        while not self._is_at_recorded_hang_up():
            chunk = run_sync(body.chunk())
            if chunk is None:
                break
            yield chunk
        if self._is_at_recorded_hang_up():
            self._wait_for_hang_up()
            raise HungUp

    def _forward(self, request: HttpRequest) -> Iterator[Any]:
        # The response must be uncompressed, since the client in a replay may not decode it.
        headers = end_to_end(request.headers, "content-length", "accept-encoding")
        headers.append(("accept-encoding", "identity"))
        outgoing = httpx.Request(
            request.method, request.url, headers=encoded(headers), content=request.body
        )
        with link_header(outgoing.headers, request.url), unrecorded():
            response = self._client().send(outgoing, stream=True)
        with closing(response):
            if self._is_unwanted():
                raise HungUp("the agent hung up before the answer came")
            headers = decoded(response.headers.raw)
            yield Head(response.status_code, headers, response.reason_phrase, response.http_version)
            for chunk in response.iter_raw():
                if self._is_unwanted():
                    if self._stream and not isinstance(self._stream, LocalResponse):
                        self._stream.abandon()
                    raise HungUp
                yield chunk

    def _is_unwanted(self) -> bool:
        """Whether the run has ended or the agent has hung up, so that nobody reads the response."""
        has_run_ended = self._stream is not None and self._task.run.control.is_closed
        return has_run_ended or self._connection.has_hung_up()

    @property
    def _replayed_step(self) -> StepState | None:
        return self._stream.replayed if self._stream else None

    def _is_at_recorded_hang_up(self) -> bool:
        """Whether the recorded agent hung up at this point of the stream.

        Chunks are pushed to the agent. If the proxy read on, the replay would blame the agent for
        asking for more than was recorded.
        """
        step = self._replayed_step
        return step is not None and step.was_cut_off and step.is_over

    def _was_never_answered(self) -> bool:
        """Whether the recorded agent hung up before it got the response's head."""
        step = self._replayed_step
        if not (step and step.was_cut_off and step.recorded):
            return False
        return "http_status" not in step.recorded.facts or HELD in step.recorded.facts

    def _wait_for_hang_up(self) -> None:
        """Gives the agent time to hang up as the recorded agent did, or else stops the run."""
        run = self._task.run
        step = self._replayed_step.recorded if self._replayed_step else None
        if not (run.replayer and step):
            return
        recording = run.replayer.recording
        ended = step.ended or step.started
        later_starts = [other.started for other in recording.records if other.started > ended]
        run_ended = recording.closing.ended if recording.closing else ended
        seconds_waited = (min(later_starts, default=run_ended) - step.started) / 1e6
        if not self._connection.has_hung_up(GRACE + 2 * seconds_waited):
            run.control.refuse(Gap(step.number, None, "the agent waits for more than was recorded"))
