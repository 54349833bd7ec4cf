"""The parts of a model call, independent of any provider."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from msgspec import Struct


class ToolCall(Struct, frozen=True):
    name: str
    arguments: Any
    """Parsed JSON, or the text as the model wrote it where that is not JSON."""
    id: str = ""


class ToolResult(Struct, frozen=True):
    """The result of a tool call, as a request reports it to the model."""

    text: str
    id: str
    name: str
    turn: int
    part: int | None = None
    """The index of the result within a message that can hold several results."""
    is_error: bool = False
    call: ToolCall | None = None
    """The call, as the same request repeats it."""

    @property
    def place(self) -> tuple[int, int]:
        return self.turn, self.part or 0


class Message(Struct, frozen=True):
    role: str
    """`system`, `user`, `assistant` or `tool`."""
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class Prompt(Struct, frozen=True):
    """What a model was asked. Instructions are the messages with the role `system`."""

    model: str | None
    messages: tuple[Message, ...]
    tools: tuple[Any, ...]
    """The tool schemas as they were sent."""
    settings: dict[str, Any]


class Usage(Struct, frozen=True):
    """Token counts. A count that is unknown is None, never 0, and `absent` says why."""

    input_tokens: int | None = None
    """All of the prompt, cached or not."""
    output_tokens: int | None = None
    """All that was generated, reasoning included."""
    absent: str | None = None
    cache_read_tokens: int | None = None
    """The part of the input that was read from the provider's cache. None if there was none."""
    cache_write_tokens: int | None = None
    """The part of the input that was written to that cache. None if there was none."""
    cache_write_1h_tokens: int | None = None
    """The part of those writes that is kept for an hour, and costs more."""


class Reply(Struct, frozen=True):
    """What a model answered."""

    model: str | None
    message: Message | None
    usage: Usage
    is_whole: bool = False
    """Whether the model finished the reply. Its stream may still have had more events."""
    error: str | None = None
    """The provider's code for an error that the body reports, such as `overloaded_error`."""
    pending_id: str | None = None
    """The id under which a provider that stores responses is still working on this one."""


def with_system_message(turns: Iterable[Any], text: str) -> list[Any]:
    """Replaces the system messages at the start of a chat with one that has this text.

    A system message further on is part of the conversation, and stays.
    """
    rest = list(turns)
    role = "system"
    while rest and isinstance(rest[0], dict) and rest[0].get("role") in ("system", "developer"):
        role = rest.pop(0)["role"]
    return [{"role": role, "content": text}, *rest]
