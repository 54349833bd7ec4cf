"""A decorated function, one call of it, and the process's tables of decorated functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from inspect import Parameter
from types import CodeType
from typing import Any
from weakref import WeakSet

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
from runback.runtime.state.supplied_results import result_from_text

INJECTED: set[str] = set()
"""Names of types that a framework passes to a tool besides the model's arguments."""

_UNNAMED = "*"
"""The key, in a step's input, of positional arguments that do not fit the signature."""
_INSTRUCTION_PARAMETERS = ("instructions", "system", "messages")
"""Where a model function may take its instructions, in order of preference."""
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
        return {
            name: parameter.default
            for name, parameter in self.signature.parameters.items()
            if _is_immutable(parameter.default) and not encode(parameter.default).unserializable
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
                return {_UNNAMED: list(args[self.receiver_count :]), **kwargs}
            bound = {name: given[name] for name in self.signature.parameters if name in given}
            extra = self.var_keyword
            if extra and extra in bound and bound.keys().isdisjoint(bound[extra]):
                bound |= bound.pop(extra)
        for name in self._unrecorded_parameters:
            bound.pop(name, None)
        return bound

    def unbind(self, bound: dict[str, Any], args: tuple[Any, ...]) -> FunctionCall:
        """Returns the call with these named arguments. A method's object is taken from `args`."""
        if _UNNAMED in bound:
            named = {name: value for name, value in bound.items() if name != _UNNAMED}
            return FunctionCall(self, (*args[: self.receiver_count], *bound[_UNNAMED]), named)
        if self.receiver and args:
            bound = {self.receiver: args[0], **bound}
        arguments = inspect.BoundArguments(self.signature, bound)
        parameters = self.signature.parameters
        extra = {name: value for name, value in bound.items() if name not in parameters}
        return FunctionCall(self, arguments.args, arguments.kwargs | extra)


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


class UnrepeatedCall(Call):
    """Stands for a recorded effect that the agent did not call again, so that it can be undone."""

    def __init__(self, definition: Definition, keywords: Collection[str]) -> None:
        """`keywords` names the arguments that the recorded call passed by keyword."""
        self._definition = definition
        self._keywords = keywords
        self.undo = definition.undo
        self.settle = definition.settle

    def bind_arguments(self, given: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        named = {name: value for name, value in given.items() if name in self._keywords}
        rest = {name: value for name, value in given.items() if name not in named}
        # The object of a method is not recorded, so None takes its place.
        call = self._definition.unbind(rest, (None,))
        return call.args, call.kwargs | named


class FunctionCall(Call):
    """One call of a decorated function."""

    can_be_replaced = True
    may_edit_input = True
    _receiver_copy: Any = None
    """For a method that the policy judges: its own copy of its object."""
    _has_model_name = False

    def __init__(
        self, definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.definition = definition
        self.function = definition.function
        self.args = args
        self.kwargs = kwargs
        self.kind = definition.kind
        self.name = definition.name
        self.effect = definition.effect
        self.version = definition.version
        self.simulate = definition.simulate
        self.scope = definition.declared.get("scope")
        self.source = definition.source
        if definition.effect:
            self.is_idempotent = definition.is_idempotent
            self.undo = definition.undo
            self.settle = definition.settle
        self.input = definition.bind(args, kwargs)
        self.can_be_amended = _UNNAMED not in self.input
        if self.kind == "model":
            self._has_model_name = type(self.input.get("model")) is str
            self.editable = definition.editable_parts(
                has_model_name=self._has_model_name,
                has_instructions=not self.input.keys().isdisjoint(_INSTRUCTION_PARAMETERS),
            )

    def invoke(self) -> Any:
        if self._receiver_copy is not None:
            return self.function(self._receiver_copy, *self.args[1:], **self.kwargs)
        return self.function(*self.args, **self.kwargs)

    def from_text(self, text: str | None) -> Any:
        return result_from_text(self.function, super().from_text(text))

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        args = self.args
        if self.definition.receiver:
            # The replacement for a method may or may not take the object.
            try:
                inspect.signature(function).bind(*args, **self.kwargs)
            except TypeError:
                args = args[1:]
        return function(*args, **self.kwargs)

    def bind_arguments(self, given: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = list(self.args)
        if _UNNAMED in given:
            args[self.definition.receiver_count :] = given[_UNNAMED]
        if _UNNAMED not in self.input:
            for index, parameter in enumerate(self.definition.signature.parameters.values()):
                is_given = index < len(args) and parameter.name in given
                if parameter.kind is Parameter.VAR_POSITIONAL:
                    if is_given:
                        args[index:] = given[parameter.name]
                    break
                if is_given:
                    args[index] = given[parameter.name]
        return tuple(args), {name: given.get(name, value) for name, value in self.kwargs.items()}

    def with_model_edit(self, edit: ModelEdit) -> Call:
        given = self.input | {key: decode(value) for key, value in edit.settings.items()}
        if edit.model:
            given["model"] = edit.model
        if edit.instructions is not None:
            parameter = next(name for name in _INSTRUCTION_PARAMETERS if name in given)
            if parameter == "messages":
                given[parameter] = with_system_message(given[parameter], edit.instructions)
            else:
                given[parameter] = edit.instructions
        return self.definition.unbind(given, self.args)

    def with_arguments(self, arguments: dict[str, Any]) -> Call:
        args, kwargs = self.bind_arguments(arguments)
        bound = self.definition.signature.bind(*args, **kwargs).arguments
        defaulted = {name: arguments[name] for name in arguments.keys() - {*bound, *kwargs}}
        call = FunctionCall(self.definition, args, kwargs | defaulted)
        call._receiver_copy = self._receiver_copy
        return call

    def argument_schemas(self) -> list[dict[str, Any]]:
        return schemas_of(self.function, self.input)

    def copy_arguments(self, copy: Callable[[Any], Any]) -> None:
        self.input = {name: copy(value) for name, value in self.input.items()}
        self.args, self.kwargs = self.bind_arguments(self.input)
        if self.args and only_reads_data(self.function, self.args[0]):
            self._receiver_copy = shallow_copy(self.args[0])

    @property
    def wraps_coroutine(self) -> bool:  # type: ignore[override]
        return inspect.iscoroutinefunction(inspect.unwrap(self.function))

    def facts(self, output: Any) -> Facts:
        facts = dict(self.definition.declared)
        if self._has_model_name:
            facts["model"] = self.input["model"]
        if self.undo:
            facts["undo"] = undo_name(self.undo)
        if self.kwargs and (self.undo or self.settle):
            facts["keywords"] = list(self.kwargs)
        if self.was_awaited:
            facts["awaited"] = True
        for name, value in self.input.items():
            if value is output and not _is_immutable(output):
                facts["returns"] = name
        return facts


def _is_immutable(value: object) -> bool:
    return value is None or type(value).__hash__ not in (None, object.__hash__)
