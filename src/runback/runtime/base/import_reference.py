"""Finds the functions that the user named as `module:function`."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runback.core.errors import Error

_FORM = "Name it as module:function, for example fixes:refund_policy."


def check_reference(reference: str) -> str:
    module, _, function = reference.rpartition(":")
    if not module or not all(part.isidentifier() for part in function.split(".")):
        raise Error(f"{reference!r} does not name a function.", _FORM)
    return reference


def load_function(reference: str, directory: str) -> Callable[..., Any]:
    """Call it when the function is needed, by which time the agent has set up its own path."""
    module, _, name = reference.rpartition(":")
    try:
        function: object = functools.reduce(getattr, name.split("."), _import(module, directory))
    except Exception as problem:
        raise Error(f"{reference} cannot be loaded: {problem}.", _FORM) from None
    if not callable(function):
        raise Error(f"{reference} is not a function.", _FORM)
    return function


def _import(module: str, directory: str) -> object:
    folder = Path(directory)
    if module.endswith(".py"):
        folder, module = (folder / module).parent, Path(module).stem
    # Importing the agent's own script would run it a second time.
    main = sys.modules["__main__"]
    # Python takes `__file__` away from a script that has run to its end.
    file = getattr(main, "__file__", None) or getattr(main.__loader__, "path", "")
    if module in (Path(file).stem, getattr(main.__spec__, "name", None)):
        return main
    sys.path.append(str(folder))
    try:
        return importlib.import_module(module)
    finally:
        sys.path.remove(str(folder))
