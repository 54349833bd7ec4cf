"""Begins the step for an HTTP request, for the client adapters and for the proxy.

A response is a stream step. Its first chunk is a `Head`, and the others are bytes of the body.
"""

from __future__ import annotations

from typing import Any, TypeAlias
from urllib.parse import urlsplit

from runback import providers
from runback.capture import details
from runback.capture.functions.conversation import Conversations, ModelRequest, conversations_of
from runback.capture.functions.responses import ToolCallStream
from runback.capture.http import aws_signatures, encodings, idempotency, token_formats, wire
from runback.capture.http.calls import HttpCall, ModelCall, Send, synthetic_response
from runback.capture.http.documents import NOT_JSON, BodyParser
from runback.capture.http.faults import ClientErrors
from runback.capture.http.stored_replies import (
    FetchCall,
    FollowedStream,
    StoredReply,
    fetched_reply,
    render_fetched,
    stored_replies_of,
)
from runback.capture.http.tokens import TokenResponse
from runback.capture.http.wire import HttpRequest
from runback.capture.versions import has_capture_version
from runback.core.codec import serialise
from runback.core.outcome import End, Outcome
from runback.core.settings import HttpRule
from runback.providers.stateful import StatefulProvider
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.streams import StepStream, open_stream
from runback.runtime.state.process_runs import notice_call_outside_runs
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext, current_task

_parsers: RunLocal[BodyParser] = RunLocal()


class LocalResponse:
    """A response that Runback gives without a step, and without asking a server."""

    replayed = None
    is_streaming = False

    def __init__(self, chunks: list[Any]) -> None:
        self._chunks = chunks
        self.is_over = False

    async def next(self) -> Outcome:
        self.is_over = not self._chunks
        return End() if self.is_over else Outcome(self._chunks.pop(0))

    async def close(self) -> None:
        self.abandon()

    def abandon(self) -> None:
        self.is_over = True


ResponseStream: TypeAlias = (
    StepStream | ToolCallStream | FollowedStream | LocalResponse | TokenResponse
)


def task_for_request(method: str, url: str, user_agent: str) -> TaskContext | None:
    """Returns the task in which the request is a step.

    None means that the caller should send the request within `unrecorded()`: there is no run, a
    client that is built on this one has made the step already, or the settings ignore the request.
    """
    task = current_task()
    if task is None:
        notice_call_outside_runs(f"a request to {urlsplit(url).hostname}")
        return None
    if task.step and isinstance(task.step.call, HttpCall):
        return None
    run = task.run
    if run.mode.is_live and run.settings.http_rule(url, method, user_agent).ignore:
        return None
    return task


def open_response(
    task: TaskContext,
    request: HttpRequest,
    send: Send,
    io: Concurrency,
    *,
    is_streaming: bool,
    can_read_ahead: bool = False,
    is_proxied: bool = False,
    client_errors: ClientErrors | None = None,
) -> ResponseStream:
    """Begins the request's step, and returns its response, live or recorded.

    With `can_read_ahead`, a model's unstreamed response is stored in one commit even if the agent
    asked to stream it. The caller must then prefetch the body, unless the result `is_streaming`.
    """
    run = task.run
    user_agent = wire.header(request.headers, "user-agent")
    rule = run.settings.http_rule(request.url, request.method, user_agent)
    if rule.ignore:
        # This is a replay or a fork, and the request may be a telemetry upload.
        status = 404 if request.method == "GET" else 200
        return LocalResponse(synthetic_response(status, "application/json", b"{}"))

    if wire.header(request.headers, "content-encoding") and has_capture_version(1, run):
        request, send = _decompressed(run, request, send)
    headers = details.of_headers(run, request.headers)
    body = NOT_JSON
    if request.body:
        parser = _parsers.get(run) or _parsers.setdefault(run, BodyParser())
        body = parser.read(request.body)
    provider = None
    if request.method == "POST":
        provider = providers.detect(urlsplit(request.url).path, body.tree)
    if provider and not has_capture_version(provider.capture_version, run):
        provider = None

    stored = fetched_reply(run, request) if request.method == "GET" else None
    if stored:
        if stored.is_local:
            return LocalResponse(render_fetched(request, stored, stored.document))
        fetch = FetchCall(request, send, headers, stored)
        _label(run, fetch, rule, client_errors)
        conversations = conversations_of(run, is_proxied=is_proxied)
        step = begin_step(task, fetch)
        stream = open_stream(run, step, io, is_streaming=is_streaming)
        return _follow(run, stream, step, fetch, stored, conversations, io)

    if provider is None:
        asked = None if rule.effect else token_formats.recognise(request)
        if asked and has_capture_version(1, run):
            return TokenResponse(task, request, asked, send, io)
        call = HttpCall(request, body, send, headers)
        _label(run, call, rule, client_errors)
        return open_stream(run, begin_step(task, call), io, is_streaming=is_streaming)

    send = aws_signatures.signing_edits(run, request, send)
    conversations = conversations_of(run, is_proxied=is_proxied)
    if conversations:
        told = conversations.tell(task, body.tree)
        if told is not body.tree:
            request = request._replace(body=serialise(told))
            body = BodyParser().read(request.body)
    replies = None
    if isinstance(provider, StatefulProvider):
        # A plain recording gives no reply of its own, unless a rule refuses a tool call.
        may_rewrite = conversations and conversations.permissions.has_rules
        if run.replayer or may_rewrite or body.tree.get("background"):
            replies = stored_replies_of(run)
            send = replies.sending_history(provider, send)
    call = ModelCall(request, body, send, provider, headers)
    _label(run, call, rule, client_errors)
    if can_read_ahead and not call.is_streamed:
        is_streaming = False
    step = begin_step(task, call)
    stream = open_stream(run, step, io, is_streaming=is_streaming)
    if replies and isinstance(provider, StatefulProvider):
        return _follow(run, stream, step, call, StoredReply(provider, step), conversations, io)
    if not conversations:
        return stream
    model_request = ModelRequest(conversations, step, provider, call.document)
    return ToolCallStream(
        stream, model_request, io, call.render_reply, is_streamed=call.is_streamed
    )


def _follow(
    run: RunContext,
    stream: StepStream,
    step: StepState,
    call: ModelCall | FetchCall,
    stored: StoredReply,
    conversations: Conversations | None,
    io: Concurrency,
) -> FollowedStream:
    """Reads the tool calls in a reply that its provider stores, and keeps the reply."""
    replies = stored_replies_of(run)
    if not conversations:
        return replies.follow(stream, step, stored)
    model_request = ModelRequest(
        conversations, step, stored.provider, stored.call.document, stored.opened_calls
    )
    with_calls = ToolCallStream(
        stream, model_request, io, call.render_reply, is_streamed=call.is_streamed
    )
    return replies.follow(with_calls, step, stored)


def _label(run: RunContext, call: HttpCall, rule: HttpRule, errors: ClientErrors | None) -> None:
    call.client_errors = errors
    if rule.effect is not None:
        call.set_effect(rule.effect)
    if call.drawn_key:
        call.is_idempotent = rule.idempotent
        idempotency.track_key(run, call)


def _decompressed(run: RunContext, request: HttpRequest, send: Send) -> tuple[HttpRequest, Send]:
    """Returns the request with its body decoded, and the function that sends such a request.

    Only a decoded body can be read, redacted and compared, since gzip's header holds the time.
    """
    body = encodings.decoded_request(wire.header(request.headers, "content-encoding"), request.body)
    if body is None:
        return request, send
    plain = request._replace(body=body)
    # A signature covers the compressed bytes.
    send = aws_signatures.signing_edits(run, request, send)

    def send_compressed(outgoing: HttpRequest) -> Any:
        if outgoing is plain:
            return send(request)
        # A request for another host has lost this header, and goes uncompressed.
        if encoding := wire.header(outgoing.headers, "content-encoding"):
            outgoing = outgoing._replace(body=encodings.encoded_request(encoding, outgoing.body))
        return send(outgoing)

    return plain, send_compressed
