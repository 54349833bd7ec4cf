"""Reads JSON of unknown shape. A value of the wrong type reads as an empty value."""

from __future__ import annotations

import json
from typing import Any

import msgspec

Object = dict[str, Any]


def as_dict(value: object) -> Object:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_str(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: object) -> int | None:
    # `True` is an int too, and a database column holds no more than 63 bits.
    return value if type(value) is int and 0 <= value < 2**63 else None


def objects(value: object) -> list[Object]:
    return [item for item in as_list(value) if isinstance(item, dict)]


def first(fields: object, *keys: str) -> Any:
    """Returns the value of the first of the keys that is present and not null."""
    if isinstance(fields, dict):
        for key in keys:
            value = fields.get(key)
            if value is not None:
                return value
    return None


def total(*counts: object) -> int:
    """Adds up counts that a provider leaves out when they are zero."""
    return sum(as_count(count) or 0 for count in counts)


def without(value: Object, *keys: str) -> Object:
    return {key: item for key, item in value.items() if key not in keys}


def parse(text: str, default: object = None) -> Any:
    # Unlike `json`, msgspec refuses NaN and lone surrogates, which could not be stored.
    try:
        return msgspec.json.decode(text)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return default


def show(value: object) -> str:
    """Returns a string unchanged, and any other value as JSON."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False)
    except (ValueError, RecursionError):
        return "[too large to show]"


def structured(value: Any) -> Any:
    """Parses text that is a JSON object or list. Any other value is returned unchanged."""
    return parse(value, value) if _starts_like_json(value) else value


def is_truncated(value: Any) -> bool:
    """Whether the value is text that starts as valid JSON but ends too early."""
    if not _starts_like_json(value):
        return False
    try:
        msgspec.json.decode(value)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        return "truncated" in str(error)
    return False


def _starts_like_json(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip()[:1] in ("{", "[")
