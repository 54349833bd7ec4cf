"""Requests and responses, and their stored form, which is readable and holds no credentials."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import msgspec

from runback.capture.http import encodings
from runback.capture.http.aws_frames import FrameReader, FrameWriter
from runback.core.codec import TAG, Encoded, decode, parse
from runback.core.codec.encode import MAX_DEPTH
from runback.core.credentials import REDACTED, is_secret, scrub_text, scrub_url
from runback.core.values.nodes import nests_deeper_than
from runback.providers.streams import AWS_EVENT_STREAM

Headers: TypeAlias = Sequence[tuple[str, str]]

_TAG = TAG.encode()
_BOUNDARY = re.compile(r'multipart/.*?boundary="?([^";]+)', re.IGNORECASE)
_COOKIE = re.compile(r"^([^=;]*=)?[^;]*")
_split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class HttpRequest(NamedTuple):
    method: str
    url: str
    headers: Headers
    body: bytes

    @property
    def user_agent(self) -> str:
        return header(self.headers, "user-agent")


class Head(msgspec.Struct, frozen=True):
    """The first chunk of a response. The other chunks are the bytes of its body."""

    status: int
    headers: Headers
    reason: str = ""
    version: str = "HTTP/1.1"
    is_decoded: bool = False
    """Whether the content encoding has been undone in the chunks that follow."""


def header(headers: Headers, name: str) -> str:
    """Returns all values of a header, joined, or "" if there is none. `name` is in lower case."""
    values = []
    for key, value in headers:
        if key.lower() == name:
            values.append(value)
    return ", ".join(values)


def stored_url(url: str) -> str:
    return scrub_url(url, os.environ.values())


def scrub_headers(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(name, _scrub_header(name, value)) for name, value in headers]


def _scrub_header(name: str, value: str) -> str:
    if name.lower().startswith("set-cookie"):
        return _COOKIE.sub(rf"\1{REDACTED}", value, count=1)
    if name.lower() in ("location", "content-location"):
        return stored_url(value)
    return REDACTED if is_secret(name) else scrub_text(value)


def as_json(body: bytes) -> Any:
    """Returns the JSON object or array in a body, or None."""
    if not body[:64].lstrip().startswith((b"{", b"[")):
        return None
    try:
        return parse(body)
    except (ValueError, RecursionError):
        return None


def as_text(body: bytes) -> str | bytes:
    """Returns the body as text if it is UTF-8, and otherwise unchanged."""
    try:
        return body.decode()
    except UnicodeDecodeError:
        return body


def without_single_lists(fields: dict[str, list[str]]) -> dict[str, Any]:
    """Keeps a list only for a header or parameter that has several values."""
    return {name: values if len(values) > 1 else values[0] for name, values in fields.items()}


def stored_request_body(body: bytes, content_type: str) -> Any:
    """Returns the stored form of a request's body that is not JSON."""
    if boundary := _BOUNDARY.match(content_type):
        # Clients draw the boundary at random.
        body = body.replace(b"--" + boundary[1].encode(), b"--boundary")
    elif content_type.lower().startswith("application/x-www-form-urlencoded"):
        return stored_url("?" + body.decode("latin-1"))[1:]
    return as_text(body)


def has_aws_frames(head: Head) -> bool:
    return header(head.headers, "content-type").startswith(AWS_EVENT_STREAM)


def chunk_decoder(head: Head) -> Callable[[bytes], bytes]:
    """Returns a function that makes the chunks of a body readable, when it gets them in order."""
    decode_content = encodings.Decoder(_content_encoding(head))
    if not has_aws_frames(head):
        return decode_content
    read_frames = FrameReader()
    return lambda chunk: read_frames(decode_content(chunk))


def decoded_chunks(response: Sequence[Any]) -> list[bytes] | None:
    """Returns the body's chunks in readable form, or None if they cannot be decoded."""
    return _decoded(response)[0]


def _decoded(response: Sequence[Any]) -> tuple[list[bytes] | None, bool]:
    """Also returns whether the chunks were converted from AWS's frames."""
    head, *chunks = response
    decoded = encodings.decoded(_content_encoding(head), chunks)
    if not decoded or not has_aws_frames(head):
        return decoded, False
    read_frames = FrameReader()
    events = list(filter(None, map(read_frames, decoded)))
    return events, bool(read_frames.has_frames)


def _content_encoding(head: Head) -> str:
    return "" if head.is_decoded else header(head.headers, "content-encoding")


def stored_response(response: Sequence[Any]) -> dict[str, Any]:
    """Returns the stored form of a response, which is given as its head and its chunks."""
    head = response[0]
    decoded, had_frames = _decoded(response)
    chunks = response[1:] if decoded is None else decoded
    headers: dict[str, list[str]] = {}
    for name, value in head.headers:
        headers.setdefault(name, []).append(value)
    stored = {
        "status": head.status,
        "headers": without_single_lists(headers),
        **_stored_body(b"".join(chunks)),
        "line": f"{head.version} {head.reason}",
    }
    if len(chunks) > 1:
        stored["chunks"] = [len(chunk) for chunk in chunks]
    if decoded is None:
        stored["undecoded"] = True
    if had_frames:
        stored["aws_frames"] = True
    return stored


def _stored_body(body: bytes) -> dict[str, Any]:
    """Stores JSON as JSON, so that it can be compared by field, but byte for byte as it came."""
    stripped = body.rstrip(b" \t\r\n")
    if not _can_be_stored_as_json(stripped):
        return {"body": as_text(body)}
    stored: dict[str, Any] = {"body": Encoded(stripped)}
    if stripped != body:
        stored["tail"] = body[len(stripped) :].decode()
    return stored


def _can_be_stored_as_json(body: bytes) -> bool:
    if body[:1] not in (b"{", b"[") or _TAG in body:
        return False
    document = as_json(body)
    # A deeper document could not be walked within Python's stack.
    return document is not None and not nests_deeper_than(document, MAX_DEPTH)


def loaded_response(data: bytes) -> list[Any]:
    """Returns the head and the chunks of a response that `stored_response` has stored."""
    fields = _split_fields(data)
    # A JSON body is used as it is stored, without being parsed.
    body = bytes(fields.pop("body"))
    stored = {}
    for name, raw in fields.items():
        stored[name] = decode(bytes(raw))
    if body.startswith((b'"', b'{"' + _TAG)):
        text = decode(body)
        body = text.encode() if isinstance(text, str) else text
    body += stored.get("tail", "").encode()

    headers = []
    for name, values in stored["headers"].items():
        for value in values if isinstance(values, list) else [values]:
            headers.append((name, value))
    version, _, reason = stored["line"].partition(" ")
    response: list[Any] = [
        Head(stored["status"], headers, reason, version, is_decoded=not stored.get("undecoded"))
    ]

    # Redaction may have made the body longer or shorter than its chunks were.
    start = 0
    for end in accumulate(stored.get("chunks", [])[:-1]):
        if end < len(body):
            response.append(body[start:end])
            start = end
    if body:
        response.append(body[start:])
    if stored.get("aws_frames"):
        response[1:] = filter(None, map(FrameWriter(), response[1:]))
    return response
