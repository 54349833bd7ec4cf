"""Edits a model request for a fork: its settings, its instructions or its endpoint."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import urlsplit

from runback.providers import bedrock_converse, gemini_interactions, ollama
from runback.providers.content import role_of
from runback.providers.conversation import with_system_message
from runback.providers.loose import Object, as_dict, objects, without

_GEMINI_REQUEST_KEYS = (
    "contents",
    "systemInstruction",
    "tools",
    "toolConfig",
    "safetySettings",
    "generationConfig",
    "cachedContent",
    "cacheControl",
    "continuationToken",
    "labels",
    "modelArmorConfig",
    "outputConfig",
    "serviceTier",
    "store",
)
"""The top-level fields of a Gemini request. Any other setting belongs in `generationConfig`."""
_ROUTE = re.compile(
    r"(/v1[a-z\d]*)?(/chat/completions|/completions|/responses|/messages|/models/[^/]+:\w+"
    r"|/interactions|/api/chat|/api/generate|/model/[^/]+/(?:converse|invoke)[a-z-]*)$"
)


def with_setting(provider: str, body: Object, key: str, value: Any) -> Object:
    """Returns the body with one setting changed. `a.b` is a nested key, and None removes a key."""
    path = key.split(".")
    if provider.startswith("bedrock"):
        path = bedrock_converse.setting_path(provider, body, path)
    if provider.startswith("ollama") and path[0] not in ollama.REQUEST_KEYS:
        path.insert(0, "options")
    if provider == "gemini.interactions" and path[0] not in gemini_interactions.REQUEST_KEYS:
        path.insert(0, "generation_config")
    if provider == "gemini.generate" and path[0] not in (*_GEMINI_REQUEST_KEYS, *body):
        path.insert(0, "generation_config" if "generation_config" in body else "generationConfig")
    return _with(body, path, value)


def _with(body: Object, path: list[str], value: Any) -> Object:
    key, *rest = path
    if rest:
        return {**body, key: _with(as_dict(body.get(key)), rest, value)}
    return without(body, key) if value is None else {**body, key: value}


def with_instructions(provider: str, body: Object, text: str) -> Object:
    if provider in ("bedrock.converse", "bedrock.nova"):
        return {**body, "system": [{"text": text}]}
    if "anthropic" in provider:
        return {**body, "system": text}
    if provider == "ollama.generate":
        return {**body, "system": text}
    if provider == "gemini.interactions":
        return {**body, "system_instruction": text}
    if provider == "gemini.generate":
        kept = without(body, "system_instruction")
        return {**kept, "systemInstruction": {"parts": [{"text": text}]}}
    if "messages" in body:
        return {**body, "messages": with_system_message(objects(body["messages"]), text)}
    turns = objects(body.get("input"))
    if "instructions" not in body and turns and role_of(turns[0]) == "system":
        return {**body, "input": with_system_message(turns, text)}
    return {**body, "instructions": text}


def at_endpoint(url: str, endpoint: str) -> str:
    """Returns the URL of the same call at another server.

    `endpoint` is a base URL as the provider's SDK takes it, with or without the API's version.
    """
    old = urlsplit(url)
    base = endpoint.rstrip("/")
    version = ""
    route = old.path
    if match := _ROUTE.search(old.path):
        version = match[1] or ""
        route = match[2]
    # OpenAI's SDK takes the version as part of the base URL, whatever that version is called.
    if urlsplit(base).path and (re.search(r"/v\d", base) or "completions" in route):
        version = ""
    # Gemini's `alt` selects the kind of stream. Other parameters may hold the old server's key.
    query = "&".join(pair for pair in old.query.split("&") if pair.startswith("alt="))
    new_url = base + version + route
    return f"{new_url}?{query}" if query else new_url
