"""Reads the messages of every provider and framework, for capture and import alike.

OpenAI, Anthropic, Gemini, Bedrock, LangChain and the GenAI conventions say the same things under
different keys. This module holds all of those spellings. A shape is recognised by its own fields
and never by its source, because gateways and tracers pass on whatever they were given.

`split_turn` sorts one message into what was said, tool calls, tool results and thoughts, and loses
nothing. The second half of the module reduces that to plain `Message`s, for display and comparison.
`chat_format` writes it as chat completions, the form in which imported runs are stored.
"""

from __future__ import annotations

import re
from enum import Enum, auto
from operator import itemgetter
from typing import Any

from msgspec import Struct

from runback.providers.conversation import Message, ToolCall
from runback.providers.loose import (
    Object,
    as_dict,
    as_list,
    as_str,
    first,
    objects,
    parse,
    show,
    structured,
)


class PartKind(Enum):
    TEXT = auto()
    THOUGHT = auto()
    CALL = auto()
    RESULT = auto()
    OTHER = auto()
    """An image, a file, or a part of an unknown type."""


ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
    # smolagents sends these two to the model as plain text, under the ordinary roles.
    "tool-call": "assistant",
    "tool-response": "user",
}
"""The role in chat completions for each role that a source may use, in lower case."""

PART_KINDS = {
    "text": PartKind.TEXT,
    "input_text": PartKind.TEXT,
    "output_text": PartKind.TEXT,
    "refusal": PartKind.TEXT,
    "thinking": PartKind.THOUGHT,
    "redacted_thinking": PartKind.THOUGHT,
    "reasoning": PartKind.THOUGHT,
    "tool_call": PartKind.CALL,
    "tool-call": PartKind.CALL,
    "tool_use": PartKind.CALL,
    "function_call": PartKind.CALL,
    "tool_call_response": PartKind.RESULT,
    "tool-result": PartKind.RESULT,
    "tool_result": PartKind.RESULT,
    "function_call_output": PartKind.RESULT,
}
"""The kind for each value of a part's `type` field."""

# Gemini and Bedrock have no `type` field. They wrap a part in a key that names its kind.
_WRAPPER_KEYS = {
    "function_call": PartKind.CALL,
    "functionCall": PartKind.CALL,
    "toolUse": PartKind.CALL,
    "function_response": PartKind.RESULT,
    "functionResponse": PartKind.RESULT,
    "toolResult": PartKind.RESULT,
}
_CALL_ID_KEYS = ("tool_call_id", "tool_use_id", "call_id", "toolUseId", "toolCallId", "id")
_ARGUMENT_KEYS = ("arguments", "args", "input")
_CALL_LIST_KEYS = {"tool_calls", "function_call", "additional_kwargs"}
_MEDIA_TYPE_KEYS = ("mime_type", "media_type", "mimeType")
_SHORT_FORM_KEYS = {"role", "text", "tool_calls"}
_CAPITAL = re.compile(r"[A-Z]")


class Part(Struct, frozen=True):
    """One block of a message's content."""

    kind: PartKind
    fields: Object
    """The part exactly as the source wrote it."""
    wrapped: Object | None = None
    """The fields of a call or a result that is wrapped in a key that names its kind."""

    @property
    def type(self) -> str:
        return as_str(self.fields.get("type"))

    @property
    def text(self) -> str | None:
        """The text of a text part, or None if the source left the text out."""
        text = first(self.fields, "text", "content", "refusal")
        return None if text is None else show(text)

    @property
    def image_url(self) -> str:
        """The URL of an image, which is a data URL for an inline image. Otherwise it is empty."""
        fields = self.fields
        source = as_dict(first(fields, "image_url", "source", "inline_data", "inlineData"))
        source = source or fields
        media_type = as_str(first(source, *_MEDIA_TYPE_KEYS))
        if "image" not in f"{self.type} {media_type} {fields.get('modality')}":
            return ""
        data = as_str(first(source, "data", "content"))
        if media_type and data:
            return f"data:{media_type};base64,{data}"
        return as_str(first(source, "url", "uri", "image_url"))


class RawCall(Struct, frozen=True):
    """A tool call, with its arguments exactly as the source wrote them."""

    id: str
    name: str
    arguments: Any
    has_arguments: bool
    """False if the source has no field for the arguments, as when a tracer leaves them out."""

    def parsed(self) -> ToolCall:
        return tool_call(self.name, self.arguments, self.id)


class RawResult(Struct, frozen=True):
    """A tool's result, with its content exactly as the source wrote it."""

    call_id: str
    name: str
    content: Any
    is_error: bool


class Turn(Struct, frozen=True):
    """The content of one message, sorted by kind."""

    said: list[Part]
    """The text, images and files, in their original order."""
    calls: list[RawCall]
    results: list[RawResult]
    thoughts: list[Part]


def split_turn(content: object, message: Object | None = None) -> Turn:
    """Sorts content by kind. The calls that `message` lists beside its content come first."""
    turn = Turn([], _listed_calls(message) if message else [], [], [])
    if content is None:
        return turn
    for part in read_parts(content):
        if part.kind is PartKind.CALL:
            turn.calls.append(read_call(part.wrapped or part.fields))
        elif part.kind is PartKind.RESULT:
            turn.results.append(read_result(part.wrapped or part.fields))
        elif part.kind is PartKind.THOUGHT:
            turn.thoughts.append(part)
        else:
            turn.said.append(part)
    return turn


def read_parts(content: object) -> list[Part]:
    """Reads content that is text, one part or a list of parts."""
    items = content if isinstance(content, list) else [content]
    return [_read_part(item) for item in items if item is not None]


def read_call(call: Object) -> RawCall:
    function = as_dict(call.get("function") or call.get("custom")) or call
    return RawCall(
        id=as_str(first(call, *_CALL_ID_KEYS)),
        name=as_str(first(function, "name", "toolName")),
        arguments=first(function, *_ARGUMENT_KEYS),
        has_arguments=not function.keys().isdisjoint(_ARGUMENT_KEYS),
    )


def read_result(result: Object) -> RawResult:
    return RawResult(
        call_id=as_str(first(result, *_CALL_ID_KEYS)),
        name=as_str(result.get("name")),
        content=first(result, "response", "result", "output", "content"),
        is_error=result.get("is_error") in (True, "true") or result.get("status") == "error",
    )


def _read_part(item: object) -> Part:
    if not isinstance(item, dict):
        return Part(PartKind.TEXT, {"text": item})
    if part_type := as_str(item.get("type")):
        return Part(PART_KINDS.get(part_type, PartKind.OTHER), item)
    for key, kind in _WRAPPER_KEYS.items():
        if wrapped := as_dict(item.get(key)):
            # Gemini leaves out `args` for a call that has no arguments.
            return Part(kind, item, {"args": None, **wrapped})
    if item.get("thought") or "reasoningContent" in item:
        return Part(PartKind.THOUGHT, item)
    return Part(PartKind.TEXT if "text" in item else PartKind.OTHER, item)


def _listed_calls(message: Object) -> list[RawCall]:
    if _CALL_LIST_KEYS.isdisjoint(message):
        return []
    # LangChain can keep the provider's own list among its `additional_kwargs`.
    listed = message.get("tool_calls") or first(message.get("additional_kwargs"), "tool_calls")
    calls = objects(structured(listed)) or objects([message.get("function_call")])
    return [read_call(call) for call in calls]


def is_conversation(value: object) -> bool:
    """Whether the value is a list of objects that each have a role."""
    try:
        roles = set(map(itemgetter("role"), as_list(value)))
    except (KeyError, TypeError):
        return False
    return bool(roles) and all(map(as_str, roles))


def role_of(message: Object) -> str:
    """Returns `system`, `user`, `assistant` or `tool`. An unknown role counts as `user`."""
    role = ROLES.get(as_str(message.get("role")).lower(), "user")
    return "system" if role == "developer" else role


def tool_call(name: object, arguments: Any, call_id: object) -> ToolCall:
    # Servers send null or nothing for a tool that takes no arguments.
    if arguments is None or arguments == "":
        arguments = {}
    elif isinstance(arguments, str):
        arguments = parse(arguments, default=arguments)
    return ToolCall(as_str(name), arguments, as_str(call_id))


def instructions(content: object) -> list[Message]:
    """Returns a system message with this content, or no message if the content is empty."""
    text = text_of(content, "system")
    return [Message("system", text)] if text else []


def chat_message(message: Object, role: str) -> Message:
    """Reads a message as exactly one `Message`. A tool result inside it becomes a marker."""
    turn = split_turn(message.get("content"), message)
    markers = [Part(PartKind.RESULT, {"type": "tool_result"}) for _ in turn.results]
    text = _plain_text([*markers, *turn.said], role) or as_str(message.get("refusal"))
    return Message(role, text, tuple(call.parsed() for call in turn.calls))


def block_messages(role: str, content: object) -> list[Message]:
    """Reads content that may mix text, calls and results. Each result is a message of its own."""
    turn = split_turn(content)
    messages = [Message("tool", _result_text(result.content)) for result in turn.results]
    if turn.said or turn.calls or turn.thoughts or not turn.results:
        calls = tuple(call.parsed() for call in turn.calls)
        messages.append(Message(role, _plain_text(turn.said, role), calls))
    return messages


def read_message(value: object) -> Message | None:
    """Reads a string, an OpenAI-style message or `{"text", "tool_calls"}` as a model's reply.

    Returns None for any other value, and for a reply that would lose a part in being read.
    """
    if isinstance(value, str):
        return Message("assistant", value)
    if not isinstance(value, dict) or ("role" in value and role_of(value) != "assistant"):
        return None
    if "text" in value:
        if not value.keys() <= _SHORT_FORM_KEYS:
            return None
        value = {**value, "content": value["text"]}
    content = value.get("content")
    calls = value.get("tool_calls") or []
    if content is None and not calls and not value.keys() >= {"role", "content"}:
        return None
    if not _is_only_text(content) or not isinstance(calls, list) or objects(calls) != calls:
        return None
    message = chat_message(value, "assistant")
    return message if all(call.name for call in message.tool_calls) else None


def text_of(content: object, role: str) -> str:
    """Returns content as plain text, without thoughts. Other parts become markers: `[image]`."""
    if isinstance(content, str):
        return content
    return _plain_text(read_parts(content), role)


def text_separator(role: str) -> str:
    """Returns what goes between the text parts of one message.

    An assistant's parts run on, because citations and streaming split them in mid-sentence.
    """
    return "" if role == "assistant" else "\n"


def snake_case(key: str) -> str:
    return _CAPITAL.sub(r"_\g<0>", key).lower()


def _plain_text(parts: list[Part], role: str) -> str:
    pieces: list[str] = []
    follows_text = False
    for part in parts:
        if part.kind is PartKind.THOUGHT:
            continue
        is_text = part.kind is PartKind.TEXT
        text = part.text if is_text else _marker(part)
        if not text:
            continue
        if pieces:
            pieces.append(text_separator(role) if follows_text and is_text else "\n")
        pieces.append(text)
        follows_text = is_text
    return "".join(pieces)


def _marker(part: Part) -> str:
    # Bedrock has a kind of part for a tool's result that is JSON.
    if part.fields.keys() == {"json"}:
        return show(part.fields["json"])
    label = part.type.removeprefix("input_").removesuffix("_url") or _untyped_label(part.fields)
    if not label:
        return ""
    name = as_str(part.fields.get("name"))
    return f"[{label}: {name}]" if name else f"[{label}]"


def _untyped_label(fields: Object) -> str:
    """Names a part of Gemini's or Bedrock's by its media type, or else by its only key."""
    if media := as_dict(first(fields, "inline_data", "inlineData", "file_data", "fileData")):
        label = as_str(first(media, *_MEDIA_TYPE_KEYS)).partition("/")[0]
        return label if label in ("image", "audio", "video") else "file"
    keys = [key for key in fields if not key.startswith("thought") and fields[key] is not None]
    if len(keys) == 1 and isinstance(fields[keys[0]], dict):
        return snake_case(keys[0])
    return ""


def _result_text(content: object) -> str:
    # Gemini gives a result as an object, which is the tool's own data and not a part.
    return show(content) if isinstance(content, dict) else text_of(content, "tool")


def _is_only_text(content: object) -> bool:
    if isinstance(content, list):
        types = (as_str(as_dict(part).get("type")) for part in content)
        return all(PART_KINDS.get(part_type) is PartKind.TEXT for part_type in types)
    return content is None or isinstance(content, str)
