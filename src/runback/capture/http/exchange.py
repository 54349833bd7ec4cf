"""An HTTP request as a step, whichever library sends it."""

from __future__ import annotations

from typing import TypeAlias
from urllib.parse import urlsplit

from runback import providers
from runback.capture import details
from runback.capture.functions.conversation import ModelRequest, conversations_of
from runback.capture.functions.responses import ToolCallStream
from runback.capture.http.calls import HttpCall, ModelCall, Send, made_response
from runback.capture.http.documents import Document, Documents
from runback.capture.http.wire import HttpRequest
from runback.core.codec import serialise
from runback.core.outcome import Outcome
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.stream_base import End
from runback.runtime.pipeline.streams import StepStream, open_stream
from runback.runtime.state.process_runs import notice_call_outside_runs
from runback.runtime.state.run import RunLocal
from runback.runtime.state.task import TaskContext, current_task

_documents: RunLocal[Documents] = RunLocal()


def task_for_request(method: str, url: str, user_agent: str) -> TaskContext | None:
    """Where a request is to be taken as a step. None lets it through, within `outside()`: there
    is no run, or a client above this one has taken it already, or it is telemetry."""
    task = current_task()
    if task is None:
        notice_call_outside_runs(f"a request to {urlsplit(url).hostname}")
    if task is None or (task.step and isinstance(task.step.call, HttpCall)):
        return None
    run = task.run
    is_ignored = run.mode.is_live and run.settings.http_rule(url, method, user_agent).ignore
    return None if is_ignored else task


def open_response(
    task: TaskContext,
    request: HttpRequest,
    send: Send,
    io: Concurrency,
    *,
    is_streaming: bool,
    can_read_ahead: bool = False,
    is_proxied: bool = False,
) -> ResponseStream:
    """The parts of the response, live or served. The head of a served one says `is_decoded`. A
    client that can read ahead does so unless the flow `is_streaming`, which saves commits."""
    rule = task.run.settings.http_rule(request.url, request.method, request.user_agent)
    if rule.ignore:
        return IgnoredResponse(request)
    headers = details.of_headers(task.run, request.headers)
    documents = _documents.get(task.run) or _documents.setdefault(task.run, Documents())
    call = _call_for(request, documents.read(request.body), send, headers)
    conversations = None
    if isinstance(call, ModelCall):
        conversations = conversations_of(task.run, is_proxied=is_proxied)
        if conversations and (told := conversations.tell(task, call.document)) is not call.document:
            request = request._replace(body=serialise(told))
            call = ModelCall(request, Documents().read(request.body), send, call.dialect, headers)
    if rule.effect is not None:
        call.effect, call.joins_tool = rule.effect, False
    is_streaming = is_streaming and not (can_read_ahead and call.is_of_one_piece)
    step = begin_step(task, call)
    flow = open_stream(task.run, step, io, is_streaming=is_streaming)
    if conversations and isinstance(call, ModelCall):
        question = ModelRequest(conversations, step, call.dialect, call.document)
        is_streamed = not call.is_of_one_piece
        return ToolCallStream(flow, question, io, call.saying, is_streamed=is_streamed)
    return flow


class IgnoredResponse:
    """Answers in a replay for a request that is no step."""

    replayed = None
    is_streaming = False

    def __init__(self, request: HttpRequest) -> None:
        self._parts = made_response(
            404 if request.method == "GET" else 200, "application/json", b"{}"
        )
        self.is_over = False

    async def next(self) -> Outcome:
        self.is_over = not self._parts
        return End() if self.is_over else Outcome(self._parts.pop(0))

    async def close(self) -> None:
        self.is_over = True


ResponseStream: TypeAlias = StepStream | ToolCallStream | IgnoredResponse


def _call_for(
    request: HttpRequest, document: Document, send: Send, headers: dict[str, str]
) -> HttpCall:
    path = urlsplit(request.url).path
    dialect = providers.detect(path, document.tree) if request.method == "POST" else None
    return (
        ModelCall(request, document, send, dialect, headers)
        if dialect
        else HttpCall(request, document, send, headers)
    )
