"""Compares a Python call with a model's tool call, and its result with what the model was told."""

from __future__ import annotations

import ast
import dataclasses
import datetime as dt
import dis
import enum
import functools
import inspect
import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import PurePath
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NamedTuple

from runback.capture.functions.search import parameters_of
from runback.core.codec.classes import attributes_of
from runback.runtime.base.interception import Invocation
from runback.runtime.extensions.memory.objects import CONTENTS, is_users_object, read_attributes
from runback.runtime.extensions.memory.usage import usage_of

_MAX_DEPTH = 20
_MAX_PARSED = 1_000_000
_AWAITING = {
    "GET_AWAITABLE",
    "SEND",
    "YIELD_VALUE",
    "RESUME",
    "JUMP_BACKWARD_NO_INTERRUPT",
    "END_SEND",
}
_TESTING = ("POP_TOP", "POP_JUMP", "TO_BOOL", "UNARY_NOT")


class ArgumentMatch(NamedTuple):
    """Where a Python call has the model's arguments."""

    parameters: frozenset[str]
    """The parameters that hold the model's arguments."""
    is_by_name: bool
    """Whether each argument is a parameter or keyword of its own, under the model's name."""


def bound_arguments(invocation: Invocation) -> dict[str, Any]:
    """Returns the call's arguments by name, with those of `**kwargs` spread out."""
    code = invocation.function.__code__
    bound = dict(zip(code.co_varnames[: code.co_argcount], invocation.args, strict=False))
    if code.co_flags & inspect.CO_VARARGS:
        rest = code.co_varnames[len(parameters_of(code))]
        bound[rest] = invocation.args[code.co_argcount :]
    return bound | invocation.kwargs


def with_arguments(invocation: Invocation, arguments: dict[str, Any]) -> Invocation:
    """Returns the same call with these arguments replaced, by position or by keyword."""
    function, args, kwargs, _ = invocation
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    values = [arguments.get(name, value) for name, value in zip(positional, args, strict=False)]
    named = {name: value for name, value in arguments.items() if name not in positional}
    return invocation._replace(args=(*values, *args[len(positional) :]), kwargs=kwargs | named)


def objects_used(invocation: Invocation, from_model: frozenset[str]) -> dict[str, Any]:
    """Returns the objects that a tool works on, apart from the arguments that the model gave.

    Such an object may be `self`, be bound by a partial, or lie in the function's closure.
    """
    function = invocation.function
    code = function.__code__
    used = usage_of(code).variables.difference(from_model)
    # Plain values among the other arguments are often ids of the call, made by a framework.
    objects = {
        name: value
        for name, value in bound_arguments(invocation).items()
        if name in used and (name == "self" or is_users_object(value))
    }
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        value = read_attributes(cell).get(CONTENTS)
        if type(value) is str or is_users_object(value):
            objects[name] = value
    return objects


def match(
    asked: dict[str, Any], bound: dict[str, Any], *, by_position: bool
) -> ArgumentMatch | None:
    """Finds the model's arguments among a Python call's. Returns None if any is missing.

    `by_position` also accepts the model's values under other names.
    """
    if all(key in bound and is_same(value, bound[key]) for key, value in asked.items()):
        return ArgumentMatch(frozenset(asked), is_by_name=True)
    for name, value in bound.items():
        if name not in ("self", "cls") and is_same(asked, value):
            return ArgumentMatch(frozenset([name]), is_by_name=False)
    if not by_position:
        return None
    holders = set()
    for value in asked.values():
        holder = next((name for name, given in bound.items() if _holds(given, value)), None)
        if holder is None:
            return None
        holders.add(holder)
    return ArgumentMatch(frozenset(holders), is_by_name=False)


def _holds(given: Any, asked: Any) -> bool:
    if is_same(asked, given):
        return True
    return type(given) is tuple and any(is_same(asked, item) for item in given)


def is_same(asked: Any, given: Any) -> bool:
    """Whether `given` is the model's JSON value, or what a framework converts that value to."""
    if isinstance(given, enum.Enum):
        return is_same(asked, given.value) or asked == given.name
    if type(asked) is dict:
        fields = _fields_of(given)
        return fields is not None and all(
            key in fields and is_same(value, fields[key]) for key, value in asked.items()
        )
    if type(asked) is list:
        if isinstance(given, set | frozenset):
            return all(any(is_same(value, item) for item in given) for value in asked)
        is_sequence = isinstance(given, list | tuple) and len(given) == len(asked)
        return is_sequence and all(map(is_same, asked, given))
    if type(asked) is type(given):
        return bool(asked == given or (type(asked) is str and asked.strip() == given))
    with suppress(ValueError, ArithmeticError, TypeError):
        return _is_converted(asked, given)
    return False


def _is_converted(asked: Any, given: Any) -> bool:
    if isinstance(given, bool):
        return str(asked).lower() in (str(given).lower(), str(int(given)))
    if isinstance(given, int | float | Decimal):
        return float(asked) == float(given)
    if isinstance(given, dt.date | dt.time):
        return type(given).fromisoformat(asked) == given
    if isinstance(given, PurePath | uuid.UUID):
        return type(given)(asked) == given
    if isinstance(given, str):
        return str(asked) == given
    if type(asked) is str and asked[:1] in ("{", "["):
        return is_same(json.loads(asked), given)
    return asked is None and given is None


def _fields_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    is_model = hasattr(type(value), "__pydantic_fields_set__")
    if is_model or isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        return dict(vars(value)) if is_model else attributes_of(value)
    return None


def mentions_tool(bound: dict[str, Any], tool: str) -> bool:
    """Whether an argument is the tool's name, as in a call of a dispatcher or a logger."""
    values = list(bound.values())
    for value in bound.values():
        if type(value) is dict:
            values.append(value.get("name"))
    return any(type(value) is str and value == tool for value in values)


def is_result_used(caller: FrameType | None) -> bool:
    """Whether the caller keeps the result. A logger's is dropped, and a check's is only tested."""
    return caller is None or _is_used(caller.f_code, caller.f_lasti)


@functools.lru_cache(maxsize=256)
def _is_used(code: CodeType, offset: int) -> bool:
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset and instruction.opname not in _AWAITING:
            return not instruction.opname.startswith(_TESTING)
    return True


def is_rendering(told: str, result: Any) -> bool:
    """Whether the model was told this very result: as text, as JSON, or as an only field."""
    plain = _plain(result, 0)
    with suppress(Exception):
        if told.strip() in (str(result).strip(), repr(result)):
            return True
    parsed = _parsed(told)
    if type(parsed) is dict and len(parsed) == 1:
        (only_field,) = parsed.values()
        if _plain(only_field, 0) == plain:
            return True
    return bool(_plain(parsed, 0) == plain)


def is_quoted(told: str, result: Any) -> bool:
    """Whether what the model was told holds every text and number in this result."""
    stripped = (str(leaf).strip() for leaf in _leaves(_plain(result, 0)))
    texts = [text for text in stripped if text]
    return bool(texts) and all(_is_in(text, told) for text in texts)


def _is_in(text: str, told: str) -> bool:
    # Long output is often shortened in the middle.
    start = text[:200]
    return start in told or json.dumps(start)[1:-1] in told


def _parsed(text: str) -> Any:
    parsers: list[Callable[[str], Any]] = [json.loads]
    if len(text) < _MAX_PARSED:
        parsers.append(ast.literal_eval)
    for parse in parsers:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return text


def _plain(value: Any, depth: int) -> Any:
    """Converts a value roughly as JSON would."""
    if value is None or isinstance(value, str | int | float) or depth > _MAX_DEPTH:
        return value
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if (fields := _fields_of(value)) is not None:
        return {str(key): _plain(item, depth + 1) for key, item in fields.items()}
    with suppress(Exception):
        return str(value)
    return None


def _leaves(plain: Any) -> Iterator[Any]:
    if isinstance(plain, dict | list):
        for item in plain.values() if isinstance(plain, dict) else plain:
            yield from _leaves(item)
    elif isinstance(plain, str | int | float) and not isinstance(plain, bool):
        yield plain
