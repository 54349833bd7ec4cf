"""The responses that a fork with a fault gives in place of a recorded one."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from runback.capture.http import wire
from runback.capture.http.wire import Head
from runback.core.replay.faults.kinds import ERROR_TEXT, MALFORMED, Failure

ClientErrors: TypeAlias = Callable[[Failure], BaseException]

STATUSES = {
    "429": (429, "Too Many Requests"),
    "500": (500, "Internal Server Error"),
    "denied": (403, "Forbidden"),
}
_FAILURES = {
    "refused": "Connection refused",
    "timeout": "The read operation timed out",
    "cut_off": "The server closed the connection before the end of the body",
}
_FRAMING_HEADERS = ("content-length", "content-encoding", "transfer-encoding")
_AT_TOKEN_LIMIT = {
    "finish_reason": "length",
    "done_reason": "length",
    "stop_reason": "max_tokens",
    "stopReason": "max_tokens",
    "finishReason": "MAX_TOKENS",
    "status": "incomplete",
}
"""The fields in which the providers say why a reply ended."""


def failure_text(failure: Failure) -> str:
    return f"{_FAILURES[failure]} ({ERROR_TEXT})"


def error_response(kind: str) -> list[Any]:
    status, reason = STATUSES[kind]
    error = {"type": reason.lower().replace(" ", "_"), "message": f"{reason} ({ERROR_TEXT})"}
    body = json.dumps({"error": error}).encode()
    headers = [("content-type", "application/json"), ("content-length", str(len(body)))]
    if status == 429:
        headers.append(("retry-after", "1"))
    return [Head(status, headers, reason, is_decoded=True), body]


def at_token_limit(body: bytes) -> bytes:
    """Makes a model's reply say that it ended because no more tokens were allowed."""

    def mark(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: _AT_TOKEN_LIMIT.get(name, value) for name, value in fields.items()}

    reply = json.loads(body, object_hook=mark)
    if "status" in reply:
        reply["incomplete_details"] = {"reason": "max_output_tokens"}
    return json.dumps(reply).encode()


def damaged_response(kind: str, recorded: list[Any], errors: ClientErrors) -> Iterator[Any]:
    """Yields the recorded head, and then a body that is empty, malformed or cut off."""
    head, *chunks = recorded
    body = b"".join(chunks)
    if kind == "empty":
        body = {b"{": b"{}", b"[": b"[]"}.get(body.lstrip()[:1], b"")
    elif kind == "malformed":
        is_events = wire.header(head.headers, "content-type").startswith("text/event-stream")
        body = (f"data: {MALFORMED}\n\n" if is_events else MALFORMED).encode()
    headers = [pair for pair in head.headers if pair[0].lower() not in _FRAMING_HEADERS]
    headers.append(("content-length", str(len(body))))
    yield Head(head.status, headers, head.reason, head.version, is_decoded=True)
    if kind == "cut_off":
        yield body[: len(body) // 2]
        raise errors("cut_off")
    yield body
