"""Gives a call that the policy has to judge its own copy of its arguments.

Otherwise another task or thread could edit them after the policy's decision, while the step's
function is running. Only data is copied: a client, a lock or a framework's context stays shared.
What the function does to its copy is done to the caller's object when the step ends.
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
        self._forwarder: _EditForwarder | None = None

    def on_call(self, step: StepState) -> None:
        mode, call = self._run.mode, step.call
        is_gated = mode.policy.version and mode.policy.may_hold(call.kind, call.name, call.scope)
        if not (is_gated or mode.unresolved_effects.get(call.name)):
            return
        with self._run.control.lock:
            # Most runs copy no arguments, and so never need the second observer.
            if self._forwarder is None:
                self._forwarder = _EditForwarder(self._run)
                self._run.extensions.add_observer(self._forwarder)
        copies = self._forwarder.copies[step] = _Copies()
        call.copy_arguments(copies.copy_argument)


class _EditForwarder(StepObserver):
    """Applies a step's edits to its copies to the caller's objects, when the step ends."""

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self.copies: dict[StepState, _Copies] = {}

    def before_result(self, step: StepState) -> None:
        copies = self.copies.pop(step, None)
        if copies and not copies.forward_edits():
            reason = "the step's edit to its copy of an argument could not be made to the original"
            self._run.recorder.note_gap(Gap(step.number, "input", reason))

    after_replay = before_result


class _Copies:
    """The copies of one call's arguments. An object that occurs twice is copied once."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, Any]] = {}
        self._arguments: list[tuple[Any, Any, bytes]] = []
        """Each argument, its copy, and the encoding that both had at first."""
        self._objects: list[tuple[Any, Any, bytes]] = []
        """The same for data objects at any depth, which are compared by their attributes."""

    def copy_argument(self, argument: Any) -> Any:
        is_new = id(argument) not in self._made
        duplicate = self._copy(argument)
        if is_new and duplicate is not argument and not is_data_object(argument):
            self._arguments.append((argument, duplicate, encode(duplicate).data))
        return duplicate

    def forward_edits(self) -> bool:
        """Returns False if an edit was left out, because other code has edited the original too."""
        is_complete = True
        for original, duplicate, initial in self._arguments:
            is_complete &= _forward_edit(original, duplicate, initial)
        for original, duplicate, initial in reversed(self._objects):
            edited = attributes_of(duplicate)
            if encode(edited).data != initial:
                attributes = attributes_of(original)
                is_complete &= _forward_edit(attributes, edited, initial)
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

        duplicate = copy.copy(value)
        self._made[id(value)] = value, duplicate
        if isinstance(duplicate, dict):
            for key, item in list(duplicate.items()):
                duplicate[key] = self._copy(item)
        elif isinstance(duplicate, list | deque):
            items = [self._copy(item) for item in duplicate]
            duplicate.clear()
            duplicate.extend(items)
        elif _is_record(duplicate):
            fields = attributes_of(duplicate)
            set_attributes(duplicate, {name: self._copy(item) for name, item in fields.items()})
        return duplicate

    def _copy_object(self, value: Any) -> Any:
        duplicate = shallow_copy(value)
        self._made[id(value)] = value, duplicate
        attributes = {name: self._copy(item) for name, item in attributes_of(duplicate).items()}
        set_attributes(duplicate, attributes)
        self._objects.append((value, duplicate, encode(attributes).data))
        return duplicate


def _forward_edit(original: Any, duplicate: Any, initial: bytes) -> bool:
    current, edited = encode(original).data, encode(duplicate).data
    if edited in (initial, current):
        return True
    return current == initial and overwrite(original, duplicate)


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
