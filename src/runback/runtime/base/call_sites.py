"""Tells the user's own code from libraries, and finds the line that is responsible for a call."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType

_RUNBACK_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_DEMO_FOLDER = _RUNBACK_FOLDER + "demo" + os.sep
_STDLIB_FOLDER = os.path.dirname(os.__file__) + os.sep
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_NEVER_THE_USERS = {"runback", "pytest", "_pytest", "uvicorn", "gunicorn", "flask", "streamlit"}
_MAX_FILES = 32_768
"""More modules than frameworks load. A walk through them all would never hit a smaller cache."""
_users_packages: set[str] = set()


def add_users_package(module: str) -> None:
    """Counts the package of this module as the user's own, even though it is installed."""
    package = module.partition(".")[0]
    if package not in _NEVER_THE_USERS | _users_packages:
        _users_packages.add(package)
        is_users.cache_clear()


def is_users_package(package: str) -> bool:
    return package in _users_packages


@functools.lru_cache(maxsize=_MAX_FILES)
def is_users(file: str) -> bool:
    """Whether a source file is the user's own, and not a library's or Python's."""
    if package := package_of(file):
        return is_users_package(package)
    return not file.startswith((_RUNBACK_FOLDER, _STDLIB_FOLDER, "<frozen "))


def is_users_module(module: ModuleType) -> bool:
    names = vars(module)
    file = names.get("__file__")
    return is_users(file) if isinstance(file, str) else names.get("__name__") == "__main__"


def is_runbacks(file: str) -> bool:
    return file.startswith(_RUNBACK_FOLDER)


@functools.lru_cache(maxsize=_MAX_FILES)
def package_of(file: str) -> str | None:
    """The installed package in which this file lies, unless that is Runback."""
    parts = file.split(os.sep)
    for folder in _PACKAGE_FOLDERS:
        if folder in parts[:-1] and not is_runbacks(file):
            return parts[parts.index(folder) + 1].removesuffix(".py")
    return None


def is_called_by_runback() -> bool:
    """Whether the function that calls this was itself called by Runback's own code."""
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code.co_filename.startswith(_RUNBACK_FOLDER)


def frames() -> Iterator[FrameType]:
    """Yields the callers' frames, innermost first, without Runback's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(_RUNBACK_FOLDER):
            yield frame
        frame = frame.f_back


def users_stack() -> list[FrameType]:
    """Returns the user's frames, outermost first. The demo counts as theirs."""
    stack = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        if is_users(file) or file.startswith(_DEMO_FOLDER):
            stack.append(frame)
        frame = frame.f_back
    return stack[::-1]


def users_caller(through: tuple[str, ...]) -> FrameType | None:
    """Returns the user's frame that made the current call, or None if a library made it.

    The frames of the modules in `through` are skipped, and so is a dataclass's generated
    constructor, which calls default factories on its caller's behalf.
    """
    for frame in frames():
        code, module = frame.f_code, frame.f_globals.get("__name__")
        is_generated = code.co_filename == "<string>" and code.co_name == "__init__"
        if not (is_generated or module in through):
            return frame if is_users(code.co_filename) else None
    return None


def location() -> str | None:
    """Returns the innermost `file:line` of the user's code, else of a library, else of Python."""
    stack = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames()]
    for file, line in stack:
        if is_users(file):
            return f"{file}:{line}"
    for file, line in stack:
        if any(folder in file for folder in _PACKAGE_FOLDERS):
            return f"{file}:{line}"
    if not stack:
        return None
    file, line = stack[0]
    return f"{file}:{line}"
