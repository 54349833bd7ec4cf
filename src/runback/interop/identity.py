"""Derives the id of an imported run from its trace, so that a second import adds nothing.

The hash covers the field names of `TraceStep` and `Chat`, so renaming a field changes every id.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from blake3 import blake3
from msgspec.structs import asdict

from runback.interop.traces import Prefix, Trace
from runback.providers.chat_format import ChatMessage

_DIGEST_BYTES = 8
_canonical = json.JSONEncoder(sort_keys=True, default=repr).encode


def id_prefix_of(trace: Trace) -> str | None:
    """Returns the prefix that all versions of this trace share, if its source gives it an id."""
    return id_prefix(trace.source_id) if trace.source_id else None


def id_prefix(source_id: str) -> str:
    """Returns how the id of a run begins if it had this id in its source."""
    return blake3(_canonical(source_id).encode()).hexdigest(6) + "-"


def id_of(trace: Trace) -> str:
    """Returns the run's id, which ignores layout, key order, compression and the file's name.

    A trace that has grown gets another id with the same prefix, because a run's history is never
    rewritten.
    """
    digests = _MessageDigests()
    hasher = blake3(_canonical([trace.status, trace.input, trace.output, trace.tags]).encode())
    for step in trace.steps:
        fields = {**asdict(step), "raw": None, "lacks": None}
        if step.chat is None:
            hasher.update(_canonical(fields).encode())
            continue
        # The digests of a long prompt are hashed where they stand in the JSON, without a copy.
        fields["chat"] = {**asdict(step.chat), "messages": ""}
        before, key, after = _canonical(fields).encode().partition(b'"messages": "')
        hasher.update(before + key)
        hasher.update(digests.of(step.chat.messages or ()))
        hasher.update(after)
    prefix = id_prefix_of(trace)
    return prefix + hasher.hexdigest(3) if prefix else hasher.hexdigest(6)


class _MessageDigests:
    """Hashes each message once, although each request repeats the messages of the one before."""

    def __init__(self) -> None:
        self._by_message: dict[int, bytes] = {}
        self._whole: list[ChatMessage] | None = None
        self._of_whole = b""

    def of(self, messages: Sequence[ChatMessage]) -> bytes | memoryview:
        if not isinstance(messages, Prefix):
            return b"".join(map(self._digest, messages))
        if messages.whole is not self._whole:
            self._whole = messages.whole
            self._of_whole = b"".join(map(self._digest, messages.whole))
        return memoryview(self._of_whole)[: len(messages) * _DIGEST_BYTES * 2]

    def _digest(self, message: ChatMessage) -> bytes:
        if id(message) not in self._by_message:
            digest = blake3(_canonical(message).encode()).hexdigest(_DIGEST_BYTES)
            self._by_message[id(message)] = digest.encode()
        return self._by_message[id(message)]
