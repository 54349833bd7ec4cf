"""Finds the objects from which a call can reach memory: its function, object and context."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from runback.runtime.extensions.rollback.undo import UndoCall
from runback.runtime.pipeline.functions import FunctionCall
from runback.runtime.state.call import Call

CONTEXTS: dict[type, str] = {}
"""The classes of frameworks' contexts, each with the attribute that holds the user's own object."""
AMBIENT_CONTEXTS: list[Callable[[], dict[str, Any]]] = []
"""Functions that return the user's objects which a tool can ask its framework for."""


class Reach(msgspec.Struct, frozen=True):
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
    def of(
        function: Any,
        owners: dict[str, Any],
        arguments: Iterable[Any],
        state: dict[str, Any] | None = None,
    ) -> Reach:
        """Looks for a framework's context among the function's `arguments`."""
        context: dict[str, Any] = {}
        counters = {}
        for read_context in AMBIENT_CONTEXTS:
            context |= read_context()
        if CONTEXTS:
            for argument in arguments:
                context_class = next(filter(CONTEXTS.__contains__, type(argument).__mro__), None)
                if context_class is None:
                    continue
                counters["usage"] = argument.usage
                users_object = getattr(argument, CONTEXTS[context_class])
                if users_object is not None:
                    context["context"] = users_object
        return Reach(function, owners, context, counters, state or {})


@functools.singledispatch
def reach_of(call: Call) -> Reach | None:
    """Returns None for a call that runs none of the user's code, such as a request."""
    return None


@reach_of.register
def _reach_of_function(call: FunctionCall) -> Reach:
    owners = {}
    if call.args and call.definition.is_unbound_method:
        owners["self"] = call.args[0]
    return Reach.of(call.function, owners, (*call.args, *call.kwargs.values()))


@reach_of.register
def _reach_of_undo(call: UndoCall) -> Reach:
    return Reach(None, {}, {}, {}, {"undos": call.functions})
