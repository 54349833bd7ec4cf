"""Reading JSON of unknown shape: a value of the wrong type reads as an empty one."""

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


def total(*counts: object) -> int:
    """The sum of counts that a provider leaves out when they are zero."""
    return sum(as_count(count) or 0 for count in counts)


def without(value: Object, *keys: str) -> Object:
    return {key: item for key, item in value.items() if key not in keys}


def parse(text: str, default: object = None) -> Any:
    # Unlike `json`, msgspec lets no NaN or lone surrogate through to those who store the result.
    try:
        return msgspec.json.decode(text)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return default


def show(value: object) -> str:
    """A string as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False)
    except (ValueError, RecursionError):
        return "[too large to show]"
