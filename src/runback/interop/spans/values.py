"""Recovers structure from span attributes, in which most tracers put only text and numbers."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from runback.providers.loose import Object, as_count, parse, structured

_DIGITS = re.compile(r"[0-9]{1,18}")
_MAX_LITERAL = 1 << 21
"""Python's parser can take a hundred times the memory of its text."""
_UNDERSCORED = re.compile(r"_([a-z])")


def unquoted(value: Any) -> Any:
    """Removes the layers of JSON encoding around a text."""
    while isinstance(value, str) and value.startswith('"'):
        inner = parse(value)
        if inner is None:
            break
        value = inner
    return value


def literal(value: Any) -> Any:
    """Parses text that is a list or a dict, in JSON or as Python prints it. Nothing is executed."""
    value = structured(value)
    if not isinstance(value, str) or not value.startswith(("{", "[")) or len(value) > _MAX_LITERAL:
        return value
    # NumPy puts a line break, and no comma, between the items of an array.
    text = value.replace("}\n", "},")
    try:
        with warnings.catch_warnings(action="ignore"):
            return parse(json.dumps(ast.literal_eval(text)), value)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def count_of(value: Any) -> int | None:
    """Reads a count, which may be written as text or as a float."""
    is_digits = isinstance(value, str) and _DIGITS.fullmatch(value)
    is_integer = isinstance(value, float) and value.is_integer()
    return as_count(int(value) if is_digits or is_integer else value)


def with_prefix(fields: Mapping[str, Any], prefix: str) -> Object:
    """Returns the fields whose keys start with `prefix.`, under the rest of their keys."""
    start = f"{prefix}."
    return {key[len(start) :]: value for key, value in fields.items() if key.startswith(start)}


def indexed(fields: Mapping[str, Any], prefix: str) -> dict[int, Object]:
    """Returns the items of a list that was flattened to `prefix.N.field`, in order, by index."""
    items: dict[int, Object] = {}
    for key, value in with_prefix(fields, prefix).items():
        index, _, field = key.partition(".")
        if _DIGITS.fullmatch(index):
            items.setdefault(int(index), {})[field] = value
    return dict(sorted(items.items()))


def camel_case(key: str) -> str:
    return _UNDERSCORED.sub(lambda match: match[1].upper(), key)
