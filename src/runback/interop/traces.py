"""A run that something else recorded, in words that no format owns. Every reader gives these.

What a source does not say is None, never an empty value or 0. Messages have the shape of OpenAI's
chat completions, with their ids: `role`, `content`, `tool_calls`, `tool_call_id`, `name`.
"""

from __future__ import annotations

import datetime as dt
from typing import Any, TypeAlias

from msgspec import UNSET, Struct

from runback.core.log.entries import moment

ChatMessage: TypeAlias = dict[str, Any]


class Chat(Struct, kw_only=True):
    """What a model was asked, and what it answered."""

    model: str | None = None
    answered_by: str | None = None
    messages: list[ChatMessage] | None = None
    tools: list[dict[str, Any]] | None = None
    """As `{"type": "function", "function": {"name", "description", "parameters"}}`."""
    settings: dict[str, Any] = {}
    reply: ChatMessage | None = None
    input_tokens: int | None = None
    """All of the prompt, cached or not."""
    output_tokens: int | None = None


class TraceStep(Struct, kw_only=True):
    kind: str
    name: str
    parent: int | None = None
    """The index of the step around it, which comes earlier in the trace."""
    status: str = "ok"
    """`ok`, `error`, `cancelled`, `denied` or `unknown`, as the source's own fields have it."""
    started: int | None = None
    """Microseconds since 1970."""
    ended: int | None = None
    chat: Chat | None = None
    """For a model step, in place of `input` and `output`."""
    input: Any = UNSET
    """For a tool, its arguments by name."""
    output: Any = UNSET
    error: str | None = None
    call_id: str | None = None
    """For a tool, the id of the model's call that it answers."""
    effect: bool | None = None
    lacks: list[str] = []
    """What is cut off or was dropped, in words of our own. It makes the step partial."""
    raw: Any = UNSET
    """What the source held for it and the fields above do not."""


class Trace(Struct, kw_only=True):
    source_id: str | None
    """The source's own id for it, where it has one that is unique: a trace id, a session id."""
    format: str
    name: str
    steps: list[TraceStep]
    """In the order begun."""
    status: str = "ok"
    """`ok`, `failed` or `interrupted`."""
    input: Any = UNSET
    output: Any = UNSET
    """The final answer."""
    tags: dict[str, str] = {}
    warnings: list[str] = []
    """For the person who imports: an unknown dialect, a file that it refers to and is absent."""
    raw: Any = UNSET
    """What the source held for the run as a whole and the fields above do not."""


def microseconds(timestamp: Any) -> int | None:
    """An ISO 8601 time. One without a zone is taken as UTC."""
    try:
        time = dt.datetime.fromisoformat(timestamp)
    except (TypeError, ValueError):
        return None
    return (time.replace(tzinfo=time.tzinfo or dt.UTC) - moment(0)) // dt.timedelta(microseconds=1)
