"""Follows the responses that a provider stores under an id, as OpenAI's and Gemini's newer APIs do.

A request may continue a stored response by its id. The provider has never seen a reply that a fork
gave or that a rule rewrote, and another server has seen none of the recorded ones. In those cases
the conversation is sent in place of the id. The step's input stays as the agent wrote it.

In background mode, the model step returns only an id, and the agent fetches the reply with GET
requests. Those stay `http` steps. When one brings the reply, the model step's record is written
again with the tokens, so that one model call is one step with one cost.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qs, urlsplit

from runback import providers
from runback.capture.functions.responses import ToolCallStream
from runback.capture.http import wire
from runback.capture.http.calls import HttpCall, ModelCall, Send, reply_facts, synthetic_response
from runback.capture.http.documents import NOT_JSON
from runback.capture.http.wire import HttpRequest
from runback.capture.versions import has_capture_version
from runback.core.codec import Tree, serialise
from runback.core.errors import Error
from runback.core.log.facts import Facts
from runback.core.outcome import End, Outcome
from runback.core.redaction import has_placeholder
from runback.providers.loose import Object, as_dict, as_str
from runback.providers.stateful import StatefulProvider
from runback.runtime.pipeline.results import revise_record
from runback.runtime.pipeline.streams import StepStream
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.step import StepState

_runs: RunLocal[StoredReplies] = RunLocal()


@dataclass(eq=False)
class StoredReply:
    """What the agent has been given in answer to one model call."""

    provider: StatefulProvider
    step: StepState
    """The model step."""
    id: str = ""
    document: Object | None = None
    """None until the reply is finished."""
    is_local: bool = False
    """Whether the reply was made by Runback, so that the provider does not have it."""
    opened_calls: set[str] = field(default_factory=set)
    """The ids of the tool calls that are open already, since a reply can be fetched twice."""

    @property
    def call(self) -> ModelCall:
        assert isinstance(self.step.call, ModelCall)
        return self.step.call

    def is_stored_at(self, url: str) -> bool:
        recorded = self.step.recorded if self.step.is_replayed else None
        facts = recorded.facts if recorded else self.call.facts(None)
        scheme, host = urlsplit(url)[:2]
        is_same_server = facts.get("endpoint") == f"{scheme}://{host.rpartition('@')[2]}"
        return is_same_server and not self.is_local


class FetchCall(HttpCall):
    """A GET request for the reply to a model call that this run has made."""

    def __init__(
        self, request: HttpRequest, send: Send, headers: dict[str, str] | None, stored: StoredReply
    ) -> None:
        super().__init__(request, NOT_JSON, send, headers)
        self.stored = stored
        self.is_streamed = _asks_for_stream(request)
        self.reply_facts: Facts = {}
        """The facts for the model step, once the response has brought the finished reply."""

    def facts(self, output: Any) -> Facts:
        facts = super().facts(output)
        self._read(output)
        if self.reply_facts:
            facts["reply_to"] = self.stored.id
            if self.is_streamed:
                facts["whole"] = True
        return facts

    def has_failed(self, output: Any) -> bool:
        self._read(output)
        return "model_error" in self.reply_facts or super().has_failed(output)

    def _read(self, output: Any) -> None:
        if output and output[0].status == 200 and not self.reply_facts:
            text = _text_of(output)
            if self.stored.provider.document_in(text)[1]:
                self.reply_facts = reply_facts(self.stored.provider.reply(text))

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        if type(as_dict(result).get("status")) is int:
            return super().from_override(result, recorded)
        return self.render_reply(result)

    def render_reply(self, reply: Tree) -> list[Any]:
        return render_fetched(self._request, self.stored, reply)


class FollowedStream:
    """Passes a response on to the agent, and keeps its chunks."""

    def __init__(
        self, stream: StepStream | ToolCallStream, step: StepState, stored: StoredReply
    ) -> None:
        self._stream = stream
        self.stored = stored
        self.is_streaming = stream.is_streaming
        self.chunks: list[Any] = []
        self._step = step

    @property
    def replayed(self) -> StepState | None:
        return self._stream.replayed

    @property
    def is_over(self) -> bool:
        return self._stream.is_over

    @property
    def is_local(self) -> bool:
        is_rewritten = isinstance(self._stream, ToolCallStream) and self._stream.is_rewritten
        return is_rewritten or _is_given(self._step)

    async def next(self) -> Outcome:
        outcome = await self._stream.next()
        if outcome.error is None and not isinstance(outcome, End):
            self.chunks.append(outcome.value)
        return outcome

    async def close(self) -> None:
        await self._stream.close()

    def abandon(self) -> None:
        self._stream.abandon()


class StoredReplies(StepObserver):
    """The stored responses of one run. A response is parsed only when an id is looked up."""

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._unread: list[FollowedStream] = []
        self._by_id: dict[str, StoredReply] = {}
        self._local: list[StoredReply] = []

    def follow(
        self, stream: StepStream | ToolCallStream, step: StepState, stored: StoredReply
    ) -> FollowedStream:
        if _is_given(step):
            # A later fork's copy of this step has another origin, and has to be recognised too.
            step.notes.facts["given"] = True
        followed = FollowedStream(stream, step, stored)
        with self._run.control.lock:
            self._unread.append(followed)
        return followed

    def find(self, response_id: str) -> StoredReply | None:
        with self._run.control.lock:
            unread, self._unread = self._unread, []
            for followed in unread:
                if not followed.is_over:
                    self._unread.append(followed)
                self._read(followed)
            return self._by_id.get(response_id)

    def _read(self, followed: FollowedStream) -> None:
        if not followed.chunks or followed.chunks[0].status != 200:
            return
        stored = followed.stored
        document, is_finished = stored.provider.document_in(_text_of(followed.chunks))
        if response_id := as_str(document.get("id")):
            stored.id = stored.id or response_id
            self._by_id[response_id] = stored
        if is_finished and not stored.is_local:
            stored.document = document
            stored.is_local = followed.is_local
            if stored.is_local:
                self._local.append(stored)

    def sending_history(self, provider: StatefulProvider, send: Send) -> Send:
        """Returns a `send` that first replaces the ids that the request's server does not know."""

        def send_with_history(request: HttpRequest) -> Any:
            original = as_dict(wire.as_json(request.body))
            document = self._with_history(provider, original, request.url)
            if document is original:
                return send(request)
            body = serialise(document)
            if has_placeholder(body):
                self._run.control.fail(_holds_placeholder(provider))
            return send(request._replace(body=body))

        return send_with_history

    def _with_history(self, provider: StatefulProvider, request: Object, url: str) -> Object:
        replaced = set()
        while stored := self.find(provider.previous_id(request)):
            if stored.is_stored_at(url) or stored.document is None or stored in replaced:
                break
            replaced.add(stored)
            request = provider.with_previous_turn(request, stored.call.document, stored.document)
        for stored in self._local:
            request = provider.with_referenced_items(request, stored.document or {})
        return request

    def result_fields(self, step: StepState) -> dict[str, Any]:
        call = step.call
        if isinstance(call, FetchCall) and call.reply_facts:
            self._complete(call.stored.step, call.reply_facts)
        return {}

    def _complete(self, model_step: StepState, facts: Facts) -> None:
        # A fork cannot write to the steps that it shares with its parent.
        is_own = model_step.is_new or self._run.mode.is_live
        record = model_step.record
        if is_own and model_step.is_over and "background" in record.facts:
            status = "error" if "model_error" in facts else record.status
            revise_record(self._run, model_step, facts=record.facts | facts, status=status)


def stored_replies_of(run: RunContext) -> StoredReplies:
    with run.control.lock:
        if run not in _runs:
            _runs[run] = StoredReplies(run)
            run.extensions.add_observer(_runs[run])
        return _runs[run]


def fetched_reply(run: RunContext, request: HttpRequest) -> StoredReply | None:
    """Returns the model call of this run whose reply the GET request fetches, if any."""
    replies = _runs.get(run)
    if replies is None or not has_capture_version(1, run):
        return None
    response_id = providers.fetched_id(urlsplit(request.url).path)
    stored = replies.find(response_id) if response_id else None
    return (
        stored if stored and (stored.is_local or stored.call.document.get("background")) else None
    )


def render_fetched(request: HttpRequest, stored: StoredReply, reply: Tree) -> list[Any]:
    """Returns the chunks with which the provider would answer this GET request."""
    url = urlsplit(request.url)
    asked = {**stored.call.document, "stream": _asks_for_stream(request)}
    content_type, text = stored.provider.render(url.path, url.query, asked, reply)
    return synthetic_response(200, content_type, text.encode())


def _asks_for_stream(request: HttpRequest) -> bool:
    return parse_qs(urlsplit(request.url).query.lower()).get("stream") == ["true"]


def _text_of(response: list[Any]) -> str:
    return b"".join(wire.decoded_chunks(response) or ()).decode(errors="replace")


def _is_given(step: StepState) -> bool:
    """Whether the step's result was given by a fork, which may be an ancestor of this run."""
    if step.decision.result is not None:
        return True
    recorded = step.recorded if step.is_replayed else None
    return recorded is not None and (recorded.origin == "override" or "given" in recorded.facts)


def _holds_placeholder(provider: StatefulProvider) -> Error:
    return Error(
        f"A call of {provider.name} continues a response that its server does not have, and the "
        "recorded conversation holds a secret that was not stored.",
        "Fork at an earlier step, so that the model gives that reply again.",
    )
