"""Tells objects that only hold data from clients and connections.

A call that the policy judges gets its own copy of such data, so that no other task can change it.
"""

from __future__ import annotations

import dataclasses
import dis
import sys
from collections.abc import Callable
from enum import Enum
from itertools import pairwise
from typing import Any

from runback.core.codec import encode
from runback.core.codec.classes import attributes_of, has_finaliser, native_base, set_attributes
from runback.core.codec.standard_types import BY_NAME
from runback.core.stored_names import name_of
from runback.runtime.base import call_sites

_MAX_DEPTH = 8


def is_data_object(value: Any) -> bool:
    """Whether the value's class is registered or the user's own, and the value holds only data."""
    return not dataclasses.is_dataclass(value) and _has_only_data(value, set(), 0)


def _has_only_data(value: Any, seen: set[int], depth: int) -> bool:
    cls = type(value)
    if native_base(cls) is not object or has_finaliser(cls) or issubclass(cls, Enum):
        return False
    module = sys.modules.get(cls.__module__)
    if name_of(cls) not in BY_NAME and not (module and call_sites.is_users_module(module)):
        return False
    attributes = attributes_of(value)
    return bool(attributes) and all(_is_data(item, seen, depth + 1) for item in attributes.values())


def _is_data(value: Any, seen: set[int], depth: int) -> bool:
    if id(value) in seen or not encode(value).unserializable:
        return True
    if depth > _MAX_DEPTH:
        return False
    seen.add(id(value))
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return all(_is_data(item, seen, depth + 1) for item in list(items))
    return _has_only_data(value, seen, depth)


def shallow_copy(value: Any) -> Any:
    """Copies an object without running any of its class's code."""
    duplicate = object.__new__(type(value))
    set_attributes(duplicate, attributes_of(value))
    return duplicate


def only_reads_data(method: Callable[..., Any], receiver: Any) -> bool:
    """Whether the method does nothing with `self` but read the attributes of a data object.

    A shallow copy can then take the object's place, and no edit has to be applied to the original.
    """
    code = getattr(method, "__code__", None)
    if code is None or code.co_varnames[:1] != ("self",) or "self" in code.co_cellvars:
        return False
    if "super" in code.co_names or not _has_only_data(receiver, set(), 0):
        return False
    attributes = attributes_of(receiver)
    for instruction, following in pairwise(dis.get_instructions(code)):
        if "FAST" not in instruction.opname:
            continue
        # Since Python 3.13, one instruction may name two variables.
        names = instruction.argval
        *earlier, last = names if isinstance(names, tuple) else (names,)
        is_read = following.opname == "LOAD_ATTR" and following.argval in attributes
        if "self" in earlier or (last == "self" and not is_read):
            return False
    return True
