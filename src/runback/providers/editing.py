"""Asks a model the same thing in another way: with other settings or instructions, or elsewhere."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import urlsplit

from runback.providers.content import role_of
from runback.providers.conversation import with_system_message
from runback.providers.loose import Object, as_dict, objects, without

_GEMINI_TOP = (
    *("contents", "systemInstruction", "tools", "toolConfig", "safetySettings", "generationConfig"),
    *("cachedContent", "cacheControl", "continuationToken", "labels", "modelArmorConfig"),
    *("outputConfig", "serviceTier", "store"),
)
"""The fields of a request itself. Any other setting belongs in its `generationConfig`."""
_ROUTE = re.compile(
    r"(/v1[a-z\d]*)?(/chat/completions|/completions|/responses|/messages|/models/[^/]+:\w+)$"
)


def with_setting(dialect: str, body: Object, key: str, value: Any) -> Object:
    """A dot goes one level down, and null takes the key out."""
    path = key.split(".")
    if dialect.startswith("gemini") and path[0] not in (*_GEMINI_TOP, *body):
        path.insert(0, "generation_config" if "generation_config" in body else "generationConfig")
    return _with(body, path, value)


def _with(body: Object, path: list[str], value: Any) -> Object:
    if path[1:]:
        return {**body, path[0]: _with(as_dict(body.get(path[0])), path[1:], value)}
    return without(body, path[0]) if value is None else {**body, path[0]: value}


def with_instructions(dialect: str, body: Object, text: str) -> Object:
    if dialect.startswith("anthropic"):
        return {**body, "system": text}
    if dialect.startswith("gemini"):
        kept = without(body, "system_instruction")
        return {**kept, "systemInstruction": {"parts": [{"text": text}]}}
    if "messages" in body:
        return {**body, "messages": with_system_message(objects(body["messages"]), text)}
    turns = objects(body.get("input"))
    if "instructions" not in body and turns and role_of(turns[0]) == "system":
        return {**body, "input": with_system_message(turns, text)}
    return {**body, "instructions": text}


def at_endpoint(url: str, endpoint: str) -> str:
    """`endpoint` is a base URL as that provider's SDK takes it, with or without its version."""
    old, base = urlsplit(url), endpoint.rstrip("/")
    route = _ROUTE.search(old.path)
    version, rest = (route[1] or "", route[2]) if route else ("", old.path)
    is_versioned = urlsplit(base).path and (re.search(r"/v\d", base) or "completions" in rest)
    query = "&".join(pair for pair in old.query.split("&") if pair.startswith("alt="))
    return f"{base}{'' if is_versioned else version}{rest}{'?' * bool(query)}{query}"
