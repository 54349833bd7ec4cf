"""The id of an imported run follows from its trace, so that importing twice adds nothing."""

from __future__ import annotations

import json
from typing import Any

from blake3 import blake3
from msgspec.structs import asdict

from runback.interop.traces import ChatMessage, Trace, TraceStep

_canonical = json.JSONEncoder(sort_keys=True, default=repr).encode


def family_of(trace: Trace) -> str | None:
    """How the ids of all versions of this trace start, if its source has an id for it."""
    return trace.source_id and f"{blake3(_canonical(trace.source_id).encode()).hexdigest(6)}-"


def id_of(trace: Trace) -> str:
    """Layout, key order, compression and the file's name do not count. A trace that has grown gets
    another id in the same family, because a run's history is never rewritten."""
    seen: dict[int, str] = {}

    def digest(message: ChatMessage) -> str:
        # Each request repeats the messages of the one before.
        if id(message) not in seen:
            seen[id(message)] = blake3(_canonical(message).encode()).hexdigest(8)
        return seen[id(message)]

    def gist(step: TraceStep) -> dict[str, Any]:
        messages = "".join(map(digest, step.chat.messages or ())) if step.chat else None
        chat = step.chat and {**asdict(step.chat), "messages": messages}
        return {**asdict(step), "chat": chat, "raw": None, "lacks": None}

    hasher = blake3(_canonical([trace.status, trace.input, trace.output, trace.tags]).encode())
    for step in trace.steps:
        hasher.update(_canonical(gist(step)).encode())
    family = family_of(trace)
    return family + hasher.hexdigest(3) if family else hasher.hexdigest(6)
