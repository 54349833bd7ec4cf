"""A decorated function, and the process's tables of decorated functions.

Decorating needs only this module, which therefore loads nothing that records.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from inspect import Parameter
from types import CodeType
from typing import Any
from weakref import WeakSet

from runback.core.log.facts import Facts
from runback.core.log.vocabulary import StepKind
from runback.core.stored_names import name_of

INJECTED: set[str] = set()
"""Names of types that a framework passes to a tool besides the model's arguments."""

UNNAMED = "*"
"""The key, in a step's input, of positional arguments that do not fit the signature."""
_RECEIVER_NAMES = ("self", "cls")


@dataclass(frozen=True)
class Definition:
    """A function and its decorator's options. What follows from those is worked out only once."""

    function: Callable[..., Any]
    kind: StepKind
    name: str
    effect: bool = False
    version: str | None = None
    simulate: Callable[..., Any] | None = None
    declared: Facts = field(default_factory=dict)
    """Facts that every call of the function has."""
    is_idempotent: bool = False
    undo: Callable[..., Any] | str | None = None
    settle: Callable[..., Any] | None = None

    @cached_property
    def path(self) -> str:
        return name_of(self.function)

    @cached_property
    def source(self) -> str | None:
        """A fingerprint of the code, if the function is a read."""
        from runback.runtime.base.fingerprints import source_of

        if self.effect or self.kind in ("agent", "model"):
            return None
        return source_of(self.function)

    @cached_property
    def signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.function)
        except ValueError:
            return inspect.signature(lambda *args, **kwargs: None)

    @cached_property
    def receiver(self) -> str | None:
        """The parameter that holds the object of a method. It is no part of the step's input."""
        first = next(iter(self.signature.parameters), None)
        return first if first in _RECEIVER_NAMES else None

    @cached_property
    def receiver_count(self) -> int:
        """How many positional arguments come before the step's input."""
        return 1 if self.receiver else 0

    @cached_property
    def is_unbound_method(self) -> bool:
        """Whether the code beneath any other decorators takes `self` or `cls` from the caller."""
        if inspect.ismethod(self.function):
            return False
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return bool(code and code.co_argcount and code.co_varnames[0] in _RECEIVER_NAMES)

    @cached_property
    def var_keyword(self) -> str | None:
        """The name of the `**` parameter."""
        for parameter in self.signature.parameters.values():
            if parameter.kind is Parameter.VAR_KEYWORD:
                return parameter.name
        return None

    @cached_property
    def _storable_defaults(self) -> dict[str, Any]:
        from runback.core.codec import encode

        return {
            name: parameter.default
            for name, parameter in self.signature.parameters.items()
            if is_immutable(parameter.default) and not encode(parameter.default).unserializable
        }

    @cached_property
    def _simple_parameters(self) -> tuple[str, ...] | None:
        """The parameters' names, if each can be passed both by position and by keyword."""
        parameters = self.signature.parameters
        if all(each.kind is Parameter.POSITIONAL_OR_KEYWORD for each in parameters.values()):
            return tuple(parameters)
        return None

    @cached_property
    def _unrecorded_parameters(self) -> list[str]:
        """The receiver, and the parameters that a framework fills in."""
        names = []
        for name, parameter in self.signature.parameters.items():
            is_injected = self.kind != "agent" and any(
                type_name in str(parameter.annotation) for type_name in INJECTED
            )
            if is_injected or name == self.receiver:
                names.append(name)
        return names

    def editable_parts(self, *, has_model_name: bool, has_instructions: bool) -> frozenset[str]:
        """What a fork can change in a call of a model function."""
        parts = self._settable_parts
        if has_model_name:
            parts |= {"model"}
        if has_instructions:
            parts |= {"instructions"}
        return parts

    @cached_property
    def _settable_parts(self) -> frozenset[str]:
        names = ["*"] if self.var_keyword else self.signature.parameters
        return frozenset(f"set {name}" for name in names)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments by name, so that `f(1)` and `f(x=1)` are the same call."""
        names = self._simple_parameters
        if names is not None and not kwargs and len(args) == len(names):
            bound = dict(zip(names, args, strict=True))
        else:
            try:
                given = self._storable_defaults | self.signature.bind(*args, **kwargs).arguments
            except TypeError:
                # Either the call is wrong, and the function will say so itself, or a decorator
                # beneath Runback's supplies some of the arguments.
                return {UNNAMED: list(args[self.receiver_count :]), **kwargs}
            bound = {name: given[name] for name in self.signature.parameters if name in given}
            extra = self.var_keyword
            if extra and extra in bound and bound.keys().isdisjoint(bound[extra]):
                bound |= bound.pop(extra)
        for name in self._unrecorded_parameters:
            bound.pop(name, None)
        return bound


decorated_names: dict[str, set[str]] = {}
"""For the step name of each decorated function: the other names that the function goes by."""
decorated_code: WeakSet[CodeType] = WeakSet()
"""The code of the decorated functions themselves."""

_effects: dict[str, dict[str, Definition]] = {}
"""The effects that have an undo or a settle function, by step name and then by import path."""
_code_with_bound_handlers: set[object] = set()
"""The code of each effect whose undo or settle function carries state of its own."""


def note_names(definition: Definition) -> None:
    function_name = getattr(definition.function, "__name__", "")
    decorated_names.setdefault(definition.name, set()).add(function_name)
    code = getattr(inspect.unwrap(definition.function), "__code__", None)
    if isinstance(code, CodeType):
        decorated_code.add(code)


def note_alias(function: object, alias: str) -> None:
    """Notes that a framework offers a decorated function to the model under another name."""
    for names in list(decorated_names.values()):
        if getattr(function, "__name__", None) in names:
            names.add(alias)


def register_definition(definition: Definition) -> None:
    """Notes a definition's names, and lets a rollback find its undo by the step's name.

    An undo is registered only if the name identifies it. A closure may be one of many, each for
    another account, and so may a bound method if the same code is decorated more than once.
    """
    note_names(definition)
    handlers = [handler for handler in (definition.undo, definition.settle) if callable(handler)]
    if not handlers:
        return
    if not all(map(_is_stateless, handlers)):
        code = getattr(definition.function, "__code__", None)
        is_top_level = code is not None and "<locals>" not in definition.path
        is_unique = is_top_level and code not in _code_with_bound_handlers
        _code_with_bound_handlers.add(code)
        functions = [getattr(handler, "__func__", handler) for handler in handlers]
        if not (is_unique and all(map(_is_stateless, functions))):
            _effects.get(definition.name, {}).pop(definition.path, None)
            return
    _effects.setdefault(definition.name, {})[definition.path] = definition


def _is_stateless(function: object) -> bool:
    if not inspect.isfunction(function):
        return False
    return not (function.__closure__ or function.__defaults__ or function.__kwdefaults__)


def effect_named(name: str, undo: str | None) -> Definition | None:
    """Finds a registered effect. If several have the name, the recorded `undo` has to decide."""
    found = list(_effects.get(name, {}).values())
    if len(found) > 1:
        found = [definition for definition in found if undo_name(definition.undo) == undo]
    return found[0] if len(found) == 1 else None


def undo_name(undo: Callable[..., Any] | str | None) -> str | None:
    return name_of(undo) if callable(undo) else undo


def is_immutable(value: object) -> bool:
    return value is None or type(value).__hash__ not in (None, object.__hash__)
