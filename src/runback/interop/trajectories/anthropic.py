"""Anthropic's content blocks and tools, and the parts of OpenAI's Responses, as chat completions
have them."""

from __future__ import annotations

from typing import Any, NamedTuple

from msgspec import Struct

from runback.interop.trajectories.dialogue import tool_call
from runback.interop.trajectories.shapes import shaped

_OWN_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
_TEXTS = ("text", "input_text", "output_text")


class _Text(Struct):
    text: str


class _ToolUse(Struct):
    name: str
    id: str | None = None
    input: Any = None


class Result(Struct):
    tool_use_id: str
    content: str | list[dict[str, Any]] | None = ""
    is_error: bool | None = False


class Content(NamedTuple):
    said: Any
    """Text, a list of parts if there is more than text, or None."""
    calls: list[dict[str, Any]]
    results: list[Result]
    thoughts: list[dict[str, Any]]


def split(content: str | list[dict[str, Any]] | None) -> Content:
    """OpenAI's own parts pass through."""
    if not isinstance(content, list):
        return Content(content, [], [], [])

    def of(*types: str) -> list[dict[str, Any]]:
        return [block for block in content if block.get("type") in types]

    uses = [shaped(block, _ToolUse) for block in of("tool_use")]
    return Content(
        said([block for block in content if block.get("type") not in _OWN_BLOCKS]),
        [tool_call(use.id, use.name, use.input) for use in uses],
        [shaped(block, Result) for block in of("tool_result")],
        of("thinking", "redacted_thinking"),
    )


def said(content: str | list[dict[str, Any]] | None) -> Any:
    if not isinstance(content, list):
        return content
    parts = list(map(_part, content))
    if all(part.get("type") == "text" for part in parts):
        return "\n".join(part["text"] for part in parts) if parts else None
    return parts


def _part(block: dict[str, Any]) -> dict[str, Any]:
    kind, source = block.get("type"), block.get("source")
    if kind in _TEXTS:
        return {"type": "text", "text": shaped(block, _Text).text}
    url = block.get("image_url") if kind == "input_image" else None
    if kind == "image" and isinstance(source, dict):
        inline = source.get("data") and f"data:{source.get('media_type')};base64,{source['data']}"
        url = source.get("url") or inline
    return {"type": "image_url", "image_url": {"url": url}} if url else block


def tool(given: dict[str, Any]) -> dict[str, Any]:
    """Also takes OpenAI's tools, with or without their wrapper."""
    schema = given.get("input_schema") or given.get("parameters")
    if "function" in given or "name" not in given:
        return given
    described = {
        "name": given["name"],
        "description": given.get("description"),
        "parameters": schema,
    }
    return {"type": "function", "function": {k: v for k, v in described.items() if v is not None}}


def is_in(turn: dict[str, Any]) -> bool:
    blocks = turn.get("content")
    return isinstance(blocks, list) and any(block.get("type") in _OWN_BLOCKS for block in blocks)
