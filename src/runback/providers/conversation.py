"""A model call in words that no provider owns."""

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
    """What a request tells the model about a call."""

    text: str
    id: str
    name: str
    turn: int
    part: int | None = None
    """Its place in a turn that can hold several."""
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
    """Token counts. One that could not be read is None, never 0, and `absent` says why."""

    input_tokens: int | None = None
    """All of the prompt, cached or not."""
    output_tokens: int | None = None
    """All that was generated, reasoning included."""
    absent: str | None = None


class Reply(Struct, frozen=True):
    """What a model answered."""

    model: str | None
    message: Message | None
    usage: Usage
    is_whole: bool = False
    """Whether the model finished it, though the stream that brought it may have had more."""


def with_system_message(turns: Iterable[Any], text: str) -> list[Any]:
    """The system messages at the head of a chat give way to one. A later one is conversation."""
    rest, role = list(turns), "system"
    while rest and isinstance(rest[0], dict) and rest[0].get("role") in ("system", "developer"):
        role = rest.pop(0)["role"]
    return [{"role": role, "content": text}, *rest]
