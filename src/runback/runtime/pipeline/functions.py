"""One call of a decorated function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from inspect import Parameter
from typing import Any

from runback.core.codec import decode
from runback.core.log.facts import Facts
from runback.core.replay.changes import ModelEdit
from runback.providers.conversation import with_system_message
from runback.runtime.base.data_objects import only_reads_data, shallow_copy
from runback.runtime.base.type_schemas import schemas_of
from runback.runtime.pipeline.definitions import UNNAMED, Definition, is_immutable, undo_name
from runback.runtime.pipeline.optional_arguments import optional_among, without
from runback.runtime.state.call import Call
from runback.runtime.state.supplied_results import result_from_text

_INSTRUCTION_PARAMETERS = ("instructions", "system", "messages")
"""Where a model function may take its instructions, in order of preference."""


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
        call = unbind(self._definition, rest, (None,))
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
        self.can_be_amended = UNNAMED not in self.input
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
        if UNNAMED in given:
            args[self.definition.receiver_count :] = given[UNNAMED]
        if UNNAMED not in self.input:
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
        return unbind(self.definition, given, self.args)

    def with_arguments(self, arguments: dict[str, Any]) -> Call:
        args, kwargs = self.bind_arguments(arguments)
        bound = self.definition.signature.bind(*args, **kwargs).arguments
        defaulted = {name: arguments[name] for name in arguments.keys() - {*bound, *kwargs}}
        call = FunctionCall(self.definition, args, kwargs | defaulted)
        call._receiver_copy = self._receiver_copy
        return call

    def optional_arguments(self) -> list[str]:
        return optional_among(self.definition.signature, self.input)

    def without_arguments(self, names: Collection[str]) -> Call:
        args, kwargs = without(self.definition.signature, self.args, self.kwargs, names)
        call = FunctionCall(self.definition, args, kwargs)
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
            if value is output and not is_immutable(output):
                facts["returns"] = name
        return facts


def unbind(definition: Definition, bound: dict[str, Any], args: tuple[Any, ...]) -> FunctionCall:
    """Returns the call with these named arguments. A method's object is taken from `args`."""
    if UNNAMED in bound:
        named = {name: value for name, value in bound.items() if name != UNNAMED}
        return FunctionCall(
            definition, (*args[: definition.receiver_count], *bound[UNNAMED]), named
        )
    if definition.receiver and args:
        bound = {definition.receiver: args[0], **bound}
    arguments = inspect.BoundArguments(definition.signature, bound)
    parameters = definition.signature.parameters
    extra = {name: value for name, value in bound.items() if name not in parameters}
    return FunctionCall(definition, arguments.args, arguments.kwargs | extra)
