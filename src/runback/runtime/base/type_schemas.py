"""Turns a function's annotations into JSON Schema, against which edited approvals are checked."""

from __future__ import annotations

import inspect
import sys
import typing
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import msgspec


def schemas_of(function: Callable[..., Any], names: Iterable[str]) -> list[dict[str, Any]]:
    """Returns a schema for each of these parameters whose annotation can be converted."""
    found = []
    for name in names:
        # An annotation is the user's code: it may name what was never imported, or be any object.
        with suppress(Exception):
            found.append(_schema_of(function, name))
    return found


def _schema_of(function: Callable[..., Any], name: str) -> dict[str, Any]:
    parameter = inspect.signature(function).parameters[name]
    if parameter.annotation is parameter.empty:
        raise LookupError(name)
    # Each annotation is resolved alone, so that a broken one does not affect the others.
    holder = SimpleNamespace(__annotations__={name: parameter.annotation})
    module_names = getattr(inspect.unwrap(function), "__globals__", {})
    annotation: Any = typing.get_type_hints(holder, module_names, include_extras=True)[name]
    if parameter.kind is parameter.VAR_POSITIONAL:
        annotation = list[annotation]
    elif parameter.default is None:
        annotation = annotation | None

    schema = _without_free_text(_json_schema(annotation))
    definitions = schema.pop("$defs", {})
    return {"properties": {name: schema}, "$defs": definitions}


def _without_free_text(schema: Any) -> Any:
    """A schema is stored without redaction, and a default or an example may be a secret."""
    if isinstance(schema, list):
        return [_without_free_text(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs"):
            kept[keyword] = {name: _without_free_text(each) for name, each in value.items()}
        elif keyword not in ("default", "description", "examples", "title"):
            kept[keyword] = _without_free_text(value)
    return kept


def _json_schema(annotation: Any) -> dict[str, Any]:
    """Prefers pydantic if it is loaded, since msgspec ignores pydantic's models and constraints."""
    if "pydantic" in sys.modules and "msgspec" not in repr(annotation):
        with suppress(Exception):
            return dict(sys.modules["pydantic"].TypeAdapter(annotation).json_schema())
    return msgspec.json.schema(annotation)
