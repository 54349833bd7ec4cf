"""Reads a model's prompt and reply from a span, and notices what is missing from them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from blake3 import blake3
from msgspec import Struct
from msgspec.json import encode

from runback import providers
from runback.interop.spans.values import camel_case
from runback.providers.chat_format import ChatMessage, canonical_item, canonical_messages
from runback.providers.conversation import Reply
from runback.providers.loose import (
    Object,
    as_dict,
    as_str,
    first,
    is_truncated,
    parse,
    show,
    structured,
    without,
)

FLATTENED = "its prompt was flattened to text"

_SPEAKER = re.compile(r"(?:^|\n)(system|developer|user|assistant|tool): ")
_CHAT_SETTINGS = {
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "stop",
    "n",
    "max_tokens",
    "max_completion_tokens",
    "reasoning_effort",
    "frequency_penalty",
    "presence_penalty",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
}
_SETTING_ALIASES = {
    "stop_sequences": "stop",
    "choice.count": "n",
    "max_output_tokens": "max_tokens",
    "maxOutputTokens": "max_tokens",
    "stopSequences": "stop",
    "topP": "top_p",
    "topK": "top_k",
}
_UNSET_SETTINGS: tuple[Any, ...] = (None, "", "null", [], {"arrayValue": {}})


class MessageList(Struct):
    """One version of a prompt or a reply. A span can hold several, and the best is kept."""

    messages: list[ChatMessage] | None = None
    lacks: list[str] = []

    @property
    def is_complete(self) -> bool:
        return bool(self.messages) and not self.lacks

    @property
    def rank(self) -> tuple[bool, ...]:
        has_messages = bool(self.messages)
        has_calls = any("tool_calls" in message for message in self.messages or ())
        is_structured = FLATTENED not in self.lacks
        # Of two empty versions, the better is the one that says why it is empty.
        explains_itself = not has_messages and bool(self.lacks)
        return has_messages, is_structured, has_calls, self.is_complete or explains_itself


KnownMessages: TypeAlias = dict[bytes, MessageList]
"""What each item of a trace's prompts was read as, by the item's digest."""


def best(*versions: MessageList) -> MessageList:
    return max(versions, key=lambda version: version.rank)


def read_prompt(
    value: Any, instructions: Any = None, *, known: KnownMessages | None = None
) -> MessageList:
    """Reads a prompt from messages, from a request in any provider's format, or from plain text."""
    if value is None:
        return MessageList()
    value = structured(value)
    if is_truncated(value):
        return MessageList(None, ["its prompt is cut off"])
    lacks: list[str] = []
    if isinstance(value, dict) and "role" not in value:
        instructions = (
            instructions
            or first(value, "system", "instructions", "systemInstruction", "system_instruction")
            or first(value.get("config"), "system_instruction", "systemInstruction")
        )
        value = first(value, "messages", "contents", "input", "prompt", "prompts")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        # LangChain sends prompts in batches.
        value = value[0]
    if isinstance(value, str):
        value = _unflattened(value, lacks)
    messages = _read_messages(value, lacks, {} if known is None else known)
    if messages is None:
        return MessageList(
            None, [] if value == [] else ["its prompt has a shape that is not understood"]
        )
    if all(message["content"] is None for message in messages):
        return MessageList()
    if instructions:
        parts = first(instructions, "parts") or instructions
        given = canonical_messages({"role": "system", "content": parts}, lacks) or []
        messages = [each for each in given if not _is_repeated(each, messages)] + messages
    return MessageList(_paired(_joined(messages), lacks), lacks)


def read_reply(value: Any) -> MessageList:
    """Reads a reply from messages, or else as the text that the model wrote."""
    if value in (None, [], "[]"):
        return MessageList()
    lacks = ["its reply is cut off"] if is_truncated(value) else []
    messages = canonical_messages(structured(value), lacks)
    if messages is None or not any(message["role"] == "assistant" for message in messages):
        return MessageList([{"role": "assistant", "content": show(value)}], lacks)
    empty = {"role": "assistant", "content": None}
    replies = [each for each in messages if each["role"] == "assistant" and each != empty]
    return MessageList(replies or None, lacks)


def read_response(value: Any) -> Reply | None:
    """Reads a provider's complete response, which also has the model and the token counts."""
    document = as_dict(structured(value))
    names = {"choices": "openai.chat", "candidates": "gemini.generate"}
    if document.get("object") == "response":
        names["output"] = "openai.responses"
    if document.get("type") == "message" and "usage" in document:
        names["content"] = "anthropic.messages"
    name = next((name for key, name in names.items() if isinstance(document.get(key), list)), "")
    provider = providers.named(name)
    if provider is None:
        return None
    if "candidates" in document:
        # Google's Python SDK dumps a response in snake case.
        document = _camel_case_keys(document)
        document["usageMetadata"] = _camel_case_keys(as_dict(document.get("usageMetadata")))
    return provider.reply(show(document))


def read_settings(fields: Mapping[str, Any]) -> Object:
    """Returns the model's settings, under the names that chat completions give them.

    Tracers write placeholders for settings that were not given, and these are left out.
    """
    settings = {}
    for key, value in fields.items():
        name = _SETTING_ALIASES.get(key, key)
        if name not in _CHAT_SETTINGS:
            continue
        if name == "stop":
            value = structured(value)
        elif isinstance(value, str):
            value = parse(value, value)
        if value not in _UNSET_SETTINGS and (name, value) != ("max_tokens", -1):
            settings[name] = value
    return settings


def one_reply(messages: list[ChatMessage], *, are_choices: bool) -> ChatMessage:
    """Returns a single reply. Some tracers give each of its tool calls as a separate message."""
    return messages[0] if are_choices else _joined(messages)[0]


def _read_messages(value: Any, lacks: list[str], known: KnownMessages) -> list[ChatMessage] | None:
    """Reads each message once, because each prompt of a trace repeats the one before."""
    messages: list[ChatMessage] = []
    for item in value if isinstance(value, list) else [value]:
        key = blake3(encode(item)).digest()
        if key not in known:
            item_lacks: list[str] = []
            found = canonical_item(item, item_lacks)
            if found is None:
                return None
            known[key] = MessageList(found, item_lacks)
        lacks += known[key].lacks
        messages += known[key].messages or ()
    return messages or None


def _is_repeated(instructions: ChatMessage, messages: list[ChatMessage]) -> bool:
    """Whether the conversation already has the instructions, as some tracers write them twice."""
    contents = [each["content"] for each in messages if each["role"] in ("system", "developer")]
    text = instructions["content"]
    if not contents:
        return False
    if not isinstance(text, str):
        return True
    return _without_spaces(text) in _without_spaces("".join(map(show, contents)))


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _camel_case_keys(fields: Object) -> Object:
    return {camel_case(key): item for key, item in fields.items()}


def _unflattened(text: str, lacks: list[str]) -> list[Object]:
    """Splits OpenLIT's `role: content` lines. This is a guess, as a message may have such lines."""
    if not _SPEAKER.match(text) or text.startswith("\n"):
        return [{"role": "user", "content": text}]
    lacks.append(FLATTENED)
    pieces = _SPEAKER.split(text)[1:]
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": role, "content": content} for role, content in pairs]


def _joined(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Merges each assistant message that has only tool calls into the assistant message before."""
    joined: list[ChatMessage] = []
    for message in messages:
        follows_on = joined and joined[-1]["role"] == message["role"] == "assistant"
        if follows_on and message["content"] is None and "tool_calls" in message:
            calls = [*joined[-1].get("tool_calls", ()), *message["tool_calls"]]
            joined[-1] = {**joined[-1], "tool_calls": calls}
        else:
            joined.append(message)
    return joined


def _paired(messages: list[ChatMessage], lacks: list[str]) -> list[ChatMessage]:
    """Gives a tool result with no id the id of its call, if only one call is awaiting a result."""
    open_calls: list[Object] = []
    has_calls = False
    for index, message in enumerate(messages):
        if message["content"] is None and "tool_calls" not in message:
            lacks.append("a message of its prompt lacks its content")
        if message["role"] == "assistant":
            open_calls = list(message.get("tool_calls", ()))
            has_calls = bool(open_calls)
        elif message["role"] == "tool":
            if not has_calls:
                lacks.append("its prompt has a tool's result without the call")
            if "tool_call_id" not in message and len(open_calls) == 1 and "id" in open_calls[0]:
                # Other prompts share the message, so it is not changed in place.
                message = {**without(message, "name"), "tool_call_id": open_calls[0]["id"]}
                messages[index] = message
            answered = as_str(message.get("tool_call_id"))
            open_calls = [call for call in open_calls if call.get("id") != answered]
    return messages
