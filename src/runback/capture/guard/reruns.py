"""Gives a rerun its overlay, and refuses the changes that get past the redirection.

A reference to a file function can hide where it cannot be replaced, as in a closure, and
`io.FileIO` opens files by itself. They still raise audit events. By then a redirected change has a
path in the private folder, so any other path is a real file.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from mmap import ACCESS_DEFAULT, ACCESS_WRITE
from typing import Any, NoReturn

from msgspec.structs import replace

from runback.capture.guard import handles, operations, redirection, sqlite
from runback.capture.guard.containment import (
    current_overlay,
    holding_the_directory,
    leave_directory,
    overlays,
)
from runback.capture.guard.overlay import Overlay
from runback.capture.guard.sqlite_copies import DatabaseName
from runback.core.log.diagnostics import Gap
from runback.core.policy.containment import is_system_path
from runback.core.replay.modes.fork import ForkMode
from runback.core.replay.modes.replay import ReplayMode
from runback.runtime.base import call_sites
from runback.runtime.base.context import unrecorded
from runback.runtime.base.specs import ForkSpec, RerunSpec, ResumeSpec, RollbackSpec
from runback.runtime.state.run import RunContext
from runback.store.sqlite import FILES

_CHANGES: dict[str, tuple[tuple[int, int | None], ...]] = {
    **dict.fromkeys(("os.remove", "os.rmdir"), ((0, 1),)),
    **dict.fromkeys(("os.mkdir", "os.chmod"), ((0, 2),)),
    **dict.fromkeys(("os.chown", "os.utime"), ((0, 3),)),
    **dict.fromkeys(("os.rename", "os.link"), ((0, 2), (1, 3))),
    **dict.fromkeys(("os.truncate", "os.chflags", "os.setxattr", "os.removexattr"), ((0, None),)),
    "os.symlink": ((1, 2),),
    "_winapi.CopyFile2": ((1, None),),
}
"""For each event, the positions among its arguments of each path that it changes, and of the
descriptor of the folder to which that path is relative."""

_MAX_STORED = 1000
_ON_A_NAME = ("os.remove", "os.rmdir", "os.mkdir", "os.rename", "os.symlink")
_WATCHED = frozenset((*_CHANGES, "open", "sqlite3.connect", "mmap.__new__"))


def contain(run: RunContext, spec: RerunSpec) -> None:
    """Sends the run's writes to its private folder from now on, for as long as its mode says so."""
    is_resume = isinstance(spec, ResumeSpec)
    if spec.private_folder is None or not (is_resume or run.mode.contains_writes()):
        return
    assert isinstance(run.mode, ReplayMode)
    with unrecorded():
        install()
        free = [spec.private_folder]
        free += [os.path.join(spec.store, name) for name in FILES]
        moved = spec.path_mapping
        if moved and moved.moved_directory != moved.directory:
            free.append(moved.moved_directory)
        os.makedirs(os.path.join(spec.private_folder, "tmp"), exist_ok=True)
        refuse = functools.partial(_refuse, weakref.ref(run))
        overlay = Overlay(os.path.join(spec.private_folder, "files"), free, refuse)
        is_rollback = isinstance(spec, RollbackSpec)
        allows_effects = isinstance(spec, ForkSpec) and spec.change.allow_effects
        overlay.can_be_lifted = is_resume or is_rollback or allows_effects
        overlay.holds_databases = not is_resume
        overlay.is_taken_over = is_resume or (
            isinstance(spec, RollbackSpec) and not spec.request.dry_run
        )
        if moved:
            recording = run.mode.recording
            written = recording.files("wrote") - recording.files("code")
            overlay.use_scratch_copy(moved.root, moved.copy, written)
        handles.route_open_files(overlay)
        overlays[run] = overlay


@functools.cache
def install() -> None:
    redirection.install()
    sqlite.install()
    redirection.update_references()
    sys.addaudithook(_audit)


def _refuse(reference: weakref.ref[RunContext], reason: str) -> NoReturn:
    run = reference()
    assert run
    run.control.refuse(Gap(None, call_sites.location(), reason, "file"))


def report_writes(run: RunContext) -> None:
    """Lists the rerun's contained writes in its diagnostics."""
    overlay = overlays.get(run)
    if overlay is None:
        return
    if current_overlay() is overlay:
        handles.flush_routed_files()
    with unrecorded():
        writes = overlay.changes()
    # On a cluster's worker, the agent runs in a copy of the user's folder.
    back = run.values.path_mapping.back.moved if run.values.path_mapping else str
    writes = [
        replace(write, path=run.values.redactor.redact_text(back(write.path))) for write in writes
    ]
    run.mode.diagnostics.contained = writes
    if isinstance(run.mode, ForkMode):
        # A fork's report is not stored, so its run keeps these for the viewer.
        for write in writes[:_MAX_STORED]:
            run.recorder.note("contained", [write.path, write.change])
    if overlay in holding_the_directory and not redirection.is_the_whole_process():
        leave_directory(overlay)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event not in _WATCHED:
        return
    overlay = current_overlay()
    if overlay is None:
        return
    if event == "open" and redirection.is_redirected_open(sys._getframe().f_back):
        return
    with unrecorded():
        path = _real_path_changed(overlay, event, args)
    if path:
        overlay.refuse(f"changing {path} was refused: this call cannot be sent to a private copy")


def _real_path_changed(overlay: Overlay, event: str, args: tuple[Any, ...]) -> str | None:
    if event == "mmap.__new__":
        descriptor, _, access, _ = args
        is_shared = descriptor >= 0 and access in (ACCESS_DEFAULT, ACCESS_WRITE)
        if is_shared and handles.is_real_and_writable(descriptor, overlay):
            return handles.path_of(descriptor)
        return None
    if event == "sqlite3.connect":
        if not overlay.holds_databases:
            return None
        # Opening a database that exists changes nothing, and its statements are routed.
        name = DatabaseName(os.fsdecode(args[0])).path
        return _real_path(overlay, name) if name and not os.path.exists(name) else None
    if event == "open":
        if isinstance(args[0], int) or not args[2] & operations.WRITING_FLAGS:
            return None
        path = _real_path(overlay, args[0])
        is_device_or_pipe = path and os.path.exists(path) and not os.path.isfile(path)
        return None if is_device_or_pipe else path
    for path_index, folder_index in _CHANGES[event]:
        folder = args[folder_index] if folder_index else -1
        if path := _real_path(overlay, args[path_index], folder, follow=event not in _ON_A_NAME):
            return path
    return None


def _real_path(overlay: Overlay, given: Any, folder: int = -1, follow: bool = True) -> str | None:
    """Returns the real file that the system would change, or None if the rerun may change it."""
    if isinstance(given, int):
        if not handles.is_named(given):
            return None
        given = handles.path_of(given)
    name = os.fsdecode(given)
    if folder >= 0:
        name = os.path.join(handles.path_of(folder), name)
    # A link in the private copy leads to a real file only for calls that were not redirected.
    if is_system_path(name) or name.startswith(overlay.folder + os.sep):
        return None
    parent, last = os.path.split(name)
    path = os.path.realpath(name) if follow else os.path.join(os.path.realpath(parent), last)
    return None if overlay.is_free(path) else path
