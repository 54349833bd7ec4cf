"""Tells the user's own code from libraries, and finds the line that is responsible for a call."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, ModuleType

_OWN = str(Path(__file__).parents[2]) + os.sep
_STDLIB = os.path.dirname(os.__file__) + os.sep
_INSTALLED = ("site-packages", "dist-packages")
_NEVER_THE_USERS = {"runback", "pytest", "_pytest", "uvicorn", "gunicorn", "flask", "streamlit"}
_users_packages: set[str] = set()


def add_users_package(module: str) -> None:
    """Counts the package of this module as the user's own, even though it is installed."""
    package = module.partition(".")[0]
    if package not in _NEVER_THE_USERS | _users_packages:
        _users_packages.add(package)
        is_users.cache_clear()


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    if package := package_of(file):
        return package in _users_packages
    return not file.startswith((_OWN, _STDLIB, "<frozen "))


def is_users_module(module: ModuleType) -> bool:
    names = vars(module)
    file = names.get("__file__")
    return is_users(file) if isinstance(file, str) else names.get("__name__") == "__main__"


def is_runbacks(file: str) -> bool:
    return file.startswith(_OWN)


@functools.lru_cache(maxsize=4096)
def package_of(file: str) -> str | None:
    """The installed package in which this file lies, unless that is Runback."""
    parts = file.split(os.sep)
    for folder in _INSTALLED:
        if folder in parts[:-1] and not is_runbacks(file):
            return parts[parts.index(folder) + 1].removesuffix(".py")
    return None


def is_called_by_runback() -> bool:
    """Whether the hook that asks was reached straight from Runback's own code."""
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code.co_filename.startswith(_OWN)


def frames() -> Iterator[FrameType]:
    """The callers, innermost first, without Runback's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(_OWN):
            yield frame
        frame = frame.f_back


def users_caller(through: tuple[str, ...]) -> FrameType | None:
    """The user's frame that made this call, perhaps by way of the modules in `through`, or of a
    constructor that fills in defaults. None if it is a library's call."""
    for frame in frames():
        code, module = frame.f_code, frame.f_globals.get("__name__")
        is_generated = code.co_filename == "<string>" and code.co_name == "__init__"
        if not (is_generated or module in through):
            return frame if is_users(code.co_filename) else None
    return None


def location() -> str | None:
    """The user's innermost line, or failing that the innermost line outside Python's library."""
    stack = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames()]
    users = [place for place in stack if is_users(place[0])]
    installed = [place for place in stack if any(folder in place[0] for folder in _INSTALLED)]
    return next((f"{file}:{line}" for file, line in [*users, *installed, *stack]), None)
