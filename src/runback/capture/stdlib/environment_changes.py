"""Notes what the user's code changes in `os.environ`, and with `os.chdir`.

A subprocess inherits both. What a library changes is left out, and so is what a step changes,
since a replay does not run the step.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from runback.capture.guard.step_context import enclosing_step
from runback.runtime.base import call_sites
from runback.runtime.base.patching import patch
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.task import current_task


@dataclass
class Changes:
    variables: dict[str, str] = field(default_factory=dict)
    folder: str | None = None
    first_folder: str | None = None
    """The working folder before the agent first changed it."""


_changes: RunLocal[Changes] = RunLocal()
_inherited: dict[str, str | None] = {}
"""What each variable held before any run in this process set it."""


def install() -> None:
    patch(type(os.environ), "__setitem__", _set_variable)
    patch(os, "chdir", _change_folder)


def changes_of(run: RunContext) -> Changes:
    return _changes.setdefault(run, Changes())


def _current_changes() -> Changes | None:
    task = current_task()
    if task is None or task.run.control.awaited_agent or enclosing_step(task):
        return None
    return changes_of(task.run)


def _set_variable(original: Callable[..., None], environment: Any, name: Any, value: Any) -> None:
    changes = _current_changes() if environment is os.environ else None
    if changes is None or not _is_assigned_by_user():
        original(environment, name, value)
        return
    _inherited.setdefault(name, environment.get(name))
    original(environment, name, value)
    if value == _inherited[name]:
        changes.variables.pop(name, None)
    else:
        changes.variables[name] = value


def _is_assigned_by_user() -> bool:
    """Whether the user's code assigns the variable, directly or through `update`.

    `setdefault` does not count, because what it does depends on the inherited environment.
    """
    # This skips `_set_variable` and the wrapper that `patch` makes.
    caller = sys._getframe(3)
    if caller.f_code.co_qualname == "MutableMapping.update" and caller.f_back:
        caller = caller.f_back
    return call_sites.is_users(caller.f_code.co_filename)


def _change_folder(original: Callable[..., None], path: Any) -> None:
    changes = _current_changes()
    if changes is None or not call_sites.users_caller(("contextlib",)):
        original(path)
        return
    changes.first_folder = changes.first_folder or _working_folder()
    original(path)
    changes.folder = _working_folder()


def _working_folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None  # The folder has been removed.
