"""Messages, content parts and tool calls, in the shapes that providers share."""

from __future__ import annotations

from operator import itemgetter
from typing import Any

from runback.providers.conversation import Message, ToolCall
from runback.providers.loose import Object, as_dict, as_list, as_str, objects, parse

_ROLES = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning")
_SHORT_FORM = {"role", "text", "tool_calls"}


def read_message(value: object) -> Message | None:
    """Reads a string, an OpenAI-style message or the short form as an assistant's message.

    A value that could be read only by dropping a part of the answer is refused.
    """
    if isinstance(value, str):
        return Message("assistant", value)
    if not isinstance(value, dict) or value.get("role", "assistant") != "assistant":
        return None
    if "text" in value:
        if not value.keys() <= _SHORT_FORM:
            return None
        value = {**value, "content": value["text"]}
    content, calls = value.get("content"), value.get("tool_calls") or []
    if content is None and not calls and not value.keys() >= {"role", "content"}:
        return None
    if not _is_text(content) or not isinstance(calls, list) or objects(calls) != calls:
        return None
    message = chat_message(value, "assistant")
    return message if all(call.name for call in message.tool_calls) else None


def is_conversation(value: object) -> bool:
    try:
        roles = set(map(itemgetter("role"), as_list(value)))
    except (KeyError, TypeError):
        return False
    return bool(roles) and all(map(as_str, roles))


def role_of(turn: Object) -> str:
    return _ROLES.get(as_str(turn.get("role")), "user")


def instructions(content: object) -> list[Message]:
    text = text_of(content, "system")
    return [Message("system", text)] if text else []


def chat_message(turn: Object, role: str) -> Message:
    calls = objects(turn.get("tool_calls")) or objects([turn.get("function_call")])
    text = text_of(turn.get("content"), role) or as_str(turn.get("refusal"))
    return Message(role, text, tuple(_chat_call(call) for call in calls))


def block_messages(role: str, content: object) -> list[Message]:
    """One turn whose blocks mix text, `tool_use` and `tool_result`. Each result stands alone."""
    results, calls, rest = [], [], []
    for block in _parts(content):
        if block.get("type") == "tool_result":
            results.append(Message("tool", text_of(block.get("content"), "tool")))
        elif block.get("type") == "tool_use":
            calls.append(tool_call(block.get("name"), block.get("input"), block.get("id")))
        else:
            rest.append(block)
    if results and not calls and not rest:
        return results
    return [*results, Message(role, text_of(rest, role), tuple(calls))]


def tool_call(name: object, arguments: Any, call_id: object) -> ToolCall:
    # Servers send null or nothing for a tool that takes no arguments.
    if arguments is None or arguments == "":
        arguments = {}
    elif isinstance(arguments, str):
        arguments = parse(arguments, default=arguments)
    return ToolCall(as_str(name), arguments, as_str(call_id))


def text_of(content: object, role: str) -> str:
    """The text of content parts, with a marker on its own line for a part that is not text.

    Thoughts are left out. An assistant's text parts run on, because citations and streaming
    split them in mid-sentence.
    """
    lines: list[list[str]] = []
    runs_on = False
    for part in _parts(content):
        kind = as_str(part.get("type")) or "text"
        if kind in _THOUGHT_PARTS:
            continue
        is_text = kind in _TEXT_PARTS
        text = as_str(part.get("text") or part.get("refusal")) if is_text else _marker(kind, part)
        if not text:
            continue
        if not (runs_on and is_text):
            lines.append([])
        lines[-1].append(text)
        runs_on = is_text and role == "assistant"
    return "\n".join("".join(line) for line in lines)


def _marker(kind: str, part: Object) -> str:
    kind = kind.removeprefix("input_").removesuffix("_url")
    name = as_str(part.get("name"))
    return f"[{kind}: {name}]" if name else f"[{kind}]"


def _parts(content: object) -> list[Object]:
    items = content if isinstance(content, list) else [content]
    return objects([{"text": item} if isinstance(item, str) else item for item in items])


def _is_text(content: object) -> bool:
    if isinstance(content, list):
        return all(as_dict(part).get("type") in _TEXT_PARTS for part in content)
    return content is None or isinstance(content, str)


def _chat_call(call: Object) -> ToolCall:
    inner = as_dict(call.get("function") or call.get("custom")) or call
    return tool_call(inner.get("name"), inner.get("arguments", inner.get("input")), call.get("id"))
