"""Compiles the Common Expression Language (CEL), and evaluates conditions on a call's arguments.

The CEL library is slow to import, so it is loaded only if a policy or a check needs it.
"""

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
    """A condition is invalid, or gave neither true nor false."""


def check(condition: str) -> None:
    """Raises `ConditionError` if the condition is not valid CEL."""
    _program(condition)


def evaluate(condition: str, arguments: dict[str, Any]) -> bool:
    """A condition refers to each argument by its name, and to all of them as `args`."""
    import celpy

    program = _program(condition)
    try:
        plain = {name: _to_json(value) for name, value in arguments.items() if name in condition}
        variables = {name: celpy.adapter.json_to_cel(value) for name, value in plain.items()}
        if re.search(r"\bargs\b", condition) and "args" not in variables:
            variables["args"] = celpy.adapter.json_to_cel(_to_json(arguments))
        result = program.evaluate(
            {name: value for name, value in variables.items() if name.isidentifier()}
        )
    except Exception as problem:
        # The library's message is not passed on, because it quotes the unredacted arguments.
        message = str(problem.args[0]) if problem.args else ""
        if missing := _MISSING.match(message):
            raise ConditionError(_describe_missing(missing[1], arguments)) from None
        raise ConditionError("it does not fit the arguments' types") from None
    if not isinstance(result, bool | celpy.celtypes.BoolType):
        raise ConditionError("it gives neither true nor false")
    return bool(result)


def _describe_missing(name: str, arguments: dict[str, Any]) -> str:
    close = difflib.get_close_matches(name, arguments, n=1)
    known = f"did you mean {close[0]}?" if close else f"the arguments are: {', '.join(arguments)}"
    return f"there is no {name} ({known})"


def _to_json(value: Any) -> Any:
    def convert_unknown(unknown: Any) -> Any:
        return vars(unknown) if hasattr(unknown, "__pydantic_fields_set__") else str(unknown)

    builtins = msgspec.to_builtins(
        value, builtin_types=(Decimal,), enc_hook=convert_unknown, str_keys=True
    )
    return msgspec.json.decode(msgspec.json.Encoder(decimal_format="number").encode(builtins))


@functools.lru_cache(maxsize=256)
def _program(condition: str) -> Any:
    return program_of(syntax_tree(condition), {})


@functools.lru_cache(maxsize=256)
def syntax_tree(text: str) -> Any:
    """Parses CEL, and raises `ConditionError` if it is not valid."""
    import celpy

    try:
        return _environment().compile(text)
    except celpy.celparser.CELParseError as problem:
        place = f" at column {problem.column}" if (problem.column or 0) > 0 else ""
        raise ConditionError(f"it is not valid CEL{place}") from None


def program_of(tree: Any, functions: dict[str, Callable[..., Any]]) -> Any:
    """Returns a program that can call these functions besides those of CEL."""
    import celpy

    # `Environment.program` keeps the program in the environment, which threads share.
    return celpy.InterpretedRunner(_environment(), tree, _relations() | functions)


@functools.cache
def _environment() -> Any:
    import celpy

    recursion_limit = sys.getrecursionlimit()
    try:
        return celpy.Environment()
    finally:
        # The library raises the recursion limit, and the agent must not see that change.
        sys.setrecursionlimit(recursion_limit)


def _relations() -> dict[str, Any]:
    """Operators that can compare an integer with a float. The library's own cannot."""
    import celpy

    def compare_numbers(
        compare: Callable[[Any, Any], bool], default: Any, left: Any, right: Any
    ) -> Any:
        kinds = {type(left), type(right)}
        if kinds == {celpy.celtypes.IntType, celpy.celtypes.DoubleType}:
            return celpy.celtypes.BoolType(compare(float(left), float(right)))
        return default(left, right)

    base = celpy.evaluation.base_functions
    # The library reads an operator's name when it reports an error.
    return {
        name: functools.wraps(compare)(functools.partial(compare_numbers, compare, base[name]))
        for name, compare in _RELATIONS.items()
    }
