"""Writes messages and tools in the form of OpenAI's chat completions, as imported runs store them.

`content` does the reading. `chat_content` and `chat_call` change as little as they can, which suits
a file that holds a conversation once. `canonical_messages` also makes equal conversations come out
equal, because the spans of one trace repeat a conversation in several spellings.

The id of an imported run is a hash of what these functions return, so a change to their output
makes a second import of the same file add another run.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from msgspec.structs import replace

from runback.providers.calls import ToolDeclaration, declared_tools
from runback.providers.content import (
    PART_KINDS,
    ROLES,
    Part,
    PartKind,
    RawCall,
    RawResult,
    read_parts,
    read_result,
    split_turn,
    text_separator,
)
from runback.providers.conversation import Message, ToolCall
from runback.providers.loose import (
    Object,
    as_dict,
    as_list,
    as_str,
    first,
    is_truncated,
    objects,
    show,
    structured,
)

ChatMessage: TypeAlias = dict[str, Any]
ChatContent: TypeAlias = str | list[Object] | None

_PLAIN_TEXT_KEYS = {"type", "text", "content", "cache_control"}


def chat_content(parts: list[Part], separator: str = "\n") -> ChatContent:
    """Returns the joined text, or a list if any part is not text. An unknown part is kept.

    A part with no `type` may be a tool's own data, so it is converted only if it is just text.
    """
    written: list[Object] = []
    is_all_text = True
    for part in parts:
        if part.kind is PartKind.TEXT and (part.type or part.fields.keys() == {"text"}):
            text = part.text
            if text is not None:
                written.append({"type": "text", "text": text})
        else:
            is_all_text = False
            url = "" if part.type in ("", "image_url") else part.image_url
            written.append(_image(url) if url else part.fields)
    if not written:
        return None
    return separator.join(part["text"] for part in written) if is_all_text else written


def chat_call(call_id: str | None, name: str, arguments: str) -> Object:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_tool(tool: ToolDeclaration) -> Object:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    function = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": function}


def from_message(message: Message) -> ChatMessage:
    calls = [_canonical_call(call) for call in message.tool_calls]
    return _message(message.role, message.text or None, calls)


def canonical_messages(value: Any, lacks: list[str]) -> list[ChatMessage] | None:
    """Reads one message or a list, and returns None unless every item is a message.

    A description of anything that is missing or cannot be converted is added to `lacks`.
    """
    messages: list[ChatMessage] = []
    for item in value if isinstance(value, list) else [value]:
        found = canonical_item(item, lacks)
        if found is None:
            return None
        messages += found
    return messages or None


def canonical_item(item: Any, lacks: list[str]) -> list[ChatMessage] | None:
    """Reads one item of a conversation. A thought gives no messages, and an unknown item None."""
    fields = as_dict(structured(item))
    # LangChain serialises a message as the arguments of its constructor.
    fields = as_dict(fields.get("kwargs")) or fields
    role_or_type = as_str(fields.get("role") or fields.get("type")).lower()
    kind = PART_KINDS.get(role_or_type)
    if role_or_type in ROLES:
        return _canonical_turn(ROLES[role_or_type], fields, lacks)
    if kind in (PartKind.CALL, PartKind.RESULT):
        # OpenAI's Responses API lists calls and results among the messages.
        return _canonical_turn("assistant", {"content": [fields]}, lacks)
    return [] if kind is PartKind.THOUGHT else None


def canonical_tools(value: Any) -> list[Object] | None:
    """Reads a list of tool definitions, any of which may be JSON text."""
    tools = []
    for tool in declared_tools([_definition(item) for item in as_list(value)]):
        schema = structured(tool.parameters)
        if tool.is_gemini:
            schema = _with_lower_case_types(schema)
        description = as_str(tool.description) or None
        schema = None if schema == "" else schema
        tools.append(chat_tool(replace(tool, description=description, parameters=schema)))
    return tools or None


def _definition(item: Any) -> Any:
    """The Vercel AI SDK has its own name for a function's parameters."""
    tool = structured(item)
    if first(tool, "type") == "function" and "inputSchema" in tool:
        return {"parameters": tool["inputSchema"], **tool}
    return tool


def _with_lower_case_types(schema: Any) -> Any:
    """Gemini writes the names of types in capitals, and JSON Schema does not."""
    if isinstance(schema, list):
        return [_with_lower_case_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {}
    for key, item in schema.items():
        if key == "type" and isinstance(item, str):
            converted[key] = item.lower()
        else:
            converted[key] = _with_lower_case_types(item)
    return converted


def _canonical_turn(role: str, fields: Object, lacks: list[str]) -> list[ChatMessage]:
    content = first(fields, "parts", "content", "text", "refusal")
    turn = split_turn(content, fields)
    calls = [_checked_call(call, lacks) for call in turn.calls]
    if role == "tool" and not turn.results:
        return [_result_message(read_result({**fields, "result": content}))]
    messages = [_result_message(result) for result in turn.results]
    if messages and not turn.said and not calls:
        return messages
    parts = [_text_or_image(part, lacks) for part in turn.said]
    said = chat_content(parts, text_separator(role))
    if calls and not said:
        said = None
    message = _message(role, said, calls)
    if name := as_str(fields.get("name")):
        message["name"] = name
    return [*messages, message]


def _text_or_image(part: Part, lacks: list[str]) -> Part:
    if part.kind is PartKind.TEXT:
        return Part(PartKind.TEXT, {"text": part.text})
    if url := part.image_url:
        return Part(PartKind.OTHER, _image(url))
    lacks.append("a message has a part that is neither text nor an image that was kept")
    return Part(PartKind.TEXT, {"text": f"[{part.type or 'other'}]"})


def _checked_call(call: RawCall, lacks: list[str]) -> Object:
    written = _canonical_call(call.parsed())
    if not call.has_arguments:
        lacks.append("a tool call lacks its arguments")
        del written["function"]["arguments"]
    elif is_truncated(call.arguments):
        lacks.append("a tool call's arguments are cut off")
    return written


def _canonical_call(call: ToolCall) -> Object:
    written = chat_call(call.id, call.name, show(call.arguments))
    if not call.id:
        del written["id"]
    return written


def _result_message(result: RawResult) -> ChatMessage:
    content = result.content
    if _is_text_parts(content):
        content = chat_content([_text_or_image(part, []) for part in read_parts(content)])
    message = _message("tool", None if content is None else show(content), [])
    if result.call_id:
        message["tool_call_id"] = result.call_id
    elif result.name:
        message["name"] = result.name
    return message


def _is_text_parts(content: object) -> bool:
    """A tool's own data may have a `text` key too, and must not lose its other keys."""
    if not content or objects(content) != content:
        return False
    return all(
        part.kind is PartKind.TEXT and part.fields.keys() <= _PLAIN_TEXT_KEYS
        for part in read_parts(content)
    )


def _image(url: str) -> Object:
    return {"type": "image_url", "image_url": {"url": url}}


def _message(role: str, content: ChatContent, calls: list[Object]) -> ChatMessage:
    message: ChatMessage = {"role": role, "content": content}
    if calls:
        message["tool_calls"] = calls
    return message
