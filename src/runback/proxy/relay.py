"""One proxied request, taken as a step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import httpx

from runback.capture.functions.permissions import HELD
from runback.capture.http.bodies import Body, is_empty
from runback.capture.http.exchange import (
    IgnoredResponse,
    ResponseStream,
    open_response,
    task_for_request,
)
from runback.capture.http.wire import Head, HttpRequest
from runback.capture.links import link_header
from runback.core.credentials import scrub_text
from runback.core.errors import Stop
from runback.core.log.diagnostics import Gap
from runback.core.outcome import Outcome
from runback.core.replay.order import GRACE
from runback.core.stored_names import stored_as
from runback.proxy.caller import Caller, end_to_end
from runback.runtime.base.concurrency import SYNC, run_sync
from runback.runtime.base.context import entered, unrecorded
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext


@stored_as("runback.capture.proxy.relay:HungUp")
class HungUp(Exception):
    """The agent stopped waiting for the answer."""


class Relay:
    def __init__(
        self, task: TaskContext, caller: Caller, client: Callable[[], httpx.Client]
    ) -> None:
        self._task, self._caller, self._client = task, caller, client
        self._flow: ResponseStream | None = None

    def run(self, request: HttpRequest) -> Callable[[], None]:
        """Sends the answer all but for its end, and gives what sends that."""
        caller, has_begun = self._caller, False
        with entered(self._task):
            is_step = task_for_request(request.method, request.url, request.user_agent) is not None
        parts = self._taken(request) if is_step else self._live(request)
        try:
            head = next(parts)
            has_begun = True
            caller.send_head(head)
            for chunk in filter(None, parts):
                caller.send_chunk(chunk)
            return partial(caller.send_chunk, b"")
        except Stop as stop:
            refusal = 400, f"The run has stopped: {stop}."
        except Exception as problem:
            refusal = 502, f"The provider did not answer: {scrub_text(repr(problem))}."
        finally:
            with suppress(Stop):
                self._leave(parts)
        # Past the head, dropping the connection is all that can tell the agent.
        return caller.hang_up if has_begun else partial(caller.refuse, *refusal)

    def _leave(self, parts: Iterator[Any]) -> None:
        if self._served:
            # How much of it the agent read cannot be told from here, only that it was on offer.
            with suppress(Exception):
                for _ in parts:
                    pass
        if self._flow:
            run_sync(self._flow.close())

    def _taken(self, request: HttpRequest) -> Iterator[Any]:
        flow = open_response(
            self._task, request, self._live, SYNC, is_streaming=True, is_proxied=True
        )
        self._flow = flow
        head, error = (
            Outcome(error=HungUp()) if self._was_never_answered() else run_sync(flow.next())
        )
        if isinstance(error, HungUp):
            self._await_hang_up()
        if error:
            raise error
        body = Body(flow, head)
        if is_empty(request.method, head):
            run_sync(body.prefetch())
        yield head
        while not self._has_run_out() and (chunk := run_sync(body.chunk())) is not None:
            yield chunk
        if self._has_run_out():
            self._await_hang_up()
            raise HungUp

    def _live(self, request: HttpRequest) -> Iterator[Any]:
        # Uncompressed, since the recording may be served to a client that can decode less.
        headers = end_to_end(request.headers, "content-length", "accept-encoding")
        headers.append(("accept-encoding", "identity"))
        raw = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
        outgoing = httpx.Request(request.method, request.url, headers=raw, content=request.body)
        with link_header(outgoing.headers, request.url), unrecorded():
            response = self._client().send(outgoing, stream=True)
        with closing(response):
            if self._is_deserted():
                raise HungUp("the agent hung up before the answer came")
            pairs = [(k.decode("latin-1"), v.decode("latin-1")) for k, v in response.headers.raw]
            yield Head(response.status_code, pairs, response.reason_phrase, response.http_version)
            for chunk in response.iter_raw():
                if self._is_deserted():
                    if self._flow and not isinstance(self._flow, IgnoredResponse):
                        self._flow.abandon()
                    raise HungUp
                yield chunk

    def _is_deserted(self) -> bool:
        is_over = self._flow is not None and self._task.run.control.is_closed
        return is_over or self._caller.has_hung_up()

    @property
    def _served(self) -> StepState | None:
        return self._flow.replayed if self._flow else None

    def _has_run_out(self) -> bool:
        """Whether this is where the agent hung up when the stream was recorded. Parts are pushed
        to it, so to ask for one more would be our doing and not the agent's."""
        return bool(self._served and self._served.was_cut_off and self._served.is_over)

    def _was_never_answered(self) -> bool:
        step = self._served.recorded if self._served and self._served.was_cut_off else None
        return step is not None and ("http_status" not in step.facts or HELD in step.facts)

    def _await_hang_up(self) -> None:
        """Where the recorded agent stopped waiting, this one is given time to do the same."""
        run, step = self._task.run, self._served and self._served.recorded
        if not (run.replayer and step):
            return
        recording, ended = run.replayer.recording, step.ended or step.started
        later = [other.started for other in recording.records if other.started > ended]
        went_on = min(later, default=recording.closing.ended if recording.closing else ended)
        if not self._caller.has_hung_up(GRACE + 2 * (went_on - step.started) / 1e6):
            run.control.refuse(Gap(step.number, None, "the agent waits for more than was recorded"))
