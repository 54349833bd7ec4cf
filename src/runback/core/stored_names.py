"""The names under which Runback's own classes are stored.

A stored value names its class, and a replay rebuilds an instance of that class. A user's class is
named by its module path. Runback's own classes must not be, or moving one would make old runs
drift: an agent's `except runback.Denied` would no longer catch the replayed error.

So each class that can end up in a journal declares a fixed name with `@stored_as`. The names are
part of the stored format. They look like module paths, but they stay the same when a class moves.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

C = TypeVar("C", bound=type)

SCRIPT_MODULE = "__runback_main__"
"""The name under which a script is loaded without running its `__main__` block."""

CLASS_BY_STORED_NAME: dict[str, type] = {}
STORED_NAME_BY_CLASS_ID: dict[int, str] = {}
"""Keyed by `id`, because a user's metaclass can make a class unhashable."""


def stored_as(name: str) -> Callable[[C], C]:
    """Makes a class decorator that fixes the name under which the class is stored."""

    def register(cls: C) -> C:
        CLASS_BY_STORED_NAME[name] = cls
        STORED_NAME_BY_CLASS_ID[id(cls)] = name
        return cls

    return register


def name_of(definition: Any) -> str:
    """The stored name of a class or function, in the form `module:Qualified.Name`."""
    if stored_name := STORED_NAME_BY_CLASS_ID.get(id(definition)):
        return stored_name
    module = getattr(definition, "__module__", None)
    if module == SCRIPT_MODULE:
        module = "__main__"
    qualified_name = getattr(definition, "__qualname__", type(definition).__qualname__)
    return f"{module}:{qualified_name}"
