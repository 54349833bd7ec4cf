"""Derives the id of an imported run from its trace, so that a second import adds nothing.

The hash covers the field names of `TraceStep` and `Chat`, so renaming a field changes every id.
"""

from __future__ import annotations

import json
from typing import Any

from blake3 import blake3
from msgspec.structs import asdict

from runback.interop.traces import Trace, TraceStep
from runback.providers.chat_format import ChatMessage

_canonical = json.JSONEncoder(sort_keys=True, default=repr).encode


def id_prefix_of(trace: Trace) -> str | None:
    """Returns the prefix that all versions of this trace share, if its source gives it an id."""
    if not trace.source_id:
        return None
    return blake3(_canonical(trace.source_id).encode()).hexdigest(6) + "-"


def id_of(trace: Trace) -> str:
    """Returns the run's id, which ignores layout, key order, compression and the file's name.

    A trace that has grown gets another id with the same prefix, because a run's history is never
    rewritten.
    """
    seen: dict[int, str] = {}

    def digest(message: ChatMessage) -> str:
        # Each request repeats the messages of the one before.
        if id(message) not in seen:
            seen[id(message)] = blake3(_canonical(message).encode()).hexdigest(8)
        return seen[id(message)]

    def hashed_fields(step: TraceStep) -> dict[str, Any]:
        chat = None
        if step.chat:
            messages = "".join(map(digest, step.chat.messages or ()))
            chat = {**asdict(step.chat), "messages": messages}
        return {**asdict(step), "chat": chat, "raw": None, "lacks": None}

    hasher = blake3(_canonical([trace.status, trace.input, trace.output, trace.tags]).encode())
    for step in trace.steps:
        hasher.update(_canonical(hashed_fields(step)).encode())
    prefix = id_prefix_of(trace)
    return prefix + hasher.hexdigest(3) if prefix else hasher.hexdigest(6)
