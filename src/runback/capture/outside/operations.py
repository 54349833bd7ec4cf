"""Passes each file operation of a run to its `FileAccesses`.

A recording only watches, so the audit hook is enough. A rerun has to choose between the real file
and the private copy, so it intercepts the operation on its way into the overlay.
"""

from __future__ import annotations

import functools
import io
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from runback.capture.guard import containment
from runback.capture.guard.step_context import enclosing_step, is_harmless_caller
from runback.capture.outside import contents
from runback.capture.outside.open_files import path_of
from runback.capture.outside.tracked_run import TrackedRun, tracked_runs
from runback.capture.outside.tracker import CodeRegion, Role, region_of
from runback.core.log.accesses import Access
from runback.core.log.diagnostics import Gap
from runback.runtime.base import call_sites
from runback.runtime.base.context import unrecorded
from runback.runtime.state.task import TaskContext, current_task

Original = Callable[..., Any]

_ASKING_ABOUT_FILES = ("genericpath", "pathlib", "pathlib._abc", "pathlib._local")
_MAX_FILES_NAMED = 5
_NOT_REPEATABLE = ("mkdir", "remove", "rename", "change")


class FileOperation(NamedTuple):
    verb: str
    path: Any
    folder: int | None = None
    """The descriptor of the folder that `path` is relative to."""
    source: Any = None
    is_reading: bool = False


def _opening(path: Any, flags: int, folder: int | None = None) -> FileOperation:
    if not flags & (os.O_WRONLY | os.O_RDWR):
        return FileOperation("read", path, folder, is_reading=True)
    if flags & (os.O_TRUNC | os.O_EXCL):
        return FileOperation("write", path, folder)
    verb = "append" if flags & os.O_APPEND else "update"
    return FileOperation(verb, path, folder, is_reading=bool(flags & os.O_RDWR))


def _flags_of(mode: str) -> int:
    flags = {"w": os.O_TRUNC, "x": os.O_EXCL, "a": os.O_APPEND}
    creating = sum(flag for letter, flag in flags.items() if letter in mode)
    if "+" in mode:
        return creating | os.O_RDWR
    return creating | os.O_WRONLY if creating else os.O_RDONLY


EVENTS: dict[str, Callable[..., FileOperation]] = {
    "open": lambda path, mode, flags: _opening(path, flags),
    "os.remove": lambda path, folder: FileOperation("remove", path, folder),
    "os.rmdir": lambda path, folder: FileOperation("remove", path, folder),
    "os.mkdir": lambda path, mode, folder: FileOperation("mkdir", path, folder),
    "os.rename": lambda source, path, _, folder: FileOperation("rename", path, folder, source),
    "os.truncate": lambda path, length: FileOperation("change", path),
    "os.symlink": lambda source, path, folder: FileOperation("change", path, folder),
    "os.link": lambda source, path, _, folder: FileOperation("change", path, folder),
}
"""The operation that each audit event announces."""

_FUNCTIONS: dict[str, Callable[..., FileOperation]] = {
    "open": lambda path, flags, *_, dir_fd=None, **__: _opening(path, flags, dir_fd),
    **dict.fromkeys(
        ("remove", "unlink", "rmdir"),
        lambda path, dir_fd=None: FileOperation("remove", path, dir_fd),
    ),
    "mkdir": lambda path, *_, dir_fd=None, **__: FileOperation("mkdir", path, dir_fd),
    **dict.fromkeys(
        ("rename", "replace"),
        lambda src, dst, dst_dir_fd=None, **_: FileOperation("rename", dst, dst_dir_fd, src),
    ),
    "truncate": lambda path, length: FileOperation("change", path),
    "symlink": lambda src, dst, *_, dir_fd=None, **__: FileOperation("change", dst, dir_fd),
    "link": lambda src, dst, dst_dir_fd=None, **_: FileOperation("change", dst, dst_dir_fd),
}
"""The operation that each function of `os` performs."""


def resolved(path: Any, folder: int | None, *, follow: bool) -> str:
    name = os.fsdecode(path)
    if folder is not None and folder >= 0:
        name = os.path.join(path_of(folder), name)
    if follow:
        return os.path.realpath(name)
    parent, last = os.path.split(name.rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(parent), last))


def watch(task: TaskContext, tracked: TrackedRun, operation: FileOperation) -> Access | bool | None:
    """Passes on one operation, and returns whether it goes to the private copy.

    If the run has made the change before, returns that note instead. None means that the general
    rule applies.
    """
    verb = operation.verb
    given = operation.path
    region = region_of(task)
    if region is CodeRegion.REPEATED_STEP or not isinstance(given, str | bytes | os.PathLike):
        return None
    is_opening_to_write = verb in ("write", "append", "update")
    is_of_interest = is_opening_to_write or (verb != "read" and tracked.files.has_read)
    if region is CodeRegion.LIVE_STEP and not is_of_interest:
        return None
    if contents.is_code(os.fsdecode(given)) and verb == "read":
        return None
    with unrecorded():
        try:
            is_open = is_opening_to_write or verb == "read"
            path = resolved(given, operation.folder, follow=is_open)
            source = resolved(operation.source, None, follow=False) if operation.source else None
        except (OSError, ValueError, TypeError):
            return None
        if tracked.overlay:
            path = tracked.overlay.original_of(path)
        if is_open and (contents.is_special(path) or path.startswith("/proc/")):
            return None
        if region is CodeRegion.LIVE_STEP:
            tracked.files.change_in_step(task, verb, path)
            if source:
                tracked.files.change_in_step(task, verb, source)
            if is_opening_to_write and tracked.tracker.takes_notes and not is_harmless_caller():
                tracked.files.appends.open(path, enclosing_step(task))
            return None
        if is_harmless_caller():
            _scratch(tracked, verb, path)
            return None
        if operation.is_reading:
            is_contained = tracked.files.read(task, path)
            if verb == "read":
                return is_contained
        return tracked.files.write(task, verb, path, source)


def _scratch(tracked: TrackedRun, verb: str, path: str) -> None:
    """Makes a new temporary file real from the start, since a live step may be given its name."""
    is_new = verb in ("write", "mkdir") and not os.path.lexists(path)
    if not (tracked.overlay and tracked.tracker.leaves_out and is_new and _is_made_by_tempfile()):
        return
    # `gettempdir` would wait for itself: its first call writes such a file, to try the folder out.
    folder = os.path.dirname(path)
    if tempfile.tempdir:
        is_in_temporary_folder = folder == os.path.realpath(tempfile.tempdir)
    else:
        is_in_temporary_folder = next(call_sites.frames()).f_code.co_name == "_get_default_tempdir"
    is_possible = os.path.isdir(folder)
    if is_in_temporary_folder or (tracked.tracker.role is Role.RESUME and is_possible):
        tracked.overlay.set_free(path)


def _is_made_by_tempfile() -> bool:
    return next(call_sites.frames()).f_globals.get("__name__") == "tempfile"


def make_temporary_folder(original: Original, *args: Any, **kwargs: Any) -> Any:
    task = current_task()
    tracked = tracked_runs.get(task.run) if task else None
    make = functools.partial(original, *args, **kwargs)
    if not (task and tracked) or tracked.tracker.role is Role.REPLAY:
        return make()
    is_bytes = any(isinstance(given, bytes) for given in (*args, *kwargs.values()))
    if is_bytes or region_of(task) is not CodeRegion.OUTSIDE:
        return make()
    return tracked.files.make_temporary_folder(task, make)


def open_dbm(original: Original, filename: Any, flag: str = "r", *args: Any) -> Any:
    """Notes that a `dbm` database is opened for writing. It is written in C, so no write is
    seen."""
    task = current_task()
    tracked = tracked_runs.get(task.run) if task else None
    if task is None or tracked is None:
        return original(filename, flag, *args)
    if tracked.tracker.takes_notes and flag != "r" and region_of(task) is CodeRegion.OUTSIDE:
        path = os.path.abspath(os.fsdecode(filename))
        tracked.tracker.note(task, "unseen", path, line=call_sites.location())
        tracked.tracker.sync(task, path)
    return original(filename, flag, *args)


@functools.cache
def intercept() -> None:
    from runback.capture.guard import handles, redirection

    for name, describe in _FUNCTIONS.items():
        redirection.intercept(os, name, functools.partial(_route, describe))
    redirection.intercept(io, "open", functools.partial(_route, _opening_a_file))
    redirection.intercept(os, "stat", _look)
    handles.remainder = _remainder


def _look(call: Original, /, path: Any, **options: Any) -> Any:
    """Notices that a replayed agent asks about a file which the recorded run changed.

    The result may differ for that reason alone, and so may what the agent prints.
    """
    task = current_task()
    tracked = tracked_runs.get(task.run) if task else None
    if not (task and tracked and tracked.tracker.role is Role.REPLAY):
        return call(path, **options)
    if tracked.written and call_sites.users_caller(_ASKING_ABOUT_FILES):
        with suppress(OSError, ValueError, TypeError):
            _note_look(task, tracked, os.path.abspath(os.fsdecode(path)))
    return call(path, **options)


def _note_look(task: TaskContext, tracked: TrackedRun, path: str) -> None:
    with unrecorded():
        path = resolved(path, None, follow=False)
        is_private = tracked.overlay is not None and tracked.overlay.locate(path) != path
        if is_private or path not in tracked.written:
            return
    reason = f"a printed line differs, and the agent looked at {path}, which the run had changed"
    gap = Gap(None, None, reason, "file")
    seen = task.run.mode.diagnostics.own_files_seen
    if gap not in seen and len(seen) < _MAX_FILES_NAMED:
        seen.append(gap)


def _opening_a_file(file: Any, mode: str = "r", *_: Any, **__: Any) -> FileOperation:
    return _opening(file, _flags_of(mode))


def _route(
    describe: Callable[..., FileOperation], call: Original, /, *args: Any, **kwargs: Any
) -> Any:
    task = current_task()
    tracked = tracked_runs.get(task.run) if task else None
    if not (task and tracked and tracked.overlay) or containment.decision.get() is not None:
        return call(*args, **kwargs)
    try:
        operation = describe(*args, **kwargs)
    except TypeError:
        return call(*args, **kwargs)
    if kwargs.get("opener"):
        # The opener decides which file it is, and calls `os.open`.
        return call(*args, **kwargs)
    outcome = watch(task, tracked, operation)
    if outcome is None or tracked.tracker.role is Role.REPLAY:
        return call(*args, **kwargs)
    token = containment.decision.set(bool(outcome))
    try:
        return call(*args, **kwargs)
    except (FileExistsError, FileNotFoundError):
        # It fails only because the run has done it already.
        if isinstance(outcome, Access) and operation.verb in _NOT_REPEATABLE:
            return None
        raise
    finally:
        containment.decision.reset(token)


def _remainder(path: str, data: Any) -> bytes | None:
    """Returns the part of a write to an open file that must be real, or None for the general
    rule."""
    task = current_task()
    tracked = tracked_runs.get(task.run) if task else None
    if not (task and tracked and tracked.overlay and tracked.tracker.leaves_out):
        return None
    region = region_of(task)
    if region is CodeRegion.LIVE_STEP or tracked.overlay.is_free(path):
        return None
    if tracked.tracker.is_behind(task):
        with unrecorded():
            tracked.files.spare_large(path)
        return None
    return tracked.files.appends.remainder(task, path, bytes(data))
