"""Gives a call that the policy has to judge its own copy of its arguments.

Otherwise another task or thread could edit them after the ruling, while the body is running. Only
data is copied: a client, a lock or a framework's context is shared as before. What the body does to
its copy is passed on to the caller's object when the step ends.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from types import SimpleNamespace
from typing import Any

from runback.core.codec import encode, overwrite, parse
from runback.core.codec.classes import attributes_of, set_attributes
from runback.core.log.diagnostics import Gap
from runback.core.values.nodes import tag_of
from runback.runtime.base.data_objects import is_data_object, shallow_copy
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState


class ArgumentCopier(StepObserver):
    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._in_use: dict[StepState, _Copies] = {}

    def on_call(self, step: StepState) -> None:
        mode, call = self._run.mode, step.call
        is_gated = mode.policy.version and mode.policy.may_hold(call.kind, call.name, call.scope)
        if is_gated or mode.unresolved_effects.get(call.name):
            copies = self._in_use[step] = _Copies()
            call.copy_arguments(copies.of)

    def before_result(self, step: StepState) -> None:
        copies = self._in_use.pop(step, None)
        if copies and not copies.pass_edits_on():
            reason = (
                "the step edited its own copy of it, and the caller's could not be made the same"
            )
            self._run.recorder.note_gap(Gap(step.number, "input", reason))

    after_replay = before_result


class _Copies:
    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, Any]] = {}
        self._arguments: list[tuple[Any, Any, bytes]] = []
        """Each with its copy, and what both held at first."""
        self._objects: list[tuple[Any, Any, bytes]] = []
        """The same for data objects at any depth, which are compared by their attributes."""

    def of(self, argument: Any) -> Any:
        is_new = id(argument) not in self._made
        twin = self._copy(argument)
        if is_new and twin is not argument and not is_data_object(argument):
            self._arguments.append((argument, twin, encode(twin).data))
        return twin

    def pass_edits_on(self) -> bool:
        """False if an edit had to be left out, because somebody else has edited that object too."""
        is_complete = True
        for original, twin, at_first in self._arguments:
            is_complete &= _pass_edit_on(original, twin, at_first)
        for original, twin, at_first in reversed(self._objects):
            edited = attributes_of(twin)
            if encode(edited).data != at_first:
                attributes = attributes_of(original)
                is_complete &= _pass_edit_on(attributes, edited, at_first)
                set_attributes(original, attributes)
        return is_complete

    def _copy(self, value: Any) -> Any:
        if id(value) in self._made:
            return self._made[id(value)][1]
        if isinstance(value, tuple):
            items = [self._copy(item) for item in value]
            is_same = all(item is old for item, old in zip(items, value, strict=True))
            return value if is_same else tuple.__new__(type(value), items)
        if not _is_mutable_data(value):
            return self._copy_object(value) if is_data_object(value) else value

        twin = copy.copy(value)
        self._made[id(value)] = value, twin
        if isinstance(twin, dict):
            for key, item in list(twin.items()):
                twin[key] = self._copy(item)
        elif isinstance(twin, list | deque):
            items = [self._copy(item) for item in twin]
            twin.clear()
            twin.extend(items)
        elif _is_record(twin):
            fields = attributes_of(twin)
            set_attributes(twin, {name: self._copy(item) for name, item in fields.items()})
        return twin

    def _copy_object(self, value: Any) -> Any:
        twin = shallow_copy(value)
        self._made[id(value)] = value, twin
        attributes = {name: self._copy(item) for name, item in attributes_of(twin).items()}
        set_attributes(twin, attributes)
        self._objects.append((value, twin, encode(attributes).data))
        return twin


def _pass_edit_on(original: Any, twin: Any, at_first: bytes) -> bool:
    theirs, ours = encode(original).data, encode(twin).data
    return ours in (at_first, theirs) or (theirs == at_first and overwrite(original, twin))


def _is_record(value: Any) -> bool:
    is_model = hasattr(type(value), "__pydantic_fields_set__")
    return is_model or dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace)


def _is_mutable_data(value: Any) -> bool:
    if isinstance(value, dict | list | set | deque | bytearray | SimpleNamespace):
        return True
    if _is_record(value):
        # A framework's context may be a dataclass too, but is stored in a form of its own.
        return tag_of(parse(encode(value).data)) in ("dataclass", "pydantic")
    is_array = type(value).__module__.partition(".")[0] in ("numpy", "pandas")
    return is_array and bool(getattr(value, "ndim", 0))
