"""Most tracers put only text, numbers and lists of them in an attribute. This recovers the rest."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from runback.providers.loose import Object, as_count, parse

_DIGITS = re.compile(r"[0-9]{1,18}")


def structured(value: Any) -> Any:
    """The object or list that a text spells in JSON. Anything else stays as it is."""
    return parse(value, value) if _opens_json(value) else value


def is_cut_off(value: Any) -> bool:
    """Whether it is text that is good JSON as far as it goes."""
    try:
        if _opens_json(value):
            msgspec.json.decode(value)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        return "truncated" in str(error)
    return False


def unquoted(value: Any) -> Any:
    """Text without the layers of JSON encoding around it."""
    while isinstance(value, str) and value.startswith('"') and (inner := parse(value)) is not None:
        value = inner
    return value


def count_of(value: Any) -> int | None:
    is_spelt = isinstance(value, str) and _DIGITS.fullmatch(value)
    is_whole = isinstance(value, float) and value.is_integer()
    return as_count(int(value) if is_spelt or is_whole else value)


def below(fields: Mapping[str, Any], prefix: str) -> Object:
    start = f"{prefix}."
    return {key[len(start) :]: value for key, value in fields.items() if key.startswith(start)}


def indexed(fields: Mapping[str, Any], prefix: str) -> dict[int, Object]:
    """The items of a list that was flattened to `prefix.N.field`, in order, by their index."""
    items: dict[int, Object] = {}
    for key, value in below(fields, prefix).items():
        index, _, field = key.partition(".")
        if _DIGITS.fullmatch(index):
            items.setdefault(int(index), {})[field] = value
    return dict(sorted(items.items()))


def first(fields: object, *keys: str) -> Any:
    if isinstance(fields, dict):
        for key in keys:
            if (value := fields.get(key)) is not None:
                return value
    return None


def _opens_json(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip()[:1] in ("{", "[")
