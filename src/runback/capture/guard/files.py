"""Reports the files that the agent changes outside any step, and tells the workspace of its own."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from runback.capture.guard.containment import current_overlay
from runback.capture.guard.step_context import enclosing_step, is_harmless_caller
from runback.core.log.diagnostics import Gap
from runback.runtime.base import call_sites
from runback.runtime.extensions.workspace.observer import workspace_of
from runback.runtime.state.task import TaskContext

_WRITES = os.O_WRONLY | os.O_RDWR
_NOT_FILES = ("/dev/", "/proc/", "/sys/")


def tell_workspace(task: TaskContext, event: str, args: tuple[Any, ...]) -> bool:
    """Tells the workspace that a file is used. Returns whether the file is in the workspace."""
    files = workspace_of(task.run)
    if files is None or event not in _PATHS or task.run.control.is_closed or is_harmless_caller():
        return False
    is_redirected = event == "shutil.rmtree" or (event == "open" and args[1] is not None)
    if is_redirected and current_overlay():
        # Another event follows, with the path that is really used.
        return False
    verb = _verb_of(event, args)
    step = enclosing_step(task)
    paths = [args[index] for index in _PATHS[event] if not isinstance(args[index], int)]
    inside = [
        files.note_access(verb, os.fsdecode(path), step.number if step else 0) for path in paths
    ]
    return bool(inside) and all(inside)


def _verb_of(event: str, args: tuple[Any, ...]) -> str:
    if event == "open" and not args[2] & _WRITES:
        return "read"
    if event == "sqlite3.connect":
        return "opened"
    if event == "os.mkdir":
        return "made folder"
    return "wrote"


def _open(task: TaskContext, path: Any, mode: object, flags: int) -> None:
    if flags & _WRITES:
        _change("file", "written", task, path)


def _change(kind: str, verb: str, task: TaskContext, path: Any, *_: Any) -> None:
    if isinstance(path, int) or task.run.control.is_closed or current_overlay():
        return
    if is_harmless_caller():
        return
    name = os.fsdecode(path)
    if name not in ("", ":memory:") and not name.startswith(_NOT_FILES):
        place = call_sites.location()
        task.run.recorder.note_gap(Gap(None, place, f"{name} was {verb} outside any step", kind))


_PATHS = {
    **dict.fromkeys(("open", "os.remove", "os.rmdir", "os.mkdir", "os.truncate"), (0,)),
    **dict.fromkeys(("os.chmod", "shutil.rmtree", "sqlite3.connect"), (0,)),
    **dict.fromkeys(("os.link", "os.symlink"), (1,)),
    "os.rename": (0, 1),
}
"""For each event that concerns files, which of its arguments name them."""

HANDLERS: dict[str, Callable[..., None] | None] = {
    **dict.fromkeys(_PATHS),
    **dict.fromkeys(("os.remove", "os.rmdir"), partial(_change, "file", "removed")),
    "os.rename": partial(_change, "file", "renamed"),
    "os.truncate": partial(_change, "file", "cut short"),
    "sqlite3.connect": partial(_change, "native", "opened as a database"),
    "open": _open,
}
