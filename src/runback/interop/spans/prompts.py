"""Reads what a model was asked and what it answered, and notices what is missing from them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from runback import providers
from runback.interop.spans.messages import read_messages
from runback.interop.spans.values import first, is_cut_off, structured
from runback.interop.traces import ChatMessage
from runback.providers.conversation import Reply
from runback.providers.loose import Object, as_dict, as_str, parse, show

FLATTENED = "its prompt was flattened to text"

_SPEAKER = re.compile(r"(?:^|\n)(system|developer|user|assistant|tool): ")
_SNAKE = re.compile(r"_([a-z])")
_SETTINGS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "seed", "stop", "n")},
    **{name: name for name in ("max_tokens", "max_completion_tokens", "reasoning_effort")},
    **{name: name for name in ("frequency_penalty", "presence_penalty")},
    **{name: name for name in ("tool_choice", "parallel_tool_calls", "response_format")},
    "stop_sequences": "stop",
    "choice.count": "n",
    "max_output_tokens": "max_tokens",
    "maxOutputTokens": "max_tokens",
    "stopSequences": "stop",
    "topP": "top_p",
    "topK": "top_k",
}
_UNSET_SETTINGS: tuple[Any, ...] = (None, "", "null", [], {"arrayValue": {}})


class Said(Struct):
    """One account of a prompt or a reply. A span can hold several, of which the best is kept."""

    messages: list[ChatMessage] | None = None
    lacks: list[str] = []

    @property
    def rank(self) -> tuple[bool, ...]:
        has_calls = any("tool_calls" in message for message in self.messages or ())
        is_sound = FLATTENED not in self.lacks
        return bool(self.messages), is_sound, has_calls, bool(self.messages) != bool(self.lacks)


def best(*accounts: Said) -> Said:
    return max(accounts, key=lambda account: account.rank)


def read_prompt(value: Any, instructions: Any = None) -> Said:
    """From messages, from a request in any provider's format, or from bare text."""
    if value is None:
        return Said()
    if is_cut_off(value):
        return Said(None, ["its prompt is cut off"])
    value, lacks = structured(value), list[str]()
    if isinstance(value, dict) and "role" not in value:
        instructions = (
            instructions
            or first(value, "system", "instructions", "systemInstruction", "system_instruction")
            or first(value.get("config"), "system_instruction", "systemInstruction")
        )
        value = first(value, "messages", "contents", "input", "prompt", "prompts")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        # LangChain asks in batches.
        value = value[0]
    if isinstance(value, str):
        value = _unflattened(value, lacks)
    if (messages := read_messages(value, lacks)) is None:
        return Said(None, [] if value == [] else ["its prompt has a shape that is not understood"])
    if all(message["content"] is None for message in messages):
        return Said()
    if instructions:
        parts = first(instructions, "parts") or instructions
        given = read_messages({"role": "system", "content": parts}, lacks) or []
        messages = [each for each in given if not _is_repeated(each, messages)] + messages
    return Said(_paired(_joined(messages), lacks), lacks)


def read_reply(value: Any) -> Said:
    """From messages, or else as the text that the model wrote."""
    if value in (None, [], "[]"):
        return Said()
    lacks = ["its reply is cut off"] if is_cut_off(value) else []
    messages = read_messages(structured(value), lacks)
    if messages is None or not any(message["role"] == "assistant" for message in messages):
        return Said([{"role": "assistant", "content": show(value)}], lacks)
    said = [
        message
        for message in messages
        if message["role"] == "assistant" and (message["content"] is not None or len(message) > 2)
    ]
    return Said(said or None, lacks)


def read_response(value: Any) -> Reply | None:
    """A provider's whole response, which has the model and the counts as well."""
    document = as_dict(structured(value))
    names = {"choices": "openai.chat", "candidates": "gemini.generate"}
    if document.get("object") == "response":
        names["output"] = "openai.responses"
    if document.get("type") == "message" and "usage" in document:
        names["content"] = "anthropic.messages"
    name = next((name for key, name in names.items() if isinstance(document.get(key), list)), "")
    if (dialect := providers.named(name)) is None:
        return None
    if "candidates" in document:
        document = _camel(document)
        document["usageMetadata"] = _camel(as_dict(document.get("usageMetadata")))
    return dialect.reply(show(document))


def read_settings(fields: Mapping[str, Any]) -> Object:
    """Under the names that chat completions give them. Tracers fill in those that were not set."""
    settings = {}
    for key, value in fields.items():
        if name := _SETTINGS.get(key):
            value = structured(value) if name == "stop" else _scalar(value)
            if value not in _UNSET_SETTINGS and (name, value) != ("max_tokens", -1):
                settings[name] = value
    return settings


def one_reply(messages: list[ChatMessage], *, are_choices: bool) -> ChatMessage:
    """Some tracers give each tool call of an answer as a message of its own."""
    return messages[0] if are_choices else _joined(messages)[0]


def _is_repeated(instructions: ChatMessage, messages: list[ChatMessage]) -> bool:
    """Instructions are given apart from the conversation, but some tracers put them in it too."""
    said = [each["content"] for each in messages if each["role"] in ("system", "developer")]
    text = instructions["content"]
    if not (said and isinstance(text, str)):
        return bool(said)
    return "".join(text.split()) in "".join("".join(map(show, said)).split())


def _scalar(value: Any) -> Any:
    return parse(value, value) if isinstance(value, str) else value


def _camel(fields: Object) -> Object:
    return {_SNAKE.sub(lambda found: found[1].upper(), key): item for key, item in fields.items()}


def _unflattened(text: str, lacks: list[str]) -> list[Object]:
    """OpenLIT writes a conversation as `role: content` lines, which a message could also hold."""
    if not _SPEAKER.match(text) or text.startswith("\n"):
        return [{"role": "user", "content": text}]
    lacks.append(FLATTENED)
    pieces = _SPEAKER.split(text)[1:]
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": role, "content": content} for role, content in pairs]


def _joined(messages: list[ChatMessage]) -> list[ChatMessage]:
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
    """Gives a tool's result the id of its call, where only one call is open."""
    open_calls: list[Object] = []
    has_calls = False
    for message in messages:
        if message["content"] is None and "tool_calls" not in message:
            lacks.append("a message of its prompt lacks its content")
        if message["role"] == "assistant":
            open_calls = list(message.get("tool_calls", ()))
            has_calls = bool(open_calls)
        elif message["role"] == "tool":
            if not has_calls:
                lacks.append("its prompt has a tool's result without the call")
            if "tool_call_id" not in message and len(open_calls) == 1 and "id" in open_calls[0]:
                message.pop("name", None)
                message["tool_call_id"] = open_calls[0]["id"]
            answered = as_str(message.get("tool_call_id"))
            open_calls = [call for call in open_calls if call.get("id") != answered]
    return messages
