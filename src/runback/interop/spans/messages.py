"""Brings messages of any shape into that of OpenAI's chat completions.

Instrumentations pass on whatever the provider or the framework used, so a shape is known by its
own fields and never by the attribute that held it. Equal conversations come out equal: text parts
are joined, and arguments are written in one way.
"""

from __future__ import annotations

from typing import Any

from runback.interop.spans.values import first, is_cut_off, structured
from runback.interop.traces import ChatMessage
from runback.providers.content import tool_call
from runback.providers.conversation import Message, ToolCall
from runback.providers.loose import Object, as_dict, as_list, as_str, objects, show

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "ai": "assistant",
    "model": "assistant",
    "function": "tool",
    # smolagents sends these two to the model as plain text, under the ordinary roles.
    "tool-call": "assistant",
    "tool-response": "user",
}
_TEXTS = ("text", "input_text", "output_text", "refusal")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")
_CALLS = ("tool_call", "tool-call", "tool_use", "function_call")
_RESULTS = ("tool_call_response", "tool-result", "tool_result", "function_call_output")
_CALL_ID = ("tool_call_id", "tool_use_id", "call_id", "toolUseId", "toolCallId", "id")
_KEYED_PARTS = {
    # Gemini and Bedrock name a part's type by its only key.
    **dict.fromkeys(("function_call", "functionCall", "toolUse"), "tool_call"),
    **dict.fromkeys(("function_response", "functionResponse", "toolResult"), "tool_result"),
}


def read_messages(value: Any, lacks: list[str]) -> list[ChatMessage] | None:
    """None unless each item is a message. What cannot be carried over is added to `lacks`."""
    messages: list[ChatMessage] = []
    for item in value if isinstance(value, list) else [value]:
        turn = as_dict(structured(item))
        # LangChain serialises a message as the arguments of its constructor.
        turn = as_dict(turn.get("kwargs")) or turn
        kind = as_str(turn.get("role") or turn.get("type")).lower()
        if kind in _ROLES:
            messages += _turn(_ROLES[kind], turn, lacks)
        elif kind in (*_CALLS, *_RESULTS):
            messages += _turn("assistant", {"content": [turn]}, lacks)
        elif kind not in _THOUGHTS:
            return None
    return messages or None


def of_message(message: Message) -> ChatMessage:
    return _message(message.role, message.text or None, list(map(_written, message.tool_calls)))


def read_tools(value: Any) -> list[Object] | None:
    """Tool definitions, flat or wrapped, or in Gemini's groups."""
    tools = []
    for entry in objects([structured(item) for item in as_list(value)]):
        group = objects(first(entry, "function_declarations", "functionDeclarations"))
        for tool in group or [as_dict(first(entry, "function", "toolSpec")) or entry]:
            schema = first(tool, "parameters", "parameters_json_schema", "input_schema")
            function = {
                "name": as_str(tool.get("name")),
                "description": as_str(tool.get("description")),
                "parameters": _json_schema(structured(schema)) if group else structured(schema),
            }
            if function["name"]:
                said = {key: field for key, field in function.items() if field not in (None, "")}
                tools.append({"type": "function", "function": said})
    return tools or None


def _json_schema(value: Any) -> Any:
    """Gemini writes the names of types in capitals."""
    if isinstance(value, list):
        return [_json_schema(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item.lower() if key == "type" and isinstance(item, str) else _json_schema(item)
        for key, item in value.items()
    }


def _turn(role: str, turn: Object, lacks: list[str]) -> list[ChatMessage]:
    content = first(turn, "parts", "content", "text", "refusal")
    extra = as_dict(turn.get("additional_kwargs"))
    given = objects(structured(turn.get("tool_calls") or extra.get("tool_calls")))
    calls = [_call(call, lacks) for call in given or objects([turn.get("function_call")])]
    parts = [_typed(part) for part in (content if isinstance(content, list) else [content])]
    results = [_result(part) for part in parts if part["type"] in _RESULTS]
    if role == "tool" and not results:
        return [_result({**turn, "result": content})]
    calls += [_call(part, lacks) for part in parts if part["type"] in _CALLS]
    rest = [part for part in parts if part["type"] not in (*_RESULTS, *_CALLS, *_THOUGHTS)]
    if results and not rest and not calls:
        return results
    said = _content(rest, role, lacks)
    message = _message(role, said or None if calls else said, calls)
    if name := as_str(turn.get("name")):
        message["name"] = name
    return [*results, message]


def _message(role: str, content: Any, calls: list[Object]) -> ChatMessage:
    return {"role": role, "content": content, **({"tool_calls": calls} if calls else {})}


def _typed(part: Any) -> Object:
    if not isinstance(part, dict):
        return {"type": "text", "text": None if part is None else show(part)}
    if as_str(part.get("type")):
        return part
    for key, kind in _KEYED_PARTS.items():
        if inner := as_dict(part.get(key)):
            return {"args": None, **inner, "type": kind}
    if part.get("thought") or "reasoningContent" in part:
        return {"type": "thinking"}
    return {**part, "type": "text" if "text" in part else "other"}


def _content(parts: list[Object], role: str, lacks: list[str]) -> Any:
    kept: list[Object] = []
    for part in parts:
        if part["type"] in _TEXTS:
            if (text := first(part, "text", "content", "refusal")) is not None:
                kept.append({"type": "text", "text": show(text)})
        elif url := _image_url(part):
            kept.append({"type": "image_url", "image_url": {"url": url}})
        else:
            lacks.append("a message has a part that is neither text nor an image that was kept")
            kept.append({"type": "text", "text": f"[{part['type']}]"})
    if any(part["type"] != "text" for part in kept):
        return kept
    # Citations and streaming split an assistant's text in mid-sentence.
    joint = "" if role == "assistant" else "\n"
    return joint.join(part["text"] for part in kept) if kept else None


def _image_url(part: Object) -> str:
    source = as_dict(first(part, "image_url", "source", "inline_data", "inlineData")) or part
    media = as_str(first(source, "mime_type", "media_type", "mimeType"))
    if "image" not in f"{part['type']} {media} {part.get('modality')}":
        return ""
    if media and (data := as_str(first(source, "data", "content"))):
        return f"data:{media};base64,{data}"
    return as_str(first(source, "url", "uri", "image_url"))


def _call(call: Object, lacks: list[str]) -> Object:
    inner = as_dict(call.get("function")) or call
    keys = ("arguments", "args", "input")
    arguments = first(inner, *keys)
    written = _written(
        tool_call(first(inner, "name", "toolName"), arguments, first(call, *_CALL_ID))
    )
    if inner.keys().isdisjoint(keys):
        lacks.append("a tool call lacks its arguments")
        del written["function"]["arguments"]
    elif is_cut_off(arguments):
        lacks.append("a tool call's arguments are cut off")
    return written


def _written(call: ToolCall) -> Object:
    function = {"name": call.name, "arguments": show(call.arguments)}
    return {**({"id": call.id} if call.id else {}), "type": "function", "function": function}


def _result(part: Object) -> ChatMessage:
    value = first(part, "response", "result", "output", "content")
    blocks = [_typed(block) for block in objects(value)]
    if blocks and len(blocks) == len(value) and all(_is_plain(block) for block in blocks):
        value = _content(blocks, "tool", [])
    message = _message("tool", None if value is None else show(value), [])
    if call_id := as_str(first(part, *_CALL_ID)):
        message["tool_call_id"] = call_id
    elif name := as_str(part.get("name")):
        message["name"] = name
    return message


def _is_plain(block: Object) -> bool:
    """A tool's own data may have a `text` too, and none of it may be lost."""
    return block["type"] in _TEXTS and block.keys() <= {"type", "text", "content", "cache_control"}
