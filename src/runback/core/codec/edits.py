"""Repeats an edit that a step made to one of its arguments."""

from __future__ import annotations

import dataclasses
from collections import deque
from types import SimpleNamespace
from typing import Any

from runback.core.codec import arrays, frames
from runback.core.codec.classes import attributes_of, set_attributes
from runback.core.codec.encode import encode


def overwrite(target: Any, new: Any) -> bool:
    """Makes `target` hold what `new` holds, keeping the identity of the containers inside it,
    to which the agent may hold other references. False if `target` cannot be changed so."""
    if type(target) is not type(new):
        return False
    if isinstance(target, dict):
        merged = _merge_all(target, new)
        target.clear()
        for key, value in merged.items():
            target[key] = value
    elif isinstance(target, list):
        target[:] = _merge_items(target, new)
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
    elif frames.is_of_pandas(type(target)):
        return frames.overwrite(target, new)
    elif _is_record(target):
        set_attributes(target, _merge_all(attributes_of(target), attributes_of(new)))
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
    return old if encode(old) == encode(new) or overwrite(old, new) else new


def _merge_all(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    return {key: _merge(old[key], item) if key in old else item for key, item in new.items()}


def _merge_items(old: list[Any], new: list[Any]) -> list[Any]:
    """Items that only moved are kept as they are. Of the rest, one that stands where an
    unaccounted-for item stood is taken to be that item, edited."""
    unused: dict[bytes, deque[int]] = {}
    for index, item in enumerate(old):
        unused.setdefault(encode(item).data, deque()).append(index)
    sources = [found.popleft() if (found := unused.get(encode(n).data)) else None for n in new]
    left = {index for indices in unused.values() for index in indices}
    return [
        old[source] if source is not None else _merge(old[index], item) if index in left else item
        for index, (source, item) in enumerate(zip(sources, new, strict=True))
    ]
