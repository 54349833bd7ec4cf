"""Says where the memory that a call can reach begins: at its function, object and context."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from runback.runtime.extensions.rollback.undo import UndoCall
from runback.runtime.pipeline.functions import FunctionCall
from runback.runtime.state.call import Call

CONTEXTS: dict[type, str] = {}
"""The classes of frameworks' contexts, each with the attribute that holds the user's own object."""
AMBIENT_CONTEXTS: list[Callable[[], dict[str, Any]]] = []
"""Each gives the user's objects that a tool is not handed, but can ask its framework for."""


class Reach(NamedTuple):
    """Each dict holds objects by the labels under which their changes are stored."""

    function: Any
    owners: dict[str, Any]
    """The object of a method."""
    context: dict[str, Any]
    """The user's context or dependencies. Like the owners, they say for whom the call is made."""
    counters: dict[str, Any]
    """The framework's count of tokens and requests."""
    state: dict[str, Any]
    """Anything else that the function is given besides the step's input."""

    @staticmethod
    def of(function: Any, owners: dict[str, Any], given: Iterable[Any]) -> Reach:
        """`given` are the function's arguments, among which a framework's context may be."""
        context: dict[str, Any] = {}
        counters = {}
        for ambient in AMBIENT_CONTEXTS:
            context |= ambient()
        for value in given if CONTEXTS else ():
            if holder := next(filter(CONTEXTS.__contains__, type(value).__mro__), None):
                counters["usage"] = value.usage
                if (data := getattr(value, CONTEXTS[holder])) is not None:
                    context["context"] = data
        return Reach(function, owners, context, counters, {})


@functools.singledispatch
def reach_of(call: Call) -> Reach | None:
    """None for a call that runs none of the user's code, such as a request."""
    return None


def _is_method(function: Any) -> bool:
    if inspect.ismethod(function):
        return False
    code = getattr(inspect.unwrap(function), "__code__", None)
    return bool(code and code.co_argcount and code.co_varnames[0] in ("self", "cls"))


@reach_of.register
def _of_function(call: FunctionCall) -> Reach:
    args, kwargs = call.bind_arguments({})
    owners = {"self": args[0]} if args and _is_method(call.function) else {}
    return Reach.of(call.function, owners, (*args, *kwargs.values()))


@reach_of.register
def _of_undo(call: UndoCall) -> Reach:
    return Reach(None, {}, {}, {}, {"undos": call.functions})
