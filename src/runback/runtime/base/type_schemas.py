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
    """A schema for each of these arguments whose annotation can be read as one."""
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
    alone = SimpleNamespace(__annotations__={name: parameter.annotation})
    module_names = getattr(inspect.unwrap(function), "__globals__", {})
    annotation: Any = typing.get_type_hints(alone, module_names, include_extras=True)[name]
    if parameter.kind is parameter.VAR_POSITIONAL:
        annotation = list[annotation]
    elif parameter.default is None:
        annotation = annotation | None

    schema = _without_prose(_described(annotation))
    definitions = schema.pop("$defs", {})
    return {"properties": {name: schema}, "$defs": definitions}


def _without_prose(schema: Any) -> Any:
    """It is stored without redaction, and a default or an example may be a secret."""
    if isinstance(schema, list):
        return [_without_prose(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs"):
            kept[keyword] = {name: _without_prose(each) for name, each in value.items()}
        elif keyword not in ("default", "description", "examples", "title"):
            kept[keyword] = _without_prose(value)
    return kept


def _described(annotation: Any) -> dict[str, Any]:
    """msgspec passes over pydantic's models and constraints, so pydantic is asked if it is here."""
    if "pydantic" in sys.modules and "msgspec" not in repr(annotation):
        with suppress(Exception):
            return dict(sys.modules["pydantic"].TypeAdapter(annotation).json_schema())
    return msgspec.json.schema(annotation)
