"""Guesses what a tool's function would have returned, from the text that a model was told."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

_MAKES_TEXT = frozenset({"dumps", "str", "format", "join", "text", "read", "read_text", "stdout"})


def result_from_text(function: Callable[..., Any], text: str) -> Any:
    """Parses JSON, unless the function's annotation or code suggests that it returns text.

    In doubt it is text, because an agent that encodes text a second time still works.
    """
    annotation = getattr(function, "__annotations__", {}).get("return")
    if annotation in (str, "str"):
        return text
    code = getattr(inspect.unwrap(function), "__code__", None)
    if annotation is None and (code is None or not _MAKES_TEXT.isdisjoint(code.co_names)):
        return text
    with suppress(msgspec.MsgspecError, RecursionError):
        value = msgspec.json.decode(text)
        if annotation is not None or isinstance(value, dict | list):
            return value
    return text
