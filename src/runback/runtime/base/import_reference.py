"""Finds the functions that the user named as `module:function`."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runback.core.errors import Error

_FORMAT_HINT = "Name it as module:function, for example fixes:refund_policy."


def check_reference(reference: str) -> str:
    """Returns the reference if it has the right form. Nothing is imported."""
    module, _, function = reference.rpartition(":")
    if not module or not all(part.isidentifier() for part in function.split(".")):
        raise Error(f"{reference!r} does not name a function.", _FORMAT_HINT)
    return reference


def load_function(reference: str, directory: str) -> Callable[..., Any]:
    """Call this only when the function is needed, after the agent has set up its own `sys.path`."""
    module, _, name = reference.rpartition(":")
    try:
        function: object = functools.reduce(getattr, name.split("."), _import(module, directory))
    except Exception as problem:
        raise Error(f"{reference} cannot be loaded: {problem}.", _FORMAT_HINT) from None
    if not callable(function):
        raise Error(f"{reference} is not a function.", _FORMAT_HINT)
    return function


def _import(module: str, directory: str) -> object:
    folder = Path(directory)
    if module.endswith(".py"):
        script = folder / module
        folder, module = script.parent, script.stem
    main = sys.modules["__main__"]
    # Python takes `__file__` away from a script that has run to its end.
    file = getattr(main, "__file__", None) or getattr(main.__loader__, "path", "")
    if module in (Path(file).stem, getattr(main.__spec__, "name", None)):
        # Importing the agent's own script would run it a second time.
        return main
    sys.path.append(str(folder))
    try:
        return importlib.import_module(module)
    finally:
        sys.path.remove(str(folder))
