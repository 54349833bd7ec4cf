"""Checks that are written as a CEL expression over the run.

What was not measured is left undefined. CEL then gives a verdict only if the rest of the expression
decides it, as in `false && cost < 1`.
"""

from __future__ import annotations

import difflib
import functools
import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from runback.core import expressions
from runback.core.codec import Tree
from runback.core.errors import Error
from runback.core.redaction import has_marker
from runback.experiments.checks import run_data
from runback.experiments.checks.judgement import Judgement, broken
from runback.experiments.checks.run_data import Call, Described
from runback.store import Store

_FUNCTIONS = {
    "called": 'called("refund") or called("refund", {"cents": 200})',
    "count": 'count("refund") or count("refund", {"order": "A1"})',
    "in_order": 'in_order("get_order", "refund")',
    "only_after": 'only_after("refund", "get_order")',
}
"""Each function, with an example of its use."""
_EXAMPLE_VALUES: dict[str, Any] = {
    "calls": [],
    "effects": [],
    "tools": [],
    "answer": "1",
    "status": "",
    "tags": {},
    "cost": 1.5,
    "tokens": 7,
    "steps": 5,
    "model_calls": 2,
    "seconds": 2.5,
    "run": {},
}
"""Each variable, with a value of its type."""
NAMES = frozenset(_FUNCTIONS | _EXAMPLE_VALUES)

_MACROS = ("all", "exists", "exists_one", "filter", "map")
_OWN_TYPES = ("bool", "double", "int", "list", "map", "string", "type", "null_type")
_LOOKUPS = ("member_dot", "member_index")
_MAX_LENGTH = 4000
_INT64 = range(-(2**63), 2**63)
_HINT = """Write it like: called("refund", {"cents": 200}) && !called("cancel") && cost < 0.05"""
_ABSENT = {
    "cost": "the run's cost, which is not known (a model's price can be set in [prices])",
    "tokens": "the run's tokens, which were not all counted",
    "seconds": "the run's duration, which was not measured",
    "answer": "the final answer, which the run does not have",
}


@functools.lru_cache(maxsize=256)
def validate(text: str) -> None:
    """Raises an error for each mistake that can be found without a run."""
    try:
        if len(text) > _MAX_LENGTH:
            raise Error(f"it has over {_MAX_LENGTH:,} characters", "Use a command instead.")
        _check_names(expressions.syntax_tree(text), {})
        _check_types(text)
    except (Error, expressions.ConditionError) as problem:
        cause, hint = str(problem), _HINT
        if isinstance(problem, Error):
            cause, hint = problem.message, problem.hint or _HINT
        raise Error(f"The expression `{text[:200]}` cannot be used: {cause}.", hint) from None
    except RecursionError:
        raise Error("The expression is nested too deeply.", "Use a command instead.") from None


def _check_names(node: Any, bound: dict[str, bool]) -> None:
    """`bound` has the variables of the macros around this node, each with whether it is a call."""
    from celpy.evaluation import base_functions

    children = node.children
    if node.data == "ident" and children[0] not in _OWN_TYPES:
        _require_known(children[0], [*_EXAMPLE_VALUES, *bound], "variable")
    elif node.data == "ident_arg" and children[0] in ("has", "dyn"):
        if len(children) < 2 or len(children[1].children) != 1:
            raise Error(f"{children[0]} takes one field", "Write it like: has(tags.queue)")
    elif node.data == "ident_arg" and children[0] not in base_functions:
        _require_known(children[0], _FUNCTIONS, "function")
    elif node.data == "member_dot" and _is_call(children[0], bound):
        _require_known(children[1], Call._fields, "field of a call")
    elif node.data == "member_dot_arg":
        methods = [*_MACROS, *filter(str.isidentifier, base_functions), "lowerAscii"]
        _require_known(children[1], methods, "method")
        if children[1] in _MACROS:
            arguments = children[2].children if len(children) > 2 else []
            if len(arguments) != 2 or _only(arguments[0]).data != "ident":
                hint = f'Write it like: calls.{children[1]}(c, c.name == "refund")'
                raise Error(f"{children[1]} takes a name and an expression", hint)
            _check_names(children[0], bound)
            name = str(_only(arguments[0]).children[0])
            _check_names(arguments[1], bound | {name: _is_list_of_calls(children[0])})
            return
    for child in children:
        if hasattr(child, "children"):
            _check_names(child, bound)


def _only(node: Any) -> Any:
    """Skips the rules of the grammar that only wrap one other rule."""
    while len(node.children) == 1 and hasattr(node.children[0], "children"):
        node = node.children[0]
    return node


def _is_list_of_calls(node: Any) -> bool:
    node = _only(node)
    if node.data == "member_dot_arg" and node.children[1] == "filter":
        return _is_list_of_calls(node.children[0])
    return node.data == "ident" and node.children[0] in ("calls", "effects")


def _is_call(node: Any, bound: dict[str, bool]) -> bool:
    node = _only(node)
    if node.data == "member_index":
        return _is_list_of_calls(node.children[0])
    return node.data == "ident" and bound.get(node.children[0], False)


def _require_known(name: str, known: Collection[str], what: str) -> None:
    if name in known:
        return
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The choices are: {', '.join(known)}."
    if what == "variable" and not close:
        hint += ' Text needs quotes, as in called("refund").'
    raise Error(f"there is no {what} named {name}", hint)


def _check_types(text: str) -> None:
    """Tries each operand of `&&` and `||` on examples, since they hide each other's errors."""
    import celpy

    variables = {name: _to_cel(value) for name, value in _EXAMPLE_VALUES.items()}
    functions = _Calls([], set()).functions()
    for operand in _operands(expressions.syntax_tree(text)):
        try:
            result = expressions.program_of(operand, functions).evaluate(variables)
        except (celpy.evaluation.CELEvalError, TypeError) as problem:
            if "match error" in problem.args:
                hint = "Escape the signs that are meant as text, or use contains."
                raise Error("the pattern is not a valid regular expression", hint) from None
            # The examples have no keys or items, so an error in a lookup is due to them.
            has_lookup = any(operand.find_pred(lambda node: node.data in _LOOKUPS))
            if has_lookup or not (isinstance(problem, TypeError) or TypeError in problem.args):
                continue
            hint = "cost, seconds, tokens, steps and model_calls are numbers, and answer is text."
            raise Error("it combines values of the wrong types", hint) from None
        if not isinstance(result, bool | celpy.celtypes.BoolType):
            raise Error("it gives neither true nor false", _HINT)


def _operands(node: Any) -> Iterator[Any]:
    inner = _only(node)
    if inner.data in ("conditionalor", "conditionaland"):
        for child in inner.children:
            yield from _operands(child)
    else:
        yield node


def evaluate(text: str, run: Described, store: Store | None) -> Judgement:
    import celpy

    if run["kept"] == "erased":
        return broken("needs the run's steps, which were erased")
    wanted = {str(node.children[0]) for node in expressions.syntax_tree(text).find_data("ident")}
    calls = run_data.tool_calls(run)
    values = _values(run, calls, store, wanted)
    variables = {name: _to_cel(value) for name, value in values.items() if value is not None}
    lookup = _Calls(calls, run_data.offered_tools(run))
    try:
        program = expressions.program_of(expressions.syntax_tree(text), lookup.functions())
        result = program.evaluate(variables)
    except Error as error:
        return broken(f"cannot be used: {error.message}")
    except (celpy.evaluation.CELEvalError, TypeError) as problem:
        absent = [f"needs {_ABSENT[name]}" for name in sorted(values.keys() - variables.keys())]
        return broken(next(iter(lookup.problems + absent), _describe(problem)))
    if not isinstance(result, bool | celpy.celtypes.BoolType):
        return broken("gives neither true nor false")
    return Judgement("pass" if result else "fail")


def _describe(problem: Exception) -> str:
    """The library's own message is not passed on, because it may quote the whole run."""
    missing = re.match(r"no such member in mapping: '(\w+)'", str(problem.args[0]))
    if missing:
        return f"needs the key {missing[1]}, which a value in this run lacks"
    return "does not fit this run: a key or an item is missing, or a value has another type"


def _values(
    run: Described, calls: list[Call], store: Store | None, wanted: set[str]
) -> dict[str, Any]:
    answer = run_data.final_answer(run)
    if not (answer is None or isinstance(answer, str)):
        answer = json.dumps(answer, ensure_ascii=False)
    values = {
        "calls": list(map(_fields, calls)),
        "effects": list(map(_fields, run_data.effect_calls(run))),
        "tools": [call.name for call in calls],
        "answer": answer,
        "status": run["status"],
        "tags": run["tags"],
        "steps": len(run["steps"]),
        "model_calls": run["usage"]["model_calls"],
        "run": run,
        **run_data.figures(run, store, wanted),
    }
    return {name: value for name, value in values.items() if name in wanted}


def _fields(call: Call) -> dict[str, Tree]:
    fields = call._asdict()
    if call.args is None:
        del fields["args"], fields["result"]
    return fields


def _to_cel(value: Tree) -> Any:
    from celpy import adapter, celtypes

    if isinstance(value, dict):
        return celtypes.MapType({celtypes.StringType(k): _to_cel(v) for k, v in value.items()})
    if isinstance(value, list):
        return celtypes.ListType(map(_to_cel, value))
    if type(value) is int and value not in _INT64:
        return celtypes.StringType(str(value))
    return adapter.json_to_cel(value)


class _Calls:
    """The functions with which an expression asks about the tool calls of one run."""

    def __init__(self, calls: list[Call], offered: set[str]) -> None:
        self._calls = calls
        self._offered = offered
        self.problems: list[str] = []
        """Why a function could not answer."""

    def functions(self) -> dict[str, Callable[..., Any]]:
        from celpy.celtypes import StringType

        functions = {name: functools.partial(self._answer, name) for name in _FUNCTIONS}
        return {**functions, "lowerAscii": lambda text: StringType(text.lower())}

    def _answer(self, function: str, *given: Any) -> Any:
        import celpy

        arguments = _from_cel(list(given))
        if not _fits(function, [type(argument) for argument in arguments]):
            raise Error(f"{function} got the wrong arguments", f"Write: {_FUNCTIONS[function]}")
        try:
            for tool in filter(lambda argument: isinstance(argument, str), arguments):
                self._require_spelt_right(tool)
            return _to_cel(getattr(self, function)(*arguments))
        except _CannotTell as problem:
            self.problems.append(str(problem))
            return celpy.evaluation.CELEvalError(str(problem))

    def _require_spelt_right(self, tool: str) -> None:
        """A tool with a misspelt name is never called, which would decide every run alike."""
        if tool in self._offered or any(call.name == tool for call in self._calls):
            return
        close = difflib.get_close_matches(tool, self._offered, n=1, cutoff=0.8)
        if close:
            raise _CannotTell(f"names {tool}, and the agent has no such tool, but has {close[0]}")

    def called(self, tool: str, arguments: dict[str, Tree] | None = None) -> bool:
        return self.count(tool, arguments) > 0

    def count(self, tool: str, arguments: dict[str, Tree] | None = None) -> int:
        calls = [call for call in self._calls if call.name == tool]
        if not arguments:
            return len(calls)
        if any(call.args is None for call in calls):
            raise _CannotTell(f"needs the arguments of {tool}, which were not recorded")
        compared = [
            call.args.get(key) for call in calls if isinstance(call.args, dict) for key in arguments
        ]
        if has_marker(json.dumps(compared)):
            raise _CannotTell(f"needs an argument of {tool} that was redacted")
        return sum(_includes(call.args, arguments) for call in calls)

    def in_order(self, *tools: str) -> bool:
        remaining = iter(call.name for call in self._calls)
        return all(tool in remaining for tool in tools)

    def only_after(self, tool: str, earlier: str) -> bool:
        first = next((call.name for call in self._calls if call.name in (tool, earlier)), None)
        return first != tool


def _fits(function: str, types: list[type]) -> bool:
    """Whether a function takes arguments of these types."""
    if function == "in_order":
        return len(types) >= 2 and set(types) == {str}
    if function == "only_after":
        return types == [str, str]
    return types in ([str], [str, dict])


class _CannotTell(Exception):
    """The run lacks what a function needs for its answer."""


def _from_cel(value: Any) -> Tree:
    from celpy import celtypes

    if isinstance(value, dict):
        return {str(key): _from_cel(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_from_cel, value))
    if isinstance(value, celtypes.BoolType):
        return bool(value)
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    return value


def _includes(actual: Tree, expected: Tree) -> bool:
    """Whether the values are equal, apart from keys that only the actual one has."""
    if isinstance(expected, dict):
        if not (isinstance(actual, dict) and expected.keys() <= actual.keys()):
            return False
        return all(_includes(actual[key], item) for key, item in expected.items())
    if isinstance(expected, list):
        is_as_long = isinstance(actual, list) and len(actual) == len(expected)
        return is_as_long and all(map(_includes, actual, expected))
    return isinstance(actual, bool) == isinstance(expected, bool) and bool(actual == expected)
