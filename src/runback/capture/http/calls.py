"""The calls for HTTP requests: `ModelCall` for a request to a model, and `HttpCall` for any other.

The output of both is a list of chunks: a `Head`, followed by the bytes of the body.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any
from urllib.parse import parse_qs, urlsplit

import msgspec

from runback import providers
from runback.capture import details
from runback.capture.http import faults, wire
from runback.capture.http.aws_frames import FrameWriter
from runback.capture.http.documents import BodyParser, ParsedBody
from runback.capture.http.wire import Head, HttpRequest
from runback.core.codec import Tree, parse, serialise
from runback.core.credentials import scrub_url
from runback.core.errors import Error
from runback.core.log.facts import Facts
from runback.core.log.vocabulary import StepKind
from runback.core.redaction import has_marker
from runback.core.replay.changes import ModelEdit
from runback.core.replay.faults.kinds import DAMAGED_ANSWERS, Failure, FaultKind
from runback.core.values.path_mapping import PathMapping
from runback.providers import editing
from runback.providers.conversation import Reply, Usage
from runback.providers.streams import AWS_EVENT_STREAM
from runback.runtime.state.call import Call
from runback.runtime.state.run import RunLocal
from runback.runtime.state.task import current_task

Send = Callable[[HttpRequest], Any]
"""Sends a request. Returns an iterator, sync or async, over the chunks of the response."""

_PORTABLE_HEADERS = (
    *("accept", "accept-encoding", "content-type", "content-length", "user-agent"),
    *("anthropic-version", *details.ALWAYS_KEPT),
)
"""The headers that hold no credential, and so may follow a request to another host."""
_KEY_HEADERS = ("x-api-key", "x-goog-api-key")
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS", "TRACE", "QUERY", "PROPFIND", "REPORT", "SEARCH")
"""The methods that HTTP and WebDAV define as changing nothing."""
_CALLER_IDENTITY = b"Action=GetCallerIdentity&"
"""The start of the form with which AWS's SDKs ask whose credentials they have."""
_SEND_ELSEWHERE = (307, 308)
"""These statuses say that the request was not carried out, and has to go to another address."""
_IDEMPOTENCY_HEADERS = frozenset(("idempotency-key", "x-idempotency-key", "paypal-request-id"))
_EDITABLE = frozenset(("model", "endpoint", "instructions", "set *"))

NO_TOKEN_REASON: RunLocal[str] = RunLocal()
"""Why a rerun's agent was given a placeholder, and not a fresh token."""


class HttpCall(Call):
    kind: StepKind = "http"
    joins_tool = True
    drawn_key = ""
    """The idempotency key that the client put in a header, if any."""
    stored_key = ""
    """That key after redaction."""
    client_errors: faults.ClientErrors | None = None
    _scrub_url = staticmethod(wire.stored_url)
    _read_frames: Callable[[bytes], bytes] | None = None

    def __init__(
        self, request: HttpRequest, body: ParsedBody, send: Send, headers: dict[str, str] | None
    ) -> None:
        """`headers` are the request's headers that a replay compares, in their stored form."""
        self._request = request
        self._send = send
        self._url = urlsplit(self._scrub_url(request.url))
        self.document = body.tree
        self.name = f"{request.method} {self._url.hostname}"
        if request.method == "POST":
            is_read = providers.only_reads(self._url.path, body.tree)
            self.effect = not is_read and not request.body.startswith(_CALLER_IDENTITY)
        else:
            self.effect = request.method not in _SAFE_METHODS
        for name, value in request.headers:
            if name.lower() in _IDEMPOTENCY_HEADERS:
                self.drawn_key = value

        self.input = self._address()
        if headers:
            self.input["headers"] = headers
        if body.tree is not None:
            self.input["body"] = body.stored
        elif request.body:
            content_type = wire.header(request.headers, "content-type")
            self.input["body"] = wire.stored_request_body(request.body, content_type)

    def _address(self) -> dict[str, Any]:
        url = self._url._replace(query="", fragment="").geturl()
        address: dict[str, Any] = {"method": self._request.method, "url": url}
        fields = parse_qs(self._url.query, keep_blank_values=True, errors="backslashreplace")
        if fields:
            address["query"] = wire.without_single_lists(fields)
        return address

    def set_effect(self, effect: bool) -> None:
        """Applies a rule of the settings, which also holds inside a tool."""
        self.effect = effect
        self.joins_tool = False

    def use_key(self, key: str) -> None:
        """Sends the request under this idempotency key, in place of the client's."""
        headers = [
            (name, key if name.lower() in _IDEMPOTENCY_HEADERS else value)
            for name, value in self._request.headers
        ]
        self._request = self._request._replace(headers=headers)

    def invoke(self) -> Any:
        task = current_task()
        if task and task.run.replayer and holds_placeholder(self._request):
            problem = f"A request to {self._url.hostname} needs a credential that was not stored."
            hint = NO_TOKEN_REASON.get(task.run) or (
                "Fork at an earlier step, or roll back to one, so that the agent fetches the "
                "credential again."
            )
            task.run.control.fail(Error(problem, hint))
        return self._send(self._request)

    def error_for(self, failure: Failure) -> BaseException:
        return self.client_errors(failure) if self.client_errors else super().error_for(failure)

    def invoke_with_fault(self, kind: FaultKind, recorded: Callable[[], Any]) -> Any:
        if kind in faults.STATUSES:
            return faults.error_response(kind)
        if kind in DAMAGED_ANSWERS:
            return faults.damaged_response(kind, recorded(), self.error_for)
        return super().invoke_with_fault(kind, recorded)

    def invoke_as_success(self) -> Any:
        return synthetic_response(200, "application/json", b"{}")

    def snapshot_chunk(self, chunk: Any) -> Any:
        if isinstance(chunk, Head):
            return msgspec.structs.replace(chunk, headers=wire.scrub_headers(chunk.headers))
        return bytes(chunk)

    def serialize_chunk(self, chunk: Any) -> Any:
        if isinstance(chunk, Head):
            self._read_frames = wire.chunk_decoder(chunk) if wire.has_aws_frames(chunk) else None
            return {"status": chunk.status}
        return wire.as_text(self._read_frames(chunk) if self._read_frames else chunk)

    def facts(self, output: Any) -> Facts:
        facts: Facts = {"request_key": self.stored_key} if self.stored_key else {}
        if output:
            facts["http_status"] = output[0].status
            if self.effect and output[0].status in _SEND_ELSEWHERE:
                facts["no_effect"] = True
        return facts

    def has_failed(self, output: Any) -> bool:
        return bool(output and output[0].status >= 400)

    def serialize(self, output: Any) -> Any:
        return wire.stored_response(output) if output else None

    def deserialize(self, data: bytes) -> Any:
        if data == b"null":
            return None
        output = wire.loaded_response(data)
        # Frames that are built again have no padding.
        is_rebuilt = output[0].is_decoded and wire.has_aws_frames(output[0])
        return self.with_corrected_length(output) if is_rebuilt else output

    def deserialize_relocated(self, mapping: PathMapping, data: bytes) -> Any:
        output = self.deserialize(data)
        if not output or not output[0].is_decoded:
            return output
        head, *chunks = output
        if wire.has_aws_frames(head):
            # A frame has checksums, so its paths are changed before it is built.
            return self.deserialize(mapping.to_copy(data))
        relocated = [mapping.to_copy(chunk) for chunk in chunks]
        if relocated == chunks:
            return output
        return self.with_corrected_length([head, *relocated])

    def with_corrected_length(self, output: Any) -> Any:
        head, *chunks = output
        if not chunks:
            return output
        # The length of a body that is going to be compressed again is not known yet.
        is_length_known = not wire.header(head.headers, "content-encoding")
        headers = []
        for name, value in head.headers:
            if name.lower() != "content-length":
                headers.append((name, value))
            elif is_length_known:
                headers.append((name, str(sum(map(len, chunks)))))
        return [msgspec.structs.replace(head, headers=headers), *chunks]

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        """Accepts a response in the shape that `runback show` prints, or just its body."""
        status, body = 200, result
        if _is_whole_response(result):
            status, body = result["status"], result["body"]
        if isinstance(body, str):
            return synthetic_response(status, "text/plain; charset=utf-8", body.encode())
        return synthetic_response(status, "application/json", serialise(body))


class ModelCall(HttpCall):
    kind = "model"
    joins_tool = False
    _scrub_url = staticmethod(scrub_url)
    _read: tuple[list[Any], Reply] | None = None

    def __init__(
        self,
        request: HttpRequest,
        body: ParsedBody,
        send: Send,
        provider: providers.Provider,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(request, body, send, headers)
        document = body.tree
        self.provider = provider
        self.name = provider.name
        self.effect = provider.can_write(document)
        self.is_streamed = provider.is_streamed(self._url.path, document)
        """Whether the model sends events. If not, no chunk is of use without the rest."""
        self.editable = _EDITABLE
        if not provider.takes_instructions(document):
            self.editable -= {"instructions"}

    def _address(self) -> dict[str, Any]:
        # The host is left out, so that a replay still matches after the model has moved.
        return {"path": self._url._replace(scheme="", netloc="").geturl()}

    def with_model_edit(self, edit: ModelEdit) -> Call:
        provider = self.provider
        url = urlsplit(self._request.url)
        path = url.path
        document = self.document
        if edit.model:
            path, document = provider.with_model(path, document, edit.model)
        for key, value in edit.settings.items():
            document = editing.with_setting(provider.name, document, key, parse(value))
        if edit.instructions is not None:
            document = editing.with_instructions(provider.name, document, edit.instructions)
        new_url = url._replace(path=path).geturl()
        request = self._request._replace(url=new_url, body=serialise(document))
        if edit.endpoint:
            request = _sent_to(edit.endpoint, request)
        body = BodyParser().read(request.body)
        return ModelCall(request, body, self._send, provider, self.input.get("headers"))

    @cached_property
    def _request_facts(self) -> Facts:
        endpoint = f"{self._url.scheme}://{self._url.netloc.rpartition('@')[2]}"
        return {"model": self.provider.model(self._url.path, self.document), "endpoint": endpoint}

    def facts(self, output: Any) -> Facts:
        if not output:
            return self._request_facts | super().facts(output)
        reply = self._reply_in(output)
        usage = _with_counts_in_headers(reply.usage, output[0])
        reply = msgspec.structs.replace(reply, usage=usage)
        facts = self._request_facts | super().facts(output) | reply_facts(reply)
        if output[0].status >= 400:
            facts.pop("model_error", None)
        elif reply.pending_id and self.document.get("background"):
            facts["background"] = reply.pending_id
            facts["usage"] = {"absent": "the agent has not fetched the finished reply"}
        if (reply.is_whole or "model_error" in facts) and self.is_streamed:
            # SDKs stop reading at the last event, which would look like an interrupted response.
            facts["whole"] = True
        return facts

    def has_failed(self, output: Any) -> bool:
        """A provider that has begun a stream with the status 200 reports an error in the body."""
        return bool(output) and (super().has_failed(output) or bool(self._reply_in(output).error))

    def _reply_in(self, output: list[Any]) -> Reply:
        """Reads the response once, although both the step's status and its facts need it."""
        if self._read is None or self._read[0] != output:
            body = b"".join(wire.decoded_chunks(output) or ())
            self._read = list(output), self.provider.reply(body.decode(errors="replace"))
        return self._read[1]

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        if _is_whole_response(result):
            if result["status"] >= 400:
                return super().from_override(result, recorded)
            result = result["body"]
        return self.render_reply(result)

    def invoke_with_fault(self, kind: FaultKind, recorded: Callable[[], Any]) -> Any:
        if kind == "empty":
            return self.render_reply({"text": "", "tool_calls": []})
        if kind == "cut_off" and not self.is_streamed:
            message = self._reply_in(recorded()).message
            if message and message.text and not message.tool_calls:
                _, body = self.render_reply({"text": message.text[: len(message.text) // 2]})
                return synthetic_response(200, "application/json", faults.at_token_limit(body))
        return super().invoke_with_fault(kind, recorded)

    def render_reply(self, reply: Tree) -> list[Any]:
        """Returns the chunks of the response in which the provider would send this reply."""
        url = self._url
        content_type, text = self.provider.render(url.path, url.query, self.document, reply)
        body = text.encode()
        if content_type == AWS_EVENT_STREAM:
            body = FrameWriter()(body)
        return synthetic_response(200, content_type, body)


def reply_facts(reply: Reply) -> Facts:
    counts = msgspec.structs.asdict(reply.usage)
    usage = {name: count for name, count in counts.items() if count is not None}
    facts: Facts = {"answered_by": reply.model, "usage": usage}
    if reply.error:
        facts["model_error"] = reply.error
    return facts


def synthetic_response(status: int, content_type: str, body: bytes) -> list[Any]:
    """Returns the chunks of a response that no server sent."""
    headers = [("content-type", content_type), ("content-length", str(len(body)))]
    return [Head(status, headers, is_decoded=True), body]


def _with_counts_in_headers(usage: Usage, head: Head) -> Usage:
    """Some of the models on Bedrock report no tokens in the body, but Bedrock counts them."""
    if usage.absent is None:
        return usage
    sides = ("input", "output")
    counts = [wire.header(head.headers, f"x-amzn-bedrock-{side}-token-count") for side in sides]
    if not all(count.isdecimal() and len(count) < 10 for count in counts):
        return usage
    return Usage(int(counts[0]), int(counts[1]))


def holds_placeholder(request: HttpRequest) -> bool:
    return has_marker(request.url) or any(has_marker(value) for _, value in request.headers)


def _is_whole_response(result: Tree) -> bool:
    return isinstance(result, dict) and type(result.get("status")) is int and "body" in result


def _sent_to(endpoint: str, request: HttpRequest) -> HttpRequest:
    """Redirects a request. The agent's credentials never go to a host they were not meant for."""
    url = editing.at_endpoint(request.url, endpoint)
    key = os.environ.get("RUNBACK_MODEL_API_KEY")
    is_same_host = urlsplit(url)[:2] == urlsplit(request.url)[:2]
    if is_same_host and not key:
        return request._replace(url=url)
    headers = [pair for pair in request.headers if pair[0].lower() in _PORTABLE_HEADERS]
    if key:
        headers.append(_key_header(request, key))
    return request._replace(url=url, headers=headers)


def _key_header(request: HttpRequest, key: str) -> tuple[str, str]:
    """Puts the key in the header in which the request had its own."""
    for name in _KEY_HEADERS:
        if wire.header(request.headers, name):
            return name, key
    return "authorization", f"Bearer {key}"
