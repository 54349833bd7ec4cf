"""A fingerprint of a tool's code, which an edit changes and moving it in its file does not."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from runback.core.values.hashing import digest_of
from runback.runtime.base.call_sites import is_users

_CONSTANTS = (str, bytes, int, float, bool, type(None))


def source_of(function: object) -> str | None:
    """It covers the user's functions that this one names, and their constants in upper case."""
    plain: Any = getattr(function, "__func__", function)
    found = [inspect.unwrap(plain)]
    if not isinstance(found[0], FunctionType):
        return None
    parts: list[object] = []
    for each in found:
        digest, names = _read(each.__code__)
        parts.append(digest)
        for name in names:
            value = each.__globals__.get(name)
            if isinstance(value, FunctionType):
                value = inspect.unwrap(value)
                file = getattr(getattr(value, "__code__", None), "co_filename", None)
                if file and is_users(file) and value not in found:
                    found.append(value)
            elif name.isupper() and type(value) in _CONSTANTS:
                parts.append(value)
    return digest_of(ascii(parts).encode())[1:5].hex()


@functools.lru_cache(maxsize=4096)
def _read(code: CodeType) -> tuple[bytes, tuple[str, ...]]:
    codes = list(_nested(code))
    shape = [(each.co_code, each.co_names, list(map(_plain, each.co_consts))) for each in codes]
    names = dict.fromkeys(name for each in codes for name in each.co_names)
    return digest_of(ascii(shape).encode()), tuple(names)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _plain(constant: object) -> object:
    if isinstance(constant, frozenset):
        return sorted(map(ascii, constant))
    return None if isinstance(constant, CodeType) else constant
