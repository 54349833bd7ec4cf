"""Fingerprints a tool's code. An edit changes the fingerprint, but a move in the file does not."""

from __future__ import annotations

import functools
import inspect
from types import CodeType, FunctionType
from typing import Any

from runback.core.values.hashing import digest_of
from runback.runtime.base.call_sites import is_users
from runback.runtime.base.interception import nested_code, original_code

_CONSTANTS = (str, bytes, int, float, bool, type(None))


def source_of(function: object) -> str | None:
    """Returns the function's fingerprint, or None if it is not written in Python.

    The fingerprint also covers the user's functions that the code names, at any depth, and the
    upper-case constants that they use.
    """
    plain: Any = getattr(function, "__func__", function)
    functions = [inspect.unwrap(plain)]
    if not isinstance(functions[0], FunctionType):
        return None
    parts: list[object] = []
    # The list grows during the loop.
    for current in functions:
        digest, names = _digest_and_names(original_code(current))
        parts.append(digest)
        for name in names:
            value = current.__globals__.get(name)
            if isinstance(value, FunctionType):
                helper = inspect.unwrap(value)
                code = getattr(helper, "__code__", None)
                file = getattr(code, "co_filename", None)
                if file and is_users(file) and helper not in functions:
                    functions.append(helper)
            elif name.isupper() and type(value) in _CONSTANTS:
                parts.append(value)
    return digest_of(ascii(parts).encode())[1:5].hex()


@functools.lru_cache(maxsize=4096)
def _digest_and_names(code: CodeType) -> tuple[bytes, tuple[str, ...]]:
    blocks = [code, *nested_code(code)]
    shape = [
        (block.co_code, block.co_names, list(map(_stable_form, block.co_consts)))
        for block in blocks
    ]
    names = dict.fromkeys(name for block in blocks for name in block.co_names)
    return digest_of(ascii(shape).encode()), tuple(names)


def _stable_form(constant: object) -> object:
    """A set's order and a code object's address differ from one process to the next."""
    if isinstance(constant, frozenset):
        return sorted(map(ascii, constant))
    return None if isinstance(constant, CodeType) else constant
