"""An HTTP request as a step, whichever library sends it."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import parse_qs, urlsplit

import msgspec

from runback import providers
from runback.capture import details
from runback.capture.functions.answers import WatchedFlow
from runback.capture.functions.conversation import Question, conversations_of
from runback.capture.http import wire
from runback.capture.http.documents import Document, Documents
from runback.capture.http.wire import Head, Headers
from runback.core.codec import Tree, parse, serialise
from runback.core.credentials import scrub_url
from runback.core.errors import Error
from runback.core.outcome import Outcome
from runback.core.redaction import has_marker
from runback.core.replay.changes import ModelEdit
from runback.core.values.path_mapping import PathMapping
from runback.providers import editing
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.stream_base import End
from runback.runtime.pipeline.streams import StepStream, open_stream
from runback.runtime.state.call import Call
from runback.runtime.state.process_runs import notice_call_outside_runs
from runback.runtime.state.run import RunLocal
from runback.runtime.state.task import TaskContext, current_task

_PORTABLE_HEADERS = (
    *("accept", "accept-encoding", "content-type", "content-length", "user-agent"),
    *("anthropic-version", *details.ALWAYS_KEPT),
)
_EDITABLE = frozenset(("model", "endpoint", "instructions", "set *"))
_documents: RunLocal[Documents] = RunLocal()


class Request(NamedTuple):
    method: str
    url: str
    headers: Headers
    body: bytes

    @property
    def user_agent(self) -> str:
        return wire.header(self.headers, "user-agent")


Send = Callable[[Request], Any]
"""Gives an iterator, sync or async, over the parts of the response: a `Head`, then chunks."""


def scope_for(method: str, url: str, user_agent: str) -> TaskContext | None:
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


def open_flow(
    task: TaskContext,
    request: Request,
    send: Send,
    io: Concurrency,
    *,
    is_streaming: bool,
    can_read_ahead: bool = False,
    is_proxied: bool = False,
) -> Response:
    """The parts of the response, live or served. The head of a served one says `is_decoded`. A
    client that can read ahead does so unless the flow `is_streaming`, which saves commits."""
    rule = task.run.settings.http_rule(request.url, request.method, request.user_agent)
    if rule.ignore:
        return Dropped(request)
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
        question = Question(conversations, step, call.dialect, call.document)
        is_streamed = not call.is_of_one_piece
        return WatchedFlow(flow, question, io, call.saying, is_streamed=is_streamed)
    return flow


class Dropped:
    """Answers in a replay for a request that is no step."""

    replayed = None
    is_streaming = False

    def __init__(self, request: Request) -> None:
        self._parts = _response(404 if request.method == "GET" else 200, "application/json", b"{}")
        self.is_over = False

    async def next(self) -> Outcome:
        self.is_over = not self._parts
        return End() if self.is_over else Outcome(self._parts.pop(0))

    async def close(self) -> None:
        self.is_over = True


Response: TypeAlias = StepStream | WatchedFlow | Dropped


def _call_for(
    request: Request, document: Document, send: Send, headers: dict[str, str]
) -> HttpCall:
    path = urlsplit(request.url).path
    dialect = providers.detect(path, document.tree) if request.method == "POST" else None
    return (
        ModelCall(request, document, send, dialect, headers)
        if dialect
        else HttpCall(request, document, send, headers)
    )


class HttpCall(Call):
    kind = "http"
    joins_tool = True
    is_of_one_piece = False
    """Whether a part of its answer is of no use without the rest."""
    _scrub = staticmethod(wire.stored_url)

    def __init__(
        self, request: Request, document: Document, send: Send, headers: dict[str, str] | None
    ) -> None:
        """`headers` are those that are compared, as they are stored."""
        self._request, self.document, self._send = request, document.tree, send
        self._url = urlsplit(self._scrub(request.url))
        method = request.method
        self.name = f"{method} {self._url.hostname}"
        self.effect = method not in ("GET", "HEAD") and not (
            method == "POST" and providers.only_reads(self._url.path, document.tree)
        )
        self.input = self._address()
        if headers:
            self.input["headers"] = headers
        if document.tree is not None:
            self.input["body"] = document.stored
        elif request.body:
            content_type = wire.header(request.headers, "content-type")
            self.input["body"] = wire.stored_request_body(request.body, content_type)

    def _address(self) -> dict[str, Any]:
        url = self._url._replace(query="", fragment="").geturl()
        fields = parse_qs(self._url.query, keep_blank_values=True, errors="backslashreplace")
        query = {name: values if values[1:] else values[0] for name, values in fields.items()}
        return {"method": self._request.method, "url": url, **({"query": query} if query else {})}

    def invoke(self) -> Any:
        request, task = self._request, current_task()
        texts = (request.url, *(value for _, value in request.headers))
        if task and task.run.replayer and any(map(has_marker, texts)):
            task.run.control.fail(
                Error(
                    f"A request to {self._url.hostname} needs a credential that was not stored.",
                    "Fork at, or roll back to, an earlier step, where the agent obtains it anew.",
                )
            )
        return self._send(request)

    def snapshot_chunk(self, part: Any) -> Any:
        if isinstance(part, Head):
            return msgspec.structs.replace(part, headers=wire.scrub_headers(part.headers))
        return bytes(part)

    def serialize_chunk(self, part: Any) -> Any:
        return {"status": part.status} if isinstance(part, Head) else wire.as_text(part)

    def facts(self, output: Any) -> dict[str, Any]:
        return {"http_status": output[0].status} if output else {}

    def has_failed(self, output: Any) -> bool:
        return bool(output and output[0].status >= 400)

    def serialize(self, output: Any) -> Any:
        return wire.stored_response(output) if output else None

    def deserialize(self, data: bytes) -> Any:
        return None if data == b"null" else wire.revived_response(data)

    def deserialize_relocated(self, moved: PathMapping, data: bytes) -> Any:
        parts = self.deserialize(data)
        if not parts or not parts[0].is_decoded:
            return parts
        head, *chunks = parts
        if (relocated := list(map(moved.to_copy, chunks))) == chunks:
            return parts
        return self.with_corrected_length([head, *relocated])

    def with_corrected_length(self, output: Any) -> Any:
        head, *chunks = output
        if not chunks:
            return output
        size = str(sum(map(len, chunks)))
        if wire.header(head.headers, "content-encoding"):
            headers = [pair for pair in head.headers if pair[0].lower() != "content-length"]
        else:
            headers = [(n, size if n.lower() == "content-length" else v) for n, v in head.headers]
        return [msgspec.structs.replace(head, headers=headers), *chunks]

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        """A response in the shape in which `show` prints it, or else just its body."""
        status, body = 200, result
        if _is_response(result):
            status, body = result["status"], result["body"]
        if not isinstance(body, str):
            return _response(status, "application/json", serialise(body))
        return _response(status, "text/plain; charset=utf-8", body.encode())


class ModelCall(HttpCall):
    kind = "model"
    joins_tool = False
    _scrub = staticmethod(scrub_url)

    def __init__(
        self,
        request: Request,
        document: Document,
        send: Send,
        dialect: providers.Provider,
        headers: dict[str, str] | None = None,
    ):
        super().__init__(request, document, send, headers)
        self.dialect = dialect
        self.name = dialect.name
        asked = document.tree
        self.effect = dialect.can_write(asked)
        self.is_of_one_piece = not dialect.is_streamed(self._url.path, asked)
        is_bare = "prompt" in asked and not {"messages", "input"} & asked.keys()
        self.editable = _EDITABLE - {"instructions"} if is_bare else _EDITABLE

    def _address(self) -> dict[str, Any]:
        # Where the model is served is a condition of the run, not part of what it was asked.
        return {"path": self._url._replace(scheme="", netloc="").geturl()}

    def with_model_edit(self, edit: ModelEdit) -> Call:
        url, dialect, request = urlsplit(self._request.url), self.dialect, self._request
        path, document = url.path, self.document
        if edit.model:
            path, document = dialect.with_model(path, document, edit.model)
        for key, value in edit.settings.items():
            document = editing.with_setting(dialect.name, document, key, parse(value))
        if edit.instructions is not None:
            document = editing.with_instructions(dialect.name, document, edit.instructions)
        request = request._replace(url=url._replace(path=path).geturl(), body=serialise(document))
        moved = _elsewhere(request, edit.endpoint) if edit.endpoint else request
        headers = self.input.get("headers")
        return ModelCall(moved, Documents().read(moved.body), self._send, dialect, headers)

    @cached_property
    def _asked(self) -> dict[str, Any]:
        endpoint = f"{self._url.scheme}://{self._url.netloc.rpartition('@')[2]}"
        return {"model": self.dialect.model(self._url.path, self.document), "endpoint": endpoint}

    def facts(self, output: Any) -> dict[str, Any]:
        if not output:
            return self._asked
        body = b"".join(wire.plain_chunks(output) or ())
        reply = self.dialect.reply(body.decode(errors="replace"))
        usage = {k: v for k, v in msgspec.structs.asdict(reply.usage).items() if v is not None}
        facts = {**self._asked, **super().facts(output), "answered_by": reply.model, "usage": usage}
        if reply.is_whole and not self.is_of_one_piece:
            # SDKs stop reading at the last event, which would look like an interrupted answer.
            facts["whole"] = True
        return facts

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        if _is_response(result):
            if result["status"] >= 400:
                return super().from_override(result, recorded)
            result = result["body"]
        return self.saying(result)

    def saying(self, answer: Tree) -> list[Any]:
        """The parts of the response with which the provider would give this answer."""
        url = self._url
        content_type, text = self.dialect.render(url.path, url.query, self.document, answer)
        return _response(200, content_type, text.encode())


def _elsewhere(request: Request, endpoint: str) -> Request:
    """The agent's credentials stay with the host that they were meant for."""
    url = editing.at_endpoint(request.url, endpoint)
    key = os.environ.get("RUNBACK_MODEL_API_KEY")
    is_same_host = urlsplit(url)[:2] == urlsplit(request.url)[:2]
    if is_same_host and not key:
        return request._replace(url=url)
    headers = [(n, v) for n, v in request.headers if n.lower() in _PORTABLE_HEADERS]
    if key:
        own = (
            name for name in ("x-api-key", "x-goog-api-key") if wire.header(request.headers, name)
        )
        name = next(own, None)
        headers.append((name, key) if name else ("authorization", f"Bearer {key}"))
    return request._replace(url=url, headers=headers)


def _is_response(result: Tree) -> bool:
    return isinstance(result, dict) and type(result.get("status")) is int and "body" in result


def _response(status: int, content_type: str, body: bytes) -> list[Any]:
    headers = [("content-type", content_type), ("content-length", str(len(body)))]
    return [Head(status, headers, is_decoded=True), body]
