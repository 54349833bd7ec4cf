"""A decorated function, and one call of it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from runback.core.codec import decode, encode
from runback.core.codec.classes import name_of
from runback.core.log.facts import Facts
from runback.core.log.vocabulary import StepKind
from runback.core.replay.changes import ModelEdit
from runback.providers.conversation import with_system_message
from runback.runtime.base.data_objects import only_reads_data, shallow_copy
from runback.runtime.base.fingerprints import source_of
from runback.runtime.base.type_schemas import schemas_of
from runback.runtime.state.call import Call

INJECTED: set[str] = set()
"""Names of types that a framework passes to a tool besides the model's arguments."""

_Parameter = inspect.Parameter


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    kind: StepKind
    name: str
    effect: bool = False
    version: str | None = None
    simulate: Callable[..., Any] | None = None
    declared: Facts = field(default_factory=dict)
    is_idempotent: bool = False
    undo: Callable[..., Any] | str | None = None
    settle: Callable[..., Any] | None = None

    @cached_property
    def path(self) -> str:
        return name_of(self.function)

    @cached_property
    def source(self) -> str | None:
        return None if self.effect or self.kind in ("agent", "model") else source_of(self.function)

    @property
    def takes_any(self) -> bool:
        return bool(self._keywords)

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
        return first if first in ("self", "cls") else None

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        parameters = self.signature.parameters.values()
        return {
            p.name: p.default
            for p in parameters
            if _is_constant(p.default) and not encode(p.default).unserializable
        }

    @cached_property
    def _positional(self) -> tuple[str, ...] | None:
        parameters = self.signature.parameters.values()
        is_simple = all(p.kind is _Parameter.POSITIONAL_OR_KEYWORD for p in parameters)
        return tuple(p.name for p in parameters) if is_simple else None

    @cached_property
    def _keywords(self) -> str:
        parameters = self.signature.parameters.values()
        return next((p.name for p in parameters if p.kind is _Parameter.VAR_KEYWORD), "")

    @cached_property
    def _left_out(self) -> list[str]:
        return [
            name
            for name, parameter in self.signature.parameters.items()
            if name == self.receiver
            or (self.kind != "agent" and any(cls in str(parameter.annotation) for cls in INJECTED))
        ]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name, so that `f(1)` and `f(x=1)` are the same call."""
        names = self._positional
        if names is not None and not kwargs and len(args) == len(names):
            bound = dict(zip(names, args, strict=True))
        else:
            try:
                given = self._defaults | self.signature.bind(*args, **kwargs).arguments
            except TypeError:
                # Either the call is wrong, and the function will say so itself, or a decorator
                # beneath ours supplies some of the arguments.
                return {"*": list(args[bool(self.receiver) :]), **kwargs}
            bound = {name: given[name] for name in self.signature.parameters if name in given}
            if self._keywords in bound and bound.keys().isdisjoint(bound[self._keywords]):
                bound |= bound.pop(self._keywords)
        for name in self._left_out:
            bound.pop(name, None)
        return bound

    def unbind(self, bound: dict[str, Any], args: tuple[Any, ...]) -> FunctionCall:
        """The call with these named arguments. The object of a method is taken from `args`."""
        parameters = self.signature.parameters
        if "*" in bound:
            named = {name: value for name, value in bound.items() if name != "*"}
            return FunctionCall(self, (*args[: bool(self.receiver)], *bound["*"]), named)
        if self.receiver and args:
            bound = {self.receiver: args[0], **bound}
        arguments = inspect.BoundArguments(self.signature, bound)
        unknown = {name: value for name, value in bound.items() if name not in parameters}
        return FunctionCall(self, arguments.args, arguments.kwargs | unknown)

    def described(self, keywords: Collection[str]) -> Call:
        """Stands for a recorded call that the agent did not make again."""
        return _Described(self, keywords)


decorated_names: dict[str, set[str]] = {}
"""For each function that is marked as a step: its step's name, and the others that it goes by."""
_effects: dict[str, dict[str, Definition]] = {}
_bound: set[object] = set()


def note_names(definition: Definition) -> None:
    decorated_names.setdefault(definition.name, set()).add(
        getattr(definition.function, "__name__", "")
    )


def note_alias(function: object, alias: str) -> None:
    """A framework offers a marked function under a name of its own."""
    for names in list(decorated_names.values()):
        if getattr(function, "__name__", None) in names:
            names.add(alias)


def register_definition(definition: Definition) -> None:
    """Only what its name identifies. A closure may be one of many, each for another account, and
    so may a bound method that the same code is given more than once."""
    note_names(definition)
    remedies = list(filter(callable, (definition.undo, definition.settle)))
    if remedies and not all(map(_is_plain, remedies)):
        code = getattr(definition.function, "__code__", None)
        is_unique = code and "<locals>" not in definition.path and code not in _bound
        _bound.add(code)
        if not (is_unique and all(_is_plain(getattr(r, "__func__", r)) for r in remedies)):
            _effects.get(definition.name, {}).pop(definition.path, None)
            return
    if remedies:
        _effects.setdefault(definition.name, {})[definition.path] = definition


def _is_plain(function: object) -> bool:
    return inspect.isfunction(function) and not (
        function.__closure__ or function.__defaults__ or function.__kwdefaults__
    )


def effect_named(name: str, undo: str | None) -> Definition | None:
    """The effect of that name. Of several, only the one whose undo is the recorded one will do."""
    found = list(_effects.get(name, {}).values())
    if len(found) > 1:
        found = [definition for definition in found if undo_name(definition.undo) == undo]
    return found[0] if len(found) == 1 else None


def undo_name(undo: Callable[..., Any] | str | None) -> str | None:
    return name_of(undo) if callable(undo) else undo


class _Described(Call):
    def __init__(self, definition: Definition, keywords: Collection[str]) -> None:
        self._definition, self._keywords = definition, keywords
        self.undo, self.settle = definition.undo, definition.settle

    def bind_arguments(self, given: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        named = {name: value for name, value in given.items() if name in self._keywords}
        rest = {name: value for name, value in given.items() if name not in named}
        # The object of a method is not recorded.
        args, kwargs = self._definition.unbind(rest, (None,)).bind_arguments({})
        return args, kwargs | named


class FunctionCall(Call):
    can_be_replaced = may_edit_input = True
    _own_receiver: Any = None
    """A gated method's copy of its object."""

    def __init__(
        self, definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._definition, self._args, self._kwargs = definition, args, kwargs
        self.kind, self.name, self.effect = definition.kind, definition.name, definition.effect
        self.version, self.simulate = definition.version, definition.simulate
        if definition.effect:
            self.is_idempotent = definition.is_idempotent
            self.undo, self.settle = definition.undo, definition.settle
        self.input = definition.bind(args, kwargs)
        self.can_be_amended = "*" not in self.input
        self.scope, self.source = definition.declared.get("scope"), definition.source
        self._has_model = self.kind == "model" and type(self.input.get("model")) is str
        if self.kind == "model":
            places = {"instructions", "system", "messages"} & self.input.keys()
            keys = ["*"] if definition.takes_any else definition.signature.parameters
            able = [*["model"] * self._has_model, *["instructions"] * bool(places)]
            self.editable = frozenset((*able, *(f"set {key}" for key in keys)))

    @property
    def function(self) -> Callable[..., Any]:
        return self._definition.function

    def invoke(self) -> Any:
        if self._own_receiver is not None:
            return self.function(self._own_receiver, *self._args[1:], **self._kwargs)
        return self._definition.function(*self._args, **self._kwargs)

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        args = self._args
        if self._definition.receiver:
            # The stand-in for a method may or may not want the object.
            try:
                inspect.signature(function).bind(*args, **self._kwargs)
            except TypeError:
                args = args[1:]
        return function(*args, **self._kwargs)

    def bind_arguments(self, given: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        definition, args = self._definition, list(self._args)
        if "*" in given:
            args[bool(definition.receiver) :] = given["*"]
        for place, parameter in enumerate(
            () if "*" in self.input else definition.signature.parameters.values()
        ):
            if place < len(args) and parameter.name in given:
                is_rest = parameter.kind is _Parameter.VAR_POSITIONAL
                value = given[parameter.name]
                args[place : None if is_rest else place + 1] = value if is_rest else [value]
            if parameter.kind is _Parameter.VAR_POSITIONAL:
                break
        return tuple(args), {name: given.get(name, value) for name, value in self._kwargs.items()}

    def with_model_edit(self, edit: ModelEdit) -> Call:
        given = {**self.input, **{key: decode(value) for key, value in edit.settings.items()}}
        if edit.model:
            given["model"] = edit.model
        if (text := edit.instructions) is not None:
            place = next(name for name in ("instructions", "system", "messages") if name in given)
            given[place] = with_system_message(given[place], text) if place == "messages" else text
        return self._definition.unbind(given, self._args)

    def with_arguments(self, arguments: dict[str, Any]) -> Call:
        args, kwargs = self.bind_arguments(arguments)
        bound = self._definition.signature.bind(*args, **kwargs).arguments
        defaulted = {name: arguments[name] for name in arguments.keys() - {*bound, *kwargs}}
        call = FunctionCall(self._definition, args, kwargs | defaulted)
        call._own_receiver = self._own_receiver
        return call

    def argument_schemas(self) -> list[dict[str, Any]]:
        return schemas_of(self.function, self.input)

    def copy_arguments(self, copy: Callable[[Any], Any]) -> None:
        self.input = {name: copy(value) for name, value in self.input.items()}
        self._args, self._kwargs = self.bind_arguments(self.input)
        if self._args and only_reads_data(self.function, self._args[0]):
            self._own_receiver = shallow_copy(self._args[0])

    @property
    def wraps_coroutine(self) -> bool:  # type: ignore[override]
        return inspect.iscoroutinefunction(inspect.unwrap(self._definition.function))

    def facts(self, output: Any) -> Facts:
        facts = dict(self._definition.declared)
        if self._has_model:
            facts["model"] = self.input["model"]
        if self.undo:
            facts["undo"] = undo_name(self.undo)
        if self._kwargs and (self.undo or self.settle):
            facts["keywords"] = list(self._kwargs)
        if self.was_awaited:
            facts["awaited"] = True
        if not _is_constant(output):
            facts.update(("returns", name) for name, value in self.input.items() if value is output)
        return facts


def _is_constant(value: object) -> bool:
    return type(value).__hash__ not in (None, object.__hash__) or value is None
