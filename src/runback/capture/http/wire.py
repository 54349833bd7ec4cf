"""Requests and responses as they are stored: readable, and without credentials or noise."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import msgspec

from runback.capture.http import encodings
from runback.core.codec import TAG, Encoded, decode, parse
from runback.core.codec.encode import MAX_DEPTH
from runback.core.credentials import REDACTED, is_secret, scrub_text, scrub_url
from runback.core.values.nodes import nests_deeper_than

Headers: TypeAlias = Sequence[tuple[str, str]]

_TAG = TAG.encode()
_BOUNDARY = re.compile(r'multipart/.*?boundary="?([^";]+)', re.IGNORECASE)
_COOKIE = re.compile(r"^([^=;]*=)?[^;]*")
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class HttpRequest(NamedTuple):
    method: str
    url: str
    headers: Headers
    body: bytes

    @property
    def user_agent(self) -> str:
        return header(self.headers, "user-agent")


class Head(msgspec.Struct, frozen=True):
    """The first part of a response. The others are chunks of its body, as bytes."""

    status: int
    headers: Headers
    reason: str = ""
    version: str = "HTTP/1.1"
    is_decoded: bool = False
    """Whether the client library has undone the content encoding already."""


def header(headers: Headers, name: str) -> str:
    return ", ".join(value for key, value in headers if key.lower() == name)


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
    """The object or array in a body, or None."""
    if not body[:64].lstrip().startswith((b"{", b"[")):
        return None
    try:
        return parse(body)
    except (ValueError, RecursionError):
        return None


def as_text(body: bytes) -> str | bytes:
    try:
        return body.decode()
    except UnicodeDecodeError:
        return body


def stored_request_body(body: bytes, content_type: str) -> Any:
    """For one that is not JSON."""
    if found := _BOUNDARY.match(content_type):
        body = body.replace(b"--" + found[1].encode(), b"--boundary")
    elif content_type.lower().startswith("application/x-www-form-urlencoded"):
        return stored_url("?" + body.decode("latin-1"))[1:]
    return as_text(body)


def plain_chunks(parts: Sequence[Any]) -> list[bytes] | None:
    head, *chunks = parts
    encoding = "" if head.is_decoded else header(head.headers, "content-encoding")
    return encodings.decoded(encoding, chunks)


def stored_response(parts: Sequence[Any]) -> dict[str, Any]:
    head, plain = parts[0], plain_chunks(parts)
    chunks = parts[1:] if plain is None else plain
    body = b"".join(chunks)
    headers: dict[str, Any] = {}
    for name, value in head.headers:
        headers.setdefault(name, []).append(value)
    stored = {
        "status": head.status,
        "headers": {name: all if len(all) > 1 else all[0] for name, all in headers.items()},
        **_stored_body(body),
        "line": f"{head.version} {head.reason}",
    }
    if len(chunks) > 1:
        stored["chunks"] = [len(chunk) for chunk in chunks]
    if plain is None:
        stored["undecoded"] = True
    return stored


def _stored_body(body: bytes) -> dict[str, Any]:
    """JSON is kept as JSON, to be read and compared by field, but byte for byte as it came."""
    core = body.rstrip(b" \t\r\n")
    if core[:1] not in (b"{", b"[") or _TAG in core or not _is_shallow(as_json(core)):
        return {"body": as_text(body)}
    return {"body": Encoded(core), **({"tail": body[len(core) :].decode()} if core != body else {})}


def _is_shallow(document: Any) -> bool:
    """Whether the document is JSON that can be walked within Python's stack."""
    return document is not None and not nests_deeper_than(document, MAX_DEPTH)


def loaded_response(data: bytes) -> list[Any]:
    fields = _fields(data)
    body = bytes(fields.pop("body"))
    stored = {name: decode(bytes(raw)) for name, raw in fields.items()}
    if body.startswith((b'"', b'{"' + _TAG)):
        text = decode(body)
        body = text.encode() if isinstance(text, str) else text
    body += stored.get("tail", "").encode()
    headers = [
        (name, value)
        for name, values in stored["headers"].items()
        for value in (values if isinstance(values, list) else [values])
    ]
    version, _, reason = stored["line"].partition(" ")
    # Redaction may have made the body longer or shorter than its chunks were.
    cuts = (cut for cut in accumulate(stored.get("chunks", [])[:-1]) if cut < len(body))
    ends = [0, *cuts, len(body)] if body else []
    head = Head(stored["status"], headers, reason, version, not stored.get("undecoded"))
    return [head, *(body[start:end] for start, end in pairwise(ends))]
