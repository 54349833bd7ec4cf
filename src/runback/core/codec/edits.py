"""Repeats, in a replay, an edit that a step made to one of its arguments."""

from __future__ import annotations

import dataclasses
from collections import deque
from types import SimpleNamespace
from typing import Any

from runback.core.codec import arrays, frames
from runback.core.codec.classes import attributes_of, set_attributes
from runback.core.codec.encode import encode


def overwrite(target: Any, new: Any) -> bool:
    """Changes `target` in place so that it holds what `new` holds.

    The containers inside `target` keep their identity, because the agent may hold other references
    to them. Returns False if `target` cannot be changed in place.
    """
    if type(target) is not type(new):
        return False
    if isinstance(target, dict):
        merged = _merge_dicts(target, new)
        target.clear()
        for key, value in merged.items():
            target[key] = value
    elif isinstance(target, list):
        target[:] = _merge_lists(target, new)
    elif isinstance(target, tuple):
        return len(target) == len(new) and all(
            _merge(old, item) is old for old, item in zip(target, new, strict=True)
        )
    elif isinstance(target, set):
        target.clear()
        target.update(new)
    elif isinstance(target, deque | bytearray):
        target.clear()
        target.extend(new)
    elif arrays.is_array(type(target)):
        return arrays.overwrite(target, new)
    elif frames.is_pandas_class(type(target)):
        return frames.overwrite(target, new)
    elif _is_record(target):
        set_attributes(target, _merge_dicts(attributes_of(target), attributes_of(new)))
    else:
        return False
    return True


def _is_record(value: object) -> bool:
    return (
        dataclasses.is_dataclass(value)
        or isinstance(value, SimpleNamespace)
        or hasattr(type(value), "__pydantic_fields_set__")
    )


def _merge(old: Any, new: Any) -> Any:
    """Returns `old`, changed to equal `new`, or `new` itself if `old` cannot be changed."""
    if encode(old) == encode(new) or overwrite(old, new):
        return old
    return new


def _merge_dicts(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    return {key: _merge(old[key], item) if key in old else item for key, item in new.items()}


def _merge_lists(old: list[Any], new: list[Any]) -> list[Any]:
    """Returns the items of `new`, reusing the objects in `old` where possible.

    An old item that only moved is reused as it is. An old item that equals no new item is taken to
    have been edited into the new item at the same index.
    """
    unmatched: dict[bytes, deque[int]] = {}
    for index, item in enumerate(old):
        unmatched.setdefault(encode(item).data, deque()).append(index)
    old_index_by_new_index = {}
    for index, item in enumerate(new):
        if equal_items := unmatched.get(encode(item).data):
            old_index_by_new_index[index] = equal_items.popleft()
    reused = set(old_index_by_new_index.values())

    merged = []
    for index, item in enumerate(new):
        if index in old_index_by_new_index:
            merged.append(old[old_index_by_new_index[index]])
        elif index < len(old) and index not in reused:
            merged.append(_merge(old[index], item))
        else:
            merged.append(item)
    return merged
