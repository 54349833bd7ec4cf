"""An HTTP request as a step, whichever library sends it."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any
from urllib.parse import parse_qs, urlsplit

import msgspec

from runback import providers
from runback.capture import details
from runback.capture.http import wire
from runback.capture.http.documents import Document, Documents
from runback.capture.http.wire import Head, HttpRequest
from runback.core.codec import Tree, parse, serialise
from runback.core.credentials import scrub_url
from runback.core.errors import Error
from runback.core.log.facts import Facts
from runback.core.log.vocabulary import StepKind
from runback.core.redaction import has_marker
from runback.core.replay.changes import ModelEdit
from runback.core.values.path_mapping import PathMapping
from runback.providers import editing
from runback.runtime.state.call import Call
from runback.runtime.state.task import current_task

_PORTABLE_HEADERS = (
    *("accept", "accept-encoding", "content-type", "content-length", "user-agent"),
    *("anthropic-version", *details.ALWAYS_KEPT),
)
_EDITABLE = frozenset(("model", "endpoint", "instructions", "set *"))
Send = Callable[[HttpRequest], Any]
"""Gives an iterator, sync or async, over the parts of the response: a `Head`, then chunks."""


class HttpCall(Call):
    kind: StepKind = "http"
    joins_tool = True
    is_of_one_piece = False
    """Whether a part of its answer is of no use without the rest."""
    _scrub = staticmethod(wire.stored_url)

    def __init__(
        self, request: HttpRequest, document: Document, send: Send, headers: dict[str, str] | None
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

    def facts(self, output: Any) -> Facts:
        return {"http_status": output[0].status} if output else {}

    def has_failed(self, output: Any) -> bool:
        return bool(output and output[0].status >= 400)

    def serialize(self, output: Any) -> Any:
        return wire.stored_response(output) if output else None

    def deserialize(self, data: bytes) -> Any:
        return None if data == b"null" else wire.loaded_response(data)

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
            return made_response(status, "application/json", serialise(body))
        return made_response(status, "text/plain; charset=utf-8", body.encode())


class ModelCall(HttpCall):
    kind = "model"
    joins_tool = False
    _scrub = staticmethod(scrub_url)

    def __init__(
        self,
        request: HttpRequest,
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
    def _asked(self) -> Facts:
        endpoint = f"{self._url.scheme}://{self._url.netloc.rpartition('@')[2]}"
        return {"model": self.dialect.model(self._url.path, self.document), "endpoint": endpoint}

    def facts(self, output: Any) -> Facts:
        if not output:
            return self._asked
        body = b"".join(wire.plain_chunks(output) or ())
        reply = self.dialect.reply(body.decode(errors="replace"))
        usage = {k: v for k, v in msgspec.structs.asdict(reply.usage).items() if v is not None}
        facts: Facts = {
            **self._asked,
            **super().facts(output),
            "answered_by": reply.model,
            "usage": usage,
        }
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
        return made_response(200, content_type, text.encode())


def _elsewhere(request: HttpRequest, endpoint: str) -> HttpRequest:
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


def made_response(status: int, content_type: str, body: bytes) -> list[Any]:
    headers = [("content-type", content_type), ("content-length", str(len(body)))]
    return [Head(status, headers, is_decoded=True), body]
