"""Conditions on a call's arguments, in CEL. The library is loaded only if a policy has one."""

from __future__ import annotations

import difflib
import functools
import operator
import re
import sys
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec

_RELATIONS = {
    "_<_": operator.lt,
    "_<=_": operator.le,
    "_==_": operator.eq,
    "_>_": operator.gt,
    "_>=_": operator.ge,
    "_!=_": operator.ne,
}
_MISSING = re.compile(r"(?:undeclared reference to|no such member in mapping:) '([^']*)'")


class ConditionError(Exception):
    """The condition gave neither true nor false."""


def check(condition: str) -> None:
    _program(condition)


def evaluate(condition: str, arguments: dict[str, Any]) -> bool:
    """Each argument goes by its name, and all of them by `args`."""
    import celpy

    program = _program(condition)
    try:
        plain = {name: _plain(value) for name, value in arguments.items() if name in condition}
        given = {name: celpy.adapter.json_to_cel(value) for name, value in plain.items()}
        if re.search(r"\bargs\b", condition) and "args" not in given:
            given["args"] = celpy.adapter.json_to_cel(_plain(arguments))
        answer = program.evaluate({k: v for k, v in given.items() if k.isidentifier()})
    except Exception as problem:
        # The library's message quotes the arguments, which belong in no receipt.
        missing = _MISSING.match(str(problem.args[0]) if problem.args else "")
        raise ConditionError(
            _no_such(missing[1], arguments) if missing else "it does not fit the arguments' types"
        ) from None
    if not isinstance(answer, bool | celpy.celtypes.BoolType):
        raise ConditionError("it gives neither true nor false")
    return bool(answer)


def _no_such(name: str, arguments: dict[str, Any]) -> str:
    close = difflib.get_close_matches(name, arguments, n=1)
    known = f"did you mean {close[0]}?" if close else f"the arguments are: {', '.join(arguments)}"
    return f"there is no {name} ({known})"


def _plain(value: Any) -> Any:
    def opened(unknown: Any) -> Any:
        return vars(unknown) if hasattr(unknown, "__pydantic_fields_set__") else str(unknown)

    built = msgspec.to_builtins(value, builtin_types=(Decimal,), enc_hook=opened, str_keys=True)
    return msgspec.json.decode(msgspec.json.Encoder(decimal_format="number").encode(built))


@functools.lru_cache(maxsize=256)
def _program(condition: str) -> Any:
    import celpy

    depth = sys.getrecursionlimit()
    try:
        environment = celpy.Environment()
        return environment.program(environment.compile(condition), _relations())
    except celpy.celparser.CELParseError as problem:
        place = f" at column {problem.column}" if (problem.column or 0) > 0 else ""
        raise ConditionError(f"it is not valid CEL{place}") from None
    finally:
        # The library raises the limit, which the agent would see.
        sys.setrecursionlimit(depth)


def _relations() -> dict[str, Any]:
    """CEL compares whole numbers with fractions, and the library does not."""
    import celpy

    def mixed(compare: Callable[[Any, Any], bool], otherwise: Any, left: Any, right: Any) -> Any:
        kinds = {type(left), type(right)}
        if kinds == {celpy.celtypes.IntType, celpy.celtypes.DoubleType}:
            return celpy.celtypes.BoolType(compare(float(left), float(right)))
        return otherwise(left, right)

    base = celpy.evaluation.base_functions
    return {name: functools.partial(mixed, how, base[name]) for name, how in _RELATIONS.items()}
