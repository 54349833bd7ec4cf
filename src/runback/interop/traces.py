"""A run that another tool recorded, independent of its format. Every importer produces these.

Whatever a source does not say is None, never an empty value or 0. Messages have the shape of
OpenAI's chat completions, with their ids: `role`, `content`, `tool_calls`, `tool_call_id`, `name`.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from msgspec import UNSET, Struct

from runback.core.log.entries import to_datetime
from runback.core.log.vocabulary import RunStatus, StepKind, StepStatus
from runback.providers.chat_format import ChatMessage


class Prefix(Sequence[ChatMessage]):
    """The messages that a list has now. The list may grow later, but must not change otherwise.

    The prompts of a conversation share one list in this way, where copies would take memory that
    grows with the square of its length.
    """

    def __init__(self, whole: list[ChatMessage]) -> None:
        self.whole = whole
        self._length = len(whole)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[ChatMessage]:
        return islice(self.whole, self._length)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return self.whole[range(self._length)[index]]


class Chat(Struct, kw_only=True):
    """What a model was asked, and what it answered."""

    model: str | None = None
    answered_by: str | None = None
    messages: Sequence[ChatMessage] | None = None
    tools: list[dict[str, Any]] | None = None
    """As `{"type": "function", "function": {"name", "description", "parameters"}}`."""
    settings: dict[str, Any] = {}
    reply: ChatMessage | None = None
    input_tokens: int | None = None
    """All of the prompt, cached or not."""
    output_tokens: int | None = None


class TraceStep(Struct, kw_only=True):
    kind: StepKind
    name: str
    parent: int | None = None
    """The index of the enclosing step, which comes earlier in the trace."""
    status: StepStatus = "ok"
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
    """Descriptions of what was cut off or dropped. Any of them makes the step partial."""
    raw: Any = UNSET
    """Whatever else the source held for the step."""


class TraceScore(Struct, kw_only=True):
    """A reward, an evaluation or a piece of feedback that the source holds."""

    name: str
    value: bool | float | str
    """A bool only where the source means pass or fail. Any other yes or no is 1 or 0."""
    step: int | None = None
    """The index of the step in the trace, or None if the score is about the whole run."""
    by: str | None = None
    """Who or what gave it, if the source says."""
    reason: str | None = None
    time: int | None = None
    """Microseconds since 1970."""


class Trace(Struct, kw_only=True):
    source_id: str | None
    """The source's unique id for the run, such as a trace id or a session id, if there is one."""
    format: str
    name: str
    steps: list[TraceStep]
    """The steps, in the order in which they started."""
    status: RunStatus = "ok"
    """`ok`, `failed` or `interrupted`."""
    input: Any = UNSET
    output: Any = UNSET
    """The final answer."""
    tags: dict[str, str] = {}
    thread: str | None = None
    """The conversation that the run is a part of. It becomes a tag, but is no part of the id."""
    warnings: list[str] = []
    """Notes for the user, such as an unknown convention or a reference to another file."""
    raw: Any = UNSET
    """Whatever else the source held for the run as a whole."""
    earlier_reading: Trace | None = None
    """What version 0.1.0 made of the same source, if that differs. It gives that run's id."""
    scores: list[TraceScore] = []
    """They are no part of the run's id, so a later import can add scores to the same run."""


def microseconds(timestamp: Any) -> int | None:
    """Converts an ISO 8601 time, taken as UTC if it has no zone. Any other value gives None."""
    try:
        time = dt.datetime.fromisoformat(timestamp)
    except (TypeError, ValueError):
        return None
    return (time.replace(tzinfo=time.tzinfo or dt.UTC) - to_datetime(0)) // dt.timedelta(
        microseconds=1
    )
