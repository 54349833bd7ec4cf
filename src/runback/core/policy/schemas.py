"""Checks an argument that a person has edited against what the tool accepts.

A tool describes its arguments in JSON Schema, or in annotations from which a schema was made. Where
it says nothing about a value, the edit must have the type that the agent gave. Only the keywords
that tool schemas use are read. Unlike in JSON Schema, 1.0 is not an integer, since Python would
pass the tool a float.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from runback.core.values.nodes import Path, Tree, format_path, tag_of

_TYPES = {
    "null": (type(None), "null"),
    "boolean": (bool, "true or false"),
    "integer": (int, "an integer"),
    "number": (float, "a number"),
    "string": (str, "text"),
    "array": (list, "a list"),
    "object": (dict, "an object"),
}
_NAMES = {cls: name for name, (cls, _) in _TYPES.items()}
_BOUNDS = (
    ("minimum", operator.ge, "at least"),
    ("maximum", operator.le, "at most"),
    ("exclusiveMinimum", operator.gt, "more than"),
    ("exclusiveMaximum", operator.lt, "less than"),
)
_LENGTH_BOUNDS = (("min", operator.ge, "at least"), ("max", operator.le, "at most"))
_CONSTRAINING_KEYWORDS = {"type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_MAX_DEPTH = 50


def parameters_of(tool: Tree) -> dict[str, Any]:
    """Returns the schema of the arguments from a tool's description in any provider's format."""
    for key in ("parameters", "input_schema", "inputSchema"):
        if isinstance(tool, dict) and isinstance(tool.get(key), dict):
            return dict(tool[key])
    return {}


def is_required(name: str, schema: dict[str, Any]) -> bool:
    """Whether a schema of all the arguments requires this one."""
    return name in _as_list(schema.get("required"))


def misfit(name: str, value: Tree, asked: Tree, schemas: list[dict[str, Any]]) -> str | None:
    """Returns why the argument cannot have this value, or None if it can.

    Each of `schemas` describes all of the arguments. `asked` is the value that the agent gave.
    """
    describing = [each for each in schemas if _constrains(_property(each, name))]
    for root in describing or [{}]:
        problems = _Validator(root).problems(value, asked, _property(root, name), (name,))
        if problem := next(problems, None):
            return problem
    return None


def _property(schema: dict[str, Any], name: str) -> Any:
    properties = schema.get("properties")
    if isinstance(properties, dict) and name in properties:
        return properties[name]
    return schema.get("additionalProperties")


def _constrains(schema: Any) -> bool:
    return isinstance(schema, dict) and not _CONSTRAINING_KEYWORDS.isdisjoint(schema)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _untagged(tree: Tree) -> Any:
    return tree.get("value") if tag_of(tree) else tree


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


class _Validator:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root

    def problems(
        self, tree: Tree, asked: Tree, schema: Any, path: Path, depth: int = 0
    ) -> Iterator[str]:
        # An enum's member is stored by its name, which a schema does not list.
        if depth > _MAX_DEPTH or tag_of(tree) == "enum":
            return
        value = _untagged(tree)
        place = format_path(path)
        if not _constrains(schema):
            schema = dict(schema) if isinstance(schema, dict) else {}
            if asked is not None:
                schema["type"] = _NAMES[type(_untagged(asked))]
        if value is None and schema.get("nullable") is True:
            return

        for part in [*self._referred_to(schema), *_as_list(schema.get("allOf"))]:
            yield from self.problems(tree, asked, part, path, depth + 1)
        if options := _as_list(schema.get("anyOf") or schema.get("oneOf")):
            found = [
                next(self.problems(tree, asked, each, path, depth + 1), None) for each in options
            ]
            if all(found):
                yield str(found[0])

        yield from _wrong_type(value, schema, place)
        yield from _out_of_range(value, schema, place)
        if isinstance(value, dict):
            yield from self._in_object(value, _untagged(asked), schema, path, depth + 1)
        elif isinstance(value, list):
            yield from self._in_list(value, _untagged(asked), schema, path, depth + 1)

    def _referred_to(self, schema: dict[str, Any]) -> list[Any]:
        if not str(schema.get("$ref")).startswith("#/"):
            return []
        target: Any = self._root
        for key in schema["$ref"].split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return [target]

    def _in_object(
        self, value: dict[str, Any], asked: Any, schema: dict[str, Any], path: Path, depth: int
    ) -> Iterator[str]:
        for name in _as_list(schema.get("required")):
            if isinstance(name, str) and name not in value:
                yield f"{format_path((*path, name))} is required"
        if "type" not in schema:
            # The schema that this one refers to, or one of its options, describes the fields.
            return
        for name, item in value.items():
            described = _property(schema, name)
            if described is False:
                yield f"{format_path(path)} has no field {name!r}"
            before = asked.get(name) if isinstance(asked, dict) else None
            if item != before or type(item) is not type(before) or isinstance(item, dict | list):
                yield from self.problems(item, before, described, (*path, name), depth)

    def _in_list(
        self, value: list[Any], asked: Any, schema: dict[str, Any], path: Path, depth: int
    ) -> Iterator[str]:
        if "type" not in schema:
            return
        leading = _as_list(schema.get("prefixItems"))
        earlier = asked if isinstance(asked, list) and asked else [None]
        for index, item in enumerate(value):
            described = leading[index] if index < len(leading) else schema.get("items")
            before = earlier[min(index, len(earlier) - 1)]
            yield from self.problems(item, before, described, (*path, index), depth)


def _wrong_type(value: Any, schema: dict[str, Any], place: str) -> Iterator[str]:
    # Gemini writes the names of types in capitals.
    allowed = [str(name).lower() for name in _as_list(schema.get("type"))]
    given = _NAMES[type(value)]
    fits = given in allowed or (given == "integer" and "number" in allowed)
    if allowed and not fits and all(name in _TYPES for name in allowed):
        expected = " or ".join(_TYPES[name][1] for name in allowed)
        found = repr(value) if given == "number" else _TYPES[given][1]
        yield f"{place} is {expected}, and the edit is {found}"
    choices = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
    if choices and not any(value == each and type(value) is type(each) for each in choices):
        yield f"{place} must be one of: {', '.join(map(repr, choices))}"


def _out_of_range(value: Any, schema: dict[str, Any], place: str) -> Iterator[str]:
    for keyword, holds, words in _BOUNDS:
        bound: Any = schema.get(keyword)
        if _is_number(value) and _is_number(bound) and not holds(value, bound):
            yield f"{place} must be {words} {bound}"
    if isinstance(value, str | list):
        unit = "Length" if isinstance(value, str) else "Items"
        for prefix, holds, words in _LENGTH_BOUNDS:
            bound = schema.get(prefix + unit)
            if _is_number(bound) and not holds(len(value), bound):
                yield f"{place} must have a length of {words} {bound}"
    pattern = schema.get("pattern")
    if isinstance(value, str) and isinstance(pattern, str):
        with suppress(re.error):
            if not re.search(pattern, value):
                yield f"{place} must match {pattern}"
